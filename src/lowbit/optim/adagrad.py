"""Adagrad."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from lowbit.backends.jobs import Scalars
from lowbit.engine.rule import Rule, State, with_decay
from lowbit.formats.base import Slot
from lowbit.ir.expr import Expr, fma, scalar, where
from lowbit.optim.base import Optimizer
from lowbit.optim.hyperparameters import check_sizes, is_used, numbers_of
from lowbit.state.contents import Group
from lowbit.state.options import Options

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class AdagradRule(Rule):
    decays: bool
    has_start: bool

    slots = (Slot("sum", signed=False, squared=True),)

    def update(self, weight: Expr, grad: Expr, state: State) -> Expr:
        if self.decays:
            grad = with_decay(grad, weight)
        if self.has_start:
            state["sum"] += where(state.is_new, scalar("initial_accumulator_value"), 0.0)
        state["sum"] = fma(grad, grad, state["sum"])
        return fma(-scalar("step_size"), grad / (state["sum"].sqrt() + state.eps), weight)


class Adagrad(Optimizer):
    """`torch.optim.Adagrad` with a low-bit sum. At step t, with g the gradient plus decay * w:

        s = s + g**2      (s starts at initial_accumulator_value)
        w = w - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)

    It takes torch's arguments and `lowbit.options.Options`. A sparse gradient is made dense.
    """

    slots = AdagradRule.slots
    name_in_bitsandbytes = "Adagrad"
    takes_sparse_gradients = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        hyperparameters = {
            "lr": lr,
            "lr_decay": lr_decay,
            "eps": eps,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, hyperparameters, options)

    def check(self, group: Group) -> None:
        check_sizes(group, "lr_decay", "weight_decay", "initial_accumulator_value", "eps")

    def rule(self, group: Group) -> Rule:
        return AdagradRule(
            is_used(group["weight_decay"]), is_used(group["initial_accumulator_value"])
        )

    def scalars(self, group: Group, step: int) -> Scalars:
        lr, lr_decay = numbers_of(group, "lr", "lr_decay").values()
        scalars = numbers_of(group, "weight_decay", "initial_accumulator_value", "eps")
        return scalars | {"step_size": lr / (1 + (step - 1) * lr_decay)}
