"""RMSprop."""

from dataclasses import dataclass

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from lowbit.engine.rule import Momentum, Rule, State, ema_of_squares, lerp, with_decay
from lowbit.formats.base import MeanSlot, Slot
from lowbit.ir.expr import Expr, fma
from lowbit.optim.base import Optimizer, named_arguments
from lowbit.optim.hyperparameters import check_non_negative, warn_of_long_memory
from lowbit.state.optimizer_view import Group
from lowbit.state.options import Options

_SLOTS = (
    Slot("square_avg", signed=False, squared=True),
    Slot("momentum_buffer"),
    MeanSlot("grad_avg", over="square_avg"),
)


@dataclass(frozen=True)
class RMSpropRule(Rule):
    has_momentum: bool
    centered: bool

    @property
    def slots(self) -> tuple[Slot, ...]:
        return _SLOTS[:1] + _SLOTS[1:2] * self.has_momentum + _SLOTS[2:] * self.centered

    @property
    def momentum(self) -> Momentum | None:
        size = (1 - State.hyper.momentum**2) ** -0.5
        return (
            Momentum("momentum_buffer", "momentum", usual_size=size) if self.has_momentum else None
        )

    def update(self, weight: Expr, grad: Expr, state: State) -> Expr:
        h, grad = state.hyper, with_decay(grad, weight)
        square = state["square_avg"] = ema_of_squares(state["square_avg"], grad, h.alpha)
        if self.centered:
            mean = state["grad_avg"] = lerp(state["grad_avg"], grad, 1 - h.alpha)
            square = abs(square - mean * mean)  # only fp32's own rounding can make it negative
        direction = grad / (square.sqrt() + state.eps)
        if self.has_momentum:
            direction = fma(h.momentum, state["momentum_buffer"], direction)
            state["momentum_buffer"] = direction
        return fma(-h.lr, direction, weight)


class RMSprop(Optimizer):
    """`torch.optim.RMSprop` with low-bit state. With g the gradient plus decay * w:

        v = alpha * v + (1 - alpha) * g**2
        a = alpha * a + (1 - alpha) * g      (a = 0 unless centered)
        b = momentum * b + g / (sqrt(v - a**2) + eps)
        w = w - lr * b

    It takes torch's arguments and `lowbit.options.Options`.
    """

    slots = _SLOTS
    name_in_bitsandbytes = "RMSprop"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, named_arguments(locals()), options)

    def check(self, group: Group) -> None:
        check_non_negative(group, "alpha", "eps", "momentum", "weight_decay")
        if group["alpha"] > 1:
            raise ValueError(f"alpha must be a number from 0 to 1, not {group['alpha']!r}")
        warn_of_long_memory(group, "momentum", group["momentum"])

    def rule(self, group: Group) -> Rule:
        return RMSpropRule(bool(group["momentum"] > 0), bool(group["centered"]))
