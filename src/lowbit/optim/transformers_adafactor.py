"""Adafactor as transformers has it, and as CAME builds on it. See `lowbit.compat.transformers`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from lowbit.engine.rule import Momentum, Rule, State, ema, mean, rms
from lowbit.engine.scalars import Number, as_float
from lowbit.formats.base import Per, Slot
from lowbit.ir.expr import Expr, fma, maximum
from lowbit.optim.base import Optimizer, named_arguments
from lowbit.optim.hyperparameters import (
    check_non_negative,
    check_non_negative_pair,
    check_positive,
    check_range,
    check_real,
    warn_of_long_memory,
)
from lowbit.state.optimizer_view import Group
from lowbit.state.options import Options
from lowbit.state.storage import EPS


def factor_slots(name: str) -> tuple[Slot, ...]:
    return (
        Slot(f"{name}_row", signed=False, per=Per.ROW, keepdim=False),
        Slot(f"{name}_col", signed=False, per=Per.COLUMN, keepdim=False),
    )


MOMENTUM = Slot("exp_avg")
WEIGHT_RMS = Slot("RMS", signed=False, per=Per.TENSOR, keepdim=False)
OF_MATRICES = factor_slots("exp_avg_sq")
OF_VECTORS = (Slot("exp_avg_sq", signed=False, squared=True),)


def average_in(state: State, slot: Slot, new: Expr, beta: Expr) -> Expr:
    state[slot.name] = ema(state[slot.name], new, beta)
    return state[slot.name]


def inverse_root(state: State, slots: tuple[Slot, ...], squares: Expr, beta: Expr) -> Expr:
    """Update the factors of the squares' average, and return 1 / sqrt of their product."""
    rows, columns = (average_in(state, x, mean(squares, x.per), beta) for x in slots)
    # The mean over a row can be 1e-30 and that of all rows huge, so their roots are divided.
    return (mean(rows, Per.COLUMN).sqrt() / rows.sqrt()) * (1.0 / columns.sqrt())


def clipped_direction(grad: Expr, state: State, is_matrix: bool) -> Expr:
    """The gradient over the root of its second moment, with an RMS of at most the threshold."""
    h = state.hyper
    squares = fma(grad, grad, h.eps1)
    if is_matrix:
        direction = grad * inverse_root(state, OF_MATRICES, squares, h.beta2)
    else:
        direction = grad / average_in(state, OF_VECTORS[0], squares, h.beta2).sqrt()
    return direction * (1.0 / maximum(1.0, rms(direction) / h.clip_threshold))


@dataclass(frozen=True)
class TransformersAdafactorRule(Rule):
    has_momentum: bool
    scale_parameter: bool
    is_for_matrices: bool = True

    @property
    def slots(self) -> tuple[Slot, ...]:
        second = OF_MATRICES if self.is_for_matrices else OF_VECTORS
        return (*[MOMENTUM] * self.has_momentum, *second, WEIGHT_RMS)

    @property
    def momentum(self) -> Momentum | None:
        return Momentum(MOMENTUM.name, "beta1", holds_lr=True) if self.has_momentum else None

    def for_parameter(self, param: Tensor, is_quantized: bool) -> Rule:
        return replace(self, is_for_matrices=param.dim() > 1)

    def update(self, weight: Expr, grad: Expr, state: State) -> Expr:
        h = state.hyper
        lr, state[WEIGHT_RMS.name] = h.lr, rms(weight)
        if self.scale_parameter:
            lr = lr * maximum(h.eps2, rms(weight))
        move = clipped_direction(grad, state, self.is_for_matrices) * lr
        if self.has_momentum:
            move = average_in(state, MOMENTUM, move, h.beta1)
        return fma(weight, 1.0 - h.weight_decay * lr, -move)


class Adafactor(Optimizer):
    """`transformers.Adafactor` as a fused kernel, with a low-bit momentum if `beta1` is given.

    It differs from `lowbit.Adafactor` in more than its arguments: `eps[0]` is added to each
    square, a fixed `lr` is not limited, and the decay is scaled as the step is. It takes
    `lowbit.options.Options` too.
    """

    slots = (MOMENTUM, *OF_MATRICES, *OF_VECTORS, WEIGHT_RMS)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        **options: Unpack[Options],
    ) -> None:
        if lr is not None and relative_step:
            raise ValueError("with relative_step=True, lr has no effect; give only one of them")
        if warmup_init and not relative_step:
            raise ValueError("warmup_init=True needs relative_step=True")
        super().__init__(params, named_arguments(locals()), options)

    def needs_lr(self, group: Group) -> bool:
        return not group["relative_step"]

    def check(self, group: Group) -> None:
        check_non_negative_pair(group, "eps")
        check_positive(group, "clip_threshold")
        check_non_negative(group, "weight_decay")
        check_range("decay_rate", group["decay_rate"], signed=True)
        if group["decay_rate"] > 0:
            raise ValueError(f"decay_rate must be at most 0, not {group['decay_rate']!r}")
        if group["beta1"] is not None:
            check_range("beta1", group["beta1"], below=1)
            warn_of_long_memory(group, "beta1", group["beta1"])

    def check_parameter_suits(self, param: Tensor, group: Group) -> None:
        check_real(param, "Adafactor")

    def rule(self, group: Group) -> Rule:
        return TransformersAdafactorRule(group["beta1"] is not None, bool(group["scale_parameter"]))

    def scalars(self, group: Group, step: int) -> dict[str, Number]:
        beta1, beta2 = group["beta1"] or 0.0, 1 - step ** float(group["decay_rate"])
        scheduled = group | {"lr": _relative_step(group, step), "betas": (beta1, beta2)}
        return super().scalars(scheduled, step) | {EPS: 0.0}

    @staticmethod
    def _get_lr(group: Group, state: Mapping[str, Any]) -> Number:
        """The last step's. transformers' `AdafactorSchedule` calls this by its name."""
        scale = max(group["eps"][1], float(state["RMS"])) if group["scale_parameter"] else 1.0
        return _relative_step(group, int(state["step"])) * scale


def _relative_step(group: Group, step: int) -> Number:
    if not group["relative_step"]:
        return as_float(group["lr"])
    size: float = min(1e-6 * step if group["warmup_init"] else 1e-2, step**-0.5)
    return size
