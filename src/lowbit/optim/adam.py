"""Adam and AdamW, whose two moments LAMB, AdEMAMix, Prodigy and Muon's other groups keep too."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from lowbit.backends.eager import evaluate
from lowbit.engine.rule import Momentum, Rule, State, ema, ema_of_squares, mean, with_decay
from lowbit.engine.scalars import Number, as_float, smaller
from lowbit.formats.base import Per, RatioSlot, Slot
from lowbit.formats.ratio import Ratio
from lowbit.ir.expr import Expr, clamp, const, fma, maximum, minimum, scalar, where
from lowbit.ir.layout import Layout
from lowbit.optim.base import Optimizer, named_arguments
from lowbit.optim.hyperparameters import check_betas, check_non_negative, warn_of_long_memory
from lowbit.sharding import dtensors
from lowbit.state.optimizer_view import Group
from lowbit.state.options import FACTORED, Options, Precision, choice
from lowbit.state.storage import EPS
from lowbit.state.translation import Subject, Translation

MOMENTS = (Slot("exp_avg", over="exp_avg_sq"), Slot("exp_avg_sq", signed=False, squared=True))
WITH_AMSGRAD = (*MOMENTS, Slot("max_exp_avg_sq", signed=False, squared=True, accumulates=False))
# Compensation turns rounding errors into noise on the weight, of this many times their size.
_MOST_LATER_STEPS = 10.0


@dataclass(frozen=True)
class AdamRule(Rule):
    decoupled: bool = True
    amsgrad: bool = False

    @property
    def trains_with_2_bits(self) -> bool:
        return not self.amsgrad

    @property
    def slots(self) -> tuple[Slot, ...]:
        return WITH_AMSGRAD if self.amsgrad else MOMENTS

    def update(self, weight: Expr, grad: Expr, state: State) -> Expr:
        weight, ratio = self.split(weight, grad, state)
        return fma(-state.hyper.lr * state.hyper.correction, ratio, weight)

    def split(self, weight: Expr, grad: Expr, state: State) -> tuple[Expr, Expr]:
        """The weight after its decay, and the direction before its bias correction."""
        h = state.hyper
        if self.decoupled:
            return weight * (1 - h.lr * h.weight_decay), self.direction(grad, state)
        return weight, self.direction(with_decay(grad, weight), state)

    def direction(self, grad: Expr, state: State) -> Expr:
        m, v = update_moments(grad, state)
        if self.amsgrad:
            v = state["max_exp_avg_sq"] = maximum(state["max_exp_avg_sq"], v)
        return m / (v.sqrt() + state.eps)

    @property
    def momentum(self) -> Momentum:
        h = State.hyper
        usual_size = ((1 - h.beta1) / (1 + h.beta1)).sqrt()
        return Momentum("exp_avg", "beta1", h.root_bias, usual_size, corrects_bias=True)

    def momentum_divisor(self, state: State) -> Expr:
        return state["max_exp_avg_sq" if self.amsgrad else "exp_avg_sq"].sqrt() + state.eps

    def compensate(self, weight: Expr, lost: Mapping[str, Expr], state: State) -> Expr:
        ratio = lost["exp_avg"]
        if self.amsgrad:
            own, peak = (state[slot.name].sqrt() + state.eps for slot in WITH_AMSGRAD[1:])
            ratio = ratio * where(own < peak, own / peak, 1.0)
        return fma(-state.hyper.lr * state.hyper.later_steps, ratio, weight)


_adam_rule = cache(AdamRule)  # each group is asked for its rule at every step


def update_moments(grad: Expr, state: State) -> tuple[Expr, Expr]:
    m = state["exp_avg"] = ema(state["exp_avg"], grad, state.hyper.beta1)
    v = state["exp_avg_sq"] = ema_of_squares(state["exp_avg_sq"], grad, state.hyper.beta2)
    return m, v


def with_corrections(scalars: dict[str, Number], group: Group) -> dict[str, Number]:
    """The scalars, with those added that make Adam's direction correction * m / (sqrt(v) + eps).

    v's bias correction is moved out of the division, which the state then shares. So it goes into
    eps, which formats need outside a step too. A part of that ratio moves the weight by
    `later_steps` times itself, in units of lr, after this step.
    """
    beta1, step = scalars["beta1"], scalars["step"]
    root_bias = scalars["root_bias"] = (1 - scalars["beta2"] ** step) ** 0.5
    scalars["correction"] = root_bias / (1 - beta1**step)
    scalars["later_steps"] = root_bias * later_steps(group, beta1)
    scalars[EPS] = scalars[EPS] * root_bias
    return scalars


def later_steps(group: Group, beta1: Number) -> Number:
    """Two bits always round a block towards zero, so all that they lose must be made up."""
    steps = beta1 / (1 - beta1)
    return steps if group["bits"] == 2 else smaller(steps, _MOST_LATER_STEPS)


def check_moments(group: Group, betas: int = 2) -> None:
    check_betas(group, betas)
    check_non_negative(group, "eps", "weight_decay")
    beta1, beta2 = map(float, group["betas"][:2])
    warn_of_long_memory(group, "betas[0]", beta1)
    # Where gradients stop, m / sqrt(v) is multiplied by beta1 / sqrt(beta2) at each step
    # until v reaches eps. From here on that comes to more than about 16 times.
    encoding = Precision.of(group).encoding
    if beta1**2.5 > beta2 and encoding and isinstance(encoding.format_for(MOMENTS[0]), Ratio):
        warnings.warn(
            f"with betas=({beta1:g}, {beta2:g}), m / sqrt(v) grows without bound where "
            f"gradients stop, and scheme={encoding.scheme!r} then loses that block's other "
            "momenta; use scheme='dynamic' or bits=32",
            stacklevel=3,
        )


# What follows, up to `Adam`, is for `factored=True`.
RATIO, ROWS, COLUMNS = "exp_avg_ratio", "exp_avg_sq_row", "exp_avg_sq_col"
_FACTORED_SLOTS = (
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
    """Adam with a matrix's second moment as a row vector times a column vector.

    It keeps m / (sqrt(v) + eps), since that has the same spread all over a block.
    """

    slots = _FACTORED_SLOTS

    def for_parameter(self, param: Tensor, is_quantized: bool) -> Rule:
        """The last dimensions of a convolution are too short to gain anything."""
        is_matrix = param.dim() > 1 and len(Layout.of(param.shape).trailing) == 1
        return self if is_matrix and not param.is_complex() else AdamRule(self.decoupled)

    def direction(self, grad: Expr, state: State) -> Expr:
        """The product can be far under an element's own second moment, so steps need a limit.

        It acts on the gradient, and the momentum stays linear. An 8-bit weight's rounding errors
        are in there too, and a limit could not tell them from the rest.
        """
        h = state.hyper
        decayed_divisor = _divisor(state, h.last_eps, h.beta1)
        square, limits = where(grad * grad < _LARGEST_SQUARE, grad * grad, 0.0), []
        for slot in _FACTORED_SLOTS[1:]:
            now = mean(square, slot.per)
            state[slot.name] = ema(state[slot.name], now, h.beta2)
            limits.append(_limit(now, state[slot.name]))
        divisor = _divisor(state, state.eps)
        # What is carried over never grows, however fast the divisor falls.
        carried = state[RATIO] * minimum(decayed_divisor, divisor)
        limit = maximum(*limits) * divisor
        ratio = fma(1 - h.beta1, clamp(grad, -limit, limit), carried) / divisor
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
    return _root(state[ROWS], state[COLUMNS], mean(state[ROWS], Per.COLUMN), eps, gain)


def _root(rows: Expr, columns: Expr, overall: Expr, eps: Expr, gain: Expr | float) -> Expr:
    """gain * (root + eps), with as much of the work as possible done once per row or column."""
    share = where(overall > 0.0, rows / overall, 0.0).sqrt()
    column_share = _SHARE_BESIDE_OUTLIER - _SHARE_SLOPE * columns / overall
    column_share = where(column_share > _LEAST_SHARE, column_share, _LEAST_SHARE)
    least = fma(gain * column_share, minimum(rows.sqrt(), columns.sqrt()), gain * eps)
    return maximum(fma(gain * share, columns.sqrt(), gain * eps), least)


def _limit(now: Expr, average: Expr) -> Expr:
    """How many divisors a gradient may count for, given its row's or its column's mean square.

    It is some times the usual size, or this step's if that is larger, as in a rare embedding row.
    But it is never more than Adam's own second moment would allow. Adam's first steps are near lr
    whatever the gradient, so the limit starts at one size.
    """
    h = State.hyper
    size = maximum(1 / h.root_bias, where(average > 0.0, now / average, 0.0).sqrt())
    return minimum(clamp(h.step.sqrt() / 2, 1.0, _MOST_SIZES) * size, 1 / (1 - h.beta2).sqrt())


def _eps_at(group: Mapping[str, Any], step: int) -> Number:
    eps: Number = as_float(group["eps"]) * (1 - as_float(group["betas"][1]) ** step) ** 0.5
    return eps


class FactoredTranslation(Translation):
    """The way to Adam's moments and back. The next step's momentum moves the weight as before."""

    own, reference = _FACTORED_SLOTS, MOMENTS

    def to_reference(self, values: Mapping[str, Tensor], subject: Subject) -> dict[str, Tensor]:
        param = subject.param
        of_rows, of_columns = (per.summed_dims(param.dim()) for per in (Per.ROW, Per.COLUMN))
        overall = values[ROWS].mean(-2, keepdim=True)
        parts = {
            scalar(ROWS): dtensors.part_of_means(values[ROWS], param, of_rows),
            scalar(COLUMNS): dtensors.part_of_means(values[COLUMNS], param, of_columns),
            scalar("overall"): dtensors.part_of_means(overall, param, (*of_rows, *of_columns)),
        }
        rows, columns, all_rows = parts
        root = evaluate(_root(rows, columns, all_rows, const(0.0), 1.0), parts)
        momentum = values[RATIO] * (root + _eps_at(subject.group, subject.step))
        return {"exp_avg": momentum, "exp_avg_sq": root.square_()}

    def to_own(self, values: Mapping[str, Tensor], subject: Subject) -> dict[str, Tensor]:
        squares, param = values["exp_avg_sq"], subject.param
        ratio = values["exp_avg"] / (squares.sqrt() + _eps_at(subject.group, subject.step))
        usable = squares.where(squares < _LARGEST_SQUARE, 0.0)
        means = {
            slot.name: dtensors.mean_over_parts(usable, param, slot.per.summed_dims(param.dim()))
            for slot in _FACTORED_SLOTS[1:]
        }
        return {RATIO: ratio.nan_to_num_(0.0, 0.0, 0.0), **means}


class Adam(Optimizer):
    """`torch.optim.Adam` with low-bit state. At step t, with g the gradient plus decay * w:

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        w = w - lr * (m / (1 - beta1**t)) / (sqrt(v / (1 - beta2**t)) + eps)

    It takes torch's arguments and `lowbit.options.Options`. `foreach` has no effect, and `fused`
    only lets a GradScaler take fp16 gradients.

    With `factored=True`, a matrix's v is a row vector times a column vector, which halves the
    state. That changes the algorithm, and not only its storage: steps differ from Adam's.
    """

    slots = (*WITH_AMSGRAD, *_FACTORED_SLOTS)
    translation = FactoredTranslation()
    can_be_factored = True
    name_in_bitsandbytes = "Adam"
    identifying_keys = ("lr", "betas", "eps", "weight_decay", "amsgrad")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        factored: bool = False,
        **options: Unpack[Options],
    ) -> None:
        hyperparameters = named_arguments(locals())
        if factored is False:  # a distributed checkpoint without the key must still load
            del hyperparameters[FACTORED]
        super().__init__(params, hyperparameters, options)

    def check(self, group: Group) -> None:
        check_moments(group)
        if FACTORED in group and choice(group, FACTORED, (False, True)):
            Adam.rule(self, group)  # it refuses amsgrad

    def rule(self, group: Group) -> Rule:
        decoupled = bool(group["decoupled_weight_decay"])
        if not group.get(FACTORED):
            return _adam_rule(decoupled, bool(group["amsgrad"]))
        if group["amsgrad"]:
            raise ValueError(
                "amsgrad needs a maximum for each element, which factored=True lacks; use only "
                "one of them"
            )
        return FactoredRule(decoupled)

    def scalars(self, group: Group, step: int) -> dict[str, Number]:
        scalars = with_corrections(super().scalars(group, step), group)
        if group.get(FACTORED):
            scalars["last_eps"] = _eps_at(group, step - 1)
        return scalars


class AdamW(Adam):
    """`torch.optim.AdamW` with low-bit state: `Adam`, with the decay applied to the weight.

    It takes torch's arguments and `lowbit.options.Options`. `foreach` has no effect, and `fused`
    only lets a GradScaler take fp16 gradients.
    `factored=True` halves the state by keeping a matrix's second moment as a row vector times a
    column vector, which changes the algorithm.

    Examples:
        >>> import lowbit, torch
        >>> model = torch.nn.Linear(512, 512, bias=False)
        >>> optimizer = lowbit.AdamW(model.parameters(), lr=3e-4)
        >>> model(torch.randn(4, 512)).square().mean().backward()
        >>> optimizer.step()
        >>> tensors = filter(torch.is_tensor, optimizer.state[model.weight].values())
        >>> round(sum(tensor.nbytes for tensor in tensors) / model.weight.numel(), 2)
        2.05
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = True,
        factored: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, **named_arguments(locals()), **options)

    def check(self, group: Group) -> None:
        super().check(group)
        if not group["decoupled_weight_decay"] and group["weight_decay"] != 0:
            raise ValueError(
                "decoupled_weight_decay=False belongs to Adam, and this is AdamW; use "
                "lowbit.Adam, or leave it out"
            )
        group["decoupled_weight_decay"] = True  # with no decay, Adam's checkpoint is as good
