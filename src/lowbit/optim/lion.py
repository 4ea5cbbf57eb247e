"""Lion (Chen et al., arXiv 2302.06675)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from lowbit.backends.jobs import Scalars
from lowbit.engine.rule import Rule, State, sign
from lowbit.formats.base import Slot
from lowbit.ir.expr import Expr, fma, scalar
from lowbit.optim.base import Optimizer
from lowbit.optim.hyperparameters import (
    check_betas,
    check_sizes,
    number_of,
    numbers_of,
    warn_of_long_memory,
)
from lowbit.state.optimizer_view import Group
from lowbit.state.options import Options

if TYPE_CHECKING:
    from typing_extensions import Unpack


class LionRule(Rule):
    slots = (Slot("exp_avg"),)

    def update(self, weight: Expr, grad: Expr, state: State) -> Expr:
        m = state["exp_avg"]
        direction = sign(fma(scalar("1 - beta1"), grad, scalar("beta1") * m))
        state["exp_avg"] = fma(scalar("1 - beta2"), grad, scalar("beta2") * m)
        return fma(-scalar("lr"), direction, weight * scalar("1 - lr * weight_decay"))


class Lion(Optimizer):
    """Lion with low-bit momentum. With g the gradient:

        w = w - lr * (sign(beta1 * m + (1 - beta1) * g) + weight_decay * w)
        m = beta2 * m + (1 - beta2) * g

    It takes `lowbit.options.Options` too.
    """

    slots = LionRule.slots
    name_in_bitsandbytes = "Lion"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float = 0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay}, options)

    def check(self, group: Group) -> None:
        check_betas(group, 2)
        check_sizes(group, "weight_decay")
        warn_of_long_memory(group, "betas[1]", group["betas"][1])

    def rule(self, group: Group) -> Rule:
        return LionRule()

    def scalars(self, group: Group, step: int) -> Scalars:
        lr, decay = numbers_of(group, "lr", "weight_decay").values()
        beta1, beta2 = map(number_of, group["betas"])
        betas = {"beta1": beta1, "beta2": beta2, "1 - beta1": 1 - beta1, "1 - beta2": 1 - beta2}
        return betas | {"lr": lr, "1 - lr * weight_decay": 1 - lr * decay}

    def dense_state_has_step(self, group: Group) -> bool:
        return False
