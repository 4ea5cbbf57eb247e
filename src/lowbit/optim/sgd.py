"""Stochastic gradient descent with momentum."""

from dataclasses import dataclass

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from lowbit.engine.rule import Momentum, Rule, State, with_decay
from lowbit.formats.base import Slot
from lowbit.ir.expr import Expr, fma, where
from lowbit.optim.base import Optimizer, named_arguments
from lowbit.optim.hyperparameters import (
    check_non_negative,
    check_range,
    is_used,
    warn_of_long_memory,
)
from lowbit.state.optimizer_view import Group
from lowbit.state.options import Options

_SLOTS = (Slot("momentum_buffer"),)


@dataclass(frozen=True)
class SGDRule(Rule):
    has_momentum: bool
    nesterov: bool
    decays: bool = True

    @property
    def slots(self) -> tuple[Slot, ...]:
        return _SLOTS if self.has_momentum else ()

    @property
    def momentum(self) -> Momentum | None:
        buffer = Momentum("momentum_buffer", "momentum", is_nesterov=self.nesterov)
        return buffer if self.has_momentum else None

    def update(self, weight: Expr, grad: Expr, state: State) -> Expr:
        return fma(-state.hyper.lr, self.direction(weight, grad, state), weight)

    def direction(self, weight: Expr, grad: Expr, state: State) -> Expr:
        direction = with_decay(grad, weight) if self.decays else grad
        if self.has_momentum:
            h = state.hyper
            share = where(state.is_new, 1.0, 1 - h.dampening)
            buffer = fma(share, direction, h.momentum * state["momentum_buffer"])
            state["momentum_buffer"] = buffer
            direction = fma(h.momentum, buffer, direction) if self.nesterov else buffer
        return direction


class SGD(Optimizer):
    """`torch.optim.SGD` with low-bit momentum. With g the gradient plus decay * w:

        b = momentum * b + (1 - dampening) * g      (b = g at the first step)
        w = w - lr * (g + momentum * b if nesterov else b)

    It takes torch's arguments and `lowbit.options.Options`. A sparse gradient is made dense.

    Examples:
        >>> import lowbit, torch
        >>> weight = torch.nn.Parameter(torch.zeros(2))
        >>> optimizer = lowbit.SGD([weight], lr=1.0, momentum=0.5)
        >>> weight.grad = torch.tensor([1.0, -2.0])
        >>> optimizer.step(), optimizer.step(), weight.tolist()
        (None, None, [-2.5, 5.0])
    """

    slots = _SLOTS
    name_in_bitsandbytes = "SGD"
    identifying_keys = ("lr", "momentum", "dampening", "weight_decay", "nesterov")
    takes_sparse_gradients = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("nesterov=True needs a momentum above 0, and dampening=0")
        super().__init__(params, named_arguments(locals()), options)

    def check(self, group: Group) -> None:
        check_non_negative(group, "momentum", "weight_decay")
        warn_of_long_memory(group, "momentum", group["momentum"])
        check_range("dampening", group["dampening"], signed=True)

    def rule(self, group: Group) -> Rule:
        moving = bool(group["momentum"] != 0)
        return SGDRule(moving, moving and bool(group["nesterov"]), is_used(group["weight_decay"]))

    def dense_state_has_step(self, group: Group) -> bool:
        return False
