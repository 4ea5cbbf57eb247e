"""Adam with a matrix's second moment as a row vector times a column vector: `factored=True`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowbit.engine.rule import Momentum, Rule, State, mean
from lowbit.formats.base import Per, RatioSlot, Slot
from lowbit.ir.expr import Expr, clamp, const, fma, maximum, minimum, scalar, where
from lowbit.ir.layout import Layout
from lowbit.optim.adam_rule import AdamRule
from lowbit.optim.hyperparameters import Number, at_least, number_of
from lowbit.optim.moments import MOMENTS
from lowbit.state import dtensors
from lowbit.state.contents import Group
from lowbit.state.translation import Subject, Translation

RATIO, ROWS, COLUMNS = "exp_avg_ratio", "exp_avg_sq_row", "exp_avg_sq_col"
SLOTS = (
    RatioSlot(RATIO),
    Slot(ROWS, signed=False, per=Per.ROW),
    Slot(COLUMNS, signed=False, per=Per.COLUMN),
)
# One huge row and one huge column, as an outlier makes, raise the mean that the product is divided
# by. That would make all other roots far too small, so none falls under this share of the smaller
# of its row's and its column's own.
_LEAST_SHARE = 0.5
# A larger square would overflow its row's sum, and so stop that row and column for good.
_LARGEST_SQUARE = 2.0**100


@dataclass(frozen=True)
class FactoredRule(AdamRule):
    """It keeps m / (sqrt(v) + eps), since that has the same spread all over a block."""

    @property
    def slots(self) -> tuple[Slot, ...]:
        return SLOTS

    def for_parameter(self, param: Tensor, is_quantized: bool) -> Rule:
        """The last dimensions of a convolution are too short to gain anything."""
        is_matrix = param.dim() > 1 and len(Layout.of(param.shape).trailing) == 1
        return self if is_matrix and not param.is_complex() else AdamRule(self.decoupled)

    def direction(self, grad: Expr, state: State) -> Expr:
        decayed = state[RATIO] * _divisor(state, scalar("last eps"), scalar("beta1"))
        square = where(grad * grad < _LARGEST_SQUARE, grad * grad, 0.0)
        for slot in SLOTS[1:]:
            old = scalar("beta2") * state[slot.name]
            state[slot.name] = fma(scalar("1 - beta2"), mean(square, slot.per), old)
        # The product can be far under an element's own second moment, so the step needs a limit.
        limit, divisor = scalar("largest ratio"), _divisor(state, state.eps)
        if state.room_for_debt is not None:
            # Rounding errors must get through, so only this gradient's share has the usual limit.
            largest = limit * divisor * (1.0 / scalar("1 - beta1"))
            grad_in_limit = where(state.room_for_debt > 0.0, clamp(grad, -largest, largest), grad)
            limit = maximum(limit, state.room_for_debt)
        else:
            grad_in_limit = grad
        ratio = clamp(fma(scalar("1 - beta1"), grad_in_limit, decayed) / divisor, -limit, limit)
        state[RATIO] = fma(grad, 0.0, ratio)  # an infinite gradient still shows, as NaN
        return state[RATIO]

    @property
    def momentum(self) -> Momentum:
        return super().momentum._replace(slot=RATIO)

    def momentum_divisor(self, state: State) -> Expr:
        return const(1.0)

    def compensate(self, weight: Expr, lost: Mapping[str, Expr], state: State) -> Expr:
        return super().compensate(weight, {"exp_avg": lost[RATIO]}, state)


def _divisor(state: State, eps: Expr, gain: Expr | float = 1.0) -> Expr:
    """gain * (root + eps), with as much of the work as possible done once per row or column."""
    rows, columns = state[ROWS], state[COLUMNS]
    overall = mean(rows, Per.COLUMN)
    share = where(overall > 0.0, rows / overall, 0.0).sqrt()
    least = (gain * fma(x.sqrt(), _LEAST_SHARE, eps) for x in (rows, columns))
    return maximum(fma(gain * share, columns.sqrt(), gain * eps), minimum(*least))


def factored_scalars(group: Group, step: int, scalars: Mapping[str, Number]) -> dict[str, Number]:
    """The limit is a step of lr, or Adam's first step after a long silence if that is larger."""
    after_silence = scalars["1 - beta1"] / scalars["1 - beta2"] ** 0.5
    limit = at_least(1 / scalars["correction"], after_silence)
    return {"last eps": _eps_at(group, step - 1), "largest ratio": limit}


def _eps_at(group: Mapping[str, Any], step: int) -> Number:
    eps: Number = number_of(group["eps"]) * (1 - number_of(group["betas"][1]) ** step) ** 0.5
    return eps


class FactoredTranslation(Translation):
    """Both ways, the next step's momentum moves the weight as it would have."""

    own, reference = SLOTS, MOMENTS

    def to_reference(self, values: Mapping[str, Tensor], subject: Subject) -> dict[str, Tensor]:
        shares = (values[ROWS] / values[ROWS].mean(-2, keepdim=True)).nan_to_num(0.0)
        shares, rows, columns = (
            dtensors.part_of_means(x.sqrt(), subject.param, per.summed_dims(subject.param.dim()))
            for x, per in (
                (shares, Per.ROW),
                (values[ROWS], Per.ROW),
                (values[COLUMNS], Per.COLUMN),
            )
        )
        root = torch.maximum(shares * columns, torch.minimum(rows, columns) * _LEAST_SHARE)
        momentum = values[RATIO] * (root + _eps_at(subject.group, subject.step))
        return {"exp_avg": momentum, "exp_avg_sq": root.square_()}

    def to_own(self, values: Mapping[str, Tensor], subject: Subject) -> dict[str, Tensor]:
        squares, param = values["exp_avg_sq"], subject.param
        ratio = values["exp_avg"] / (squares.sqrt() + _eps_at(subject.group, subject.step))
        usable = squares.where(squares < _LARGEST_SQUARE, 0.0)
        means = {
            slot.name: dtensors.mean_over_parts(usable, param, slot.per.summed_dims(param.dim()))
            for slot in SLOTS[1:]
        }
        return {RATIO: ratio.nan_to_num_(0.0, 0.0, 0.0), **means}
