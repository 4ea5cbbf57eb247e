"""Lion (Chen et al., arXiv 2302.06675)."""

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from lowbit.engine.rule import Rule, State, ema, sign
from lowbit.formats.base import Slot
from lowbit.ir.expr import Expr, fma
from lowbit.optim.base import Optimizer, named_arguments
from lowbit.optim.hyperparameters import check_betas, check_non_negative, warn_of_long_memory
from lowbit.state.optimizer_view import Group
from lowbit.state.options import Options


class LionRule(Rule):
    slots = (Slot("exp_avg"),)

    def update(self, weight: Expr, grad: Expr, state: State) -> Expr:
        h = state.hyper
        direction = sign(ema(state["exp_avg"], grad, h.beta1))
        state["exp_avg"] = ema(state["exp_avg"], grad, h.beta2)
        return fma(-h.lr, direction, weight * (1 - h.lr * h.weight_decay))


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
        super().__init__(params, named_arguments(locals()), options)

    def check(self, group: Group) -> None:
        check_betas(group, 2)
        check_non_negative(group, "weight_decay")
        warn_of_long_memory(group, "betas[1]", group["betas"][1])

    def rule(self, group: Group) -> Rule:
        return LionRule()

    def dense_state_has_step(self, group: Group) -> bool:
        return False
