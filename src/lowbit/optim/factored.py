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
from lowbit.optim.hyperparameters import Number, number_of
from lowbit.optim.moments import MOMENTS
from lowbit.sharding import dtensors
from lowbit.state.optimizer_view import Group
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
# In a column far under that mean, the share rises to this. An outlier has then taken over the rows'
# averages, and they mislead. A row that small is more often a rare token's, and is right.
_SHARE_BESIDE_OUTLIER, _SHARE_SLOPE = 0.9, 20.0
# A gradient counts for at most so many times the usual size, and so a steady one steps so many lr.
_MOST_SIZES = 4.0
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
        """The product can be far under an element's own second moment, so steps need a limit.

        It acts on the gradient, and the momentum stays linear. An 8-bit weight's rounding errors
        are in there too, and a limit could not tell them from the rest.
        """
        decayed_divisor = _divisor(state, scalar("last eps"), scalar("beta1"))
        square, limits = where(grad * grad < _LARGEST_SQUARE, grad * grad, 0.0), []
        for slot in SLOTS[1:]:
            now, old = mean(square, slot.per), scalar("beta2") * state[slot.name]
            state[slot.name] = fma(scalar("1 - beta2"), now, old)
            limits.append(_limit(now, state[slot.name]))
        divisor, limit = _divisor(state, state.eps), maximum(*limits)
        # What is carried over never grows, however fast the divisor falls.
        carried = state[RATIO] * minimum(decayed_divisor, divisor)
        added = clamp(grad, -limit * divisor, limit * divisor)
        ratio = fma(scalar("1 - beta1"), added, carried) / divisor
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
    column_share = _SHARE_BESIDE_OUTLIER - _SHARE_SLOPE * columns / overall
    column_share = where(column_share > _LEAST_SHARE, column_share, _LEAST_SHARE)
    least = fma(gain * column_share, minimum(rows.sqrt(), columns.sqrt()), gain * eps)
    return maximum(fma(gain * share, columns.sqrt(), gain * eps), least)


def _limit(now: Expr, average: Expr) -> Expr:
    """How many divisors a gradient may count for, given its row's or its column's mean square.

    It is some times the usual size, or this step's if that is larger, as in a rare embedding row.
    But it is never more than Adam's own second moment would allow.
    """
    size = maximum(1.0 / scalar("root_bias"), where(average > 0.0, now / average, 0.0).sqrt())
    return minimum(scalar("usual sizes") * size, 1.0 / scalar("1 - beta2").sqrt())


def factored_scalars(group: Group, step: int) -> dict[str, Number]:
    """Adam's first steps are near lr whatever the gradient, so the limit starts at one size."""
    sizes = min(max(step**0.5 / 2, 1.0), _MOST_SIZES)
    return {"last eps": _eps_at(group, step - 1), "usual sizes": sizes}


def _eps_at(group: Mapping[str, Any], step: int) -> Number:
    eps: Number = number_of(group["eps"]) * (1 - number_of(group["betas"][1]) ** step) ** 0.5
    return eps


class FactoredTranslation(Translation):
    """Both ways, the next step's momentum moves the weight as it would have."""

    own, reference = SLOTS, MOMENTS

    def to_reference(self, values: Mapping[str, Tensor], subject: Subject) -> dict[str, Tensor]:
        rows, columns = values[ROWS], values[COLUMNS]
        overall = rows.mean(-2, keepdim=True)
        column_share = _SHARE_BESIDE_OUTLIER - _SHARE_SLOPE * columns / overall
        column_share = column_share.where(column_share > _LEAST_SHARE, _LEAST_SHARE)

        def own_part(x: Tensor, per: Per) -> Tensor:
            return dtensors.part_of_means(x, subject.param, per.summed_dims(subject.param.dim()))

        shares = own_part((rows / overall).nan_to_num(0.0).sqrt(), Per.ROW)
        rows, columns = own_part(rows.sqrt(), Per.ROW), own_part(columns.sqrt(), Per.COLUMN)
        least = torch.minimum(rows, columns) * own_part(column_share, Per.COLUMN)
        root = torch.maximum(shares * columns, least)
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
