"""Adam and AdamW."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from lowbit.backends.jobs import Scalars
from lowbit.engine.rule import Rule, State, with_decay
from lowbit.formats.base import Slot
from lowbit.ir.expr import Expr, fma, maximum, scalar, where
from lowbit.optim.base import Optimizer
from lowbit.optim.moments import MOMENTS, check_moments, moment_scalars, update_moments
from lowbit.state.contents import Group
from lowbit.state.options import Options

if TYPE_CHECKING:
    from typing_extensions import Unpack

_SLOTS = (*MOMENTS, Slot("max_exp_avg_sq", signed=False, squared=True, accumulates=False))


@dataclass(frozen=True)
class AdamRule(Rule):
    decoupled: bool = True
    amsgrad: bool = False

    @property
    def slots(self) -> tuple[Slot, ...]:
        return _SLOTS if self.amsgrad else MOMENTS

    def update(self, weight: Expr, grad: Expr, state: State) -> Expr:
        decayed, ratio = self.split(weight, grad, state)
        return fma(-(scalar("lr") * scalar("correction")), ratio, decayed)

    def split(self, weight: Expr, grad: Expr, state: State) -> tuple[Expr, Expr]:
        """The weight after its decay, and the direction before its bias correction."""
        if self.decoupled:
            weight = weight * scalar("1 - lr * weight_decay")
        else:
            grad = with_decay(grad, weight)
        m, v = update_moments(grad, state)
        if self.amsgrad:
            v = state["max_exp_avg_sq"] = maximum(state["max_exp_avg_sq"], v)
        return weight, m / (v.sqrt() + state.eps)

    def compensate(self, weight: Expr, lost: Mapping[str, Expr], state: State) -> Expr:
        ratio = lost["exp_avg"]
        if self.amsgrad:
            own, peak = (state[slot.name].sqrt() + state.eps for slot in _SLOTS[1:])
            ratio = ratio * where(own < peak, own / peak, 1.0)
        return fma(-(scalar("lr") * scalar("later_steps")), ratio, weight)


class Adam(Optimizer):
    """`torch.optim.Adam` with low-bit state. At step t, with g the gradient plus decay * w:

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        w = w - lr * (m / (1 - beta1**t)) / (sqrt(v / (1 - beta2**t)) + eps)

    It takes torch's arguments and `lowbit.options.Options`. `foreach` and `fused` have no effect.
    """

    slots = _SLOTS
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
        **options: Unpack[Options],
    ) -> None:
        hyperparameters = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, hyperparameters, options)

    def check(self, group: Group) -> None:
        check_moments(group)

    def rule(self, group: Group) -> Rule:
        return AdamRule(bool(group["decoupled_weight_decay"]), bool(group["amsgrad"]))

    def scalars(self, group: Group, step: int) -> Scalars:
        return moment_scalars(group, step)


class AdamW(Adam):
    """`torch.optim.AdamW` with low-bit state: `Adam`, with the decay applied to the weight.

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
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
            **options,
        )

    def check(self, group: Group) -> None:
        super().check(group)
        if not group["decoupled_weight_decay"] and group["weight_decay"] != 0:
            raise ValueError("decoupled_weight_decay=False belongs to Adam, and this is AdamW")
        group["decoupled_weight_decay"] = True  # with no decay, Adam's checkpoint is as good
