"""AdEMAMix (Pagliardini et al., arXiv 2409.03137)."""

import math
import warnings

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from lowbit.engine.rule import Rule, State, lerp
from lowbit.engine.scalars import Number, as_float
from lowbit.formats.base import Slot
from lowbit.ir.expr import Expr, fma
from lowbit.optim.adam import MOMENTS, AdamRule, check_moments, with_corrections
from lowbit.optim.base import Optimizer, named_arguments
from lowbit.optim.hyperparameters import check_non_negative
from lowbit.state.optimizer_view import Group
from lowbit.state.options import Options


class AdEMAMixRule(AdamRule):
    slots = (*MOMENTS, Slot("exp_avg_slow", over="exp_avg_sq", slow=True))

    def update(self, weight: Expr, grad: Expr, state: State) -> Expr:
        h = state.hyper
        weight = super().update(weight, grad, state)
        # fp32 holds 1 - beta3 to seven digits, and beta3 would give that only three.
        slow = state["exp_avg_slow"] = lerp(state["exp_avg_slow"], grad, 1 - h.beta3)
        ratio = slow / (state["exp_avg_sq"].sqrt() + state.eps)
        return fma(-h.lr * h.root_bias * h.alpha, ratio, weight)


class AdEMAMix(Optimizer):
    """AdEMAMix with low-bit state: AdamW, with alpha times a slow momentum added to m.

        s = beta3 * s + (1 - beta3) * g
        w = w - lr * ((m / (1 - beta1**t) + alpha * s) / (sqrt(v / (1 - beta2**t)) + eps)
                      + weight_decay * w)

    Over `t_alpha` steps alpha rises evenly from zero, and over `t_beta3` steps the half-life of
    s rises evenly from that of m. It takes `lowbit.options.Options` too. With `bits=4`, s still
    gets 8 bits.
    """

    slots = AdEMAMixRule.slots
    name_in_bitsandbytes = "AdEMAMix"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor, float | Tensor] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, named_arguments(locals()), options)

    def check(self, group: Group) -> None:
        check_moments(group, betas=3)
        check_non_negative(
            group, "alpha", *(key for key in ("t_alpha", "t_beta3") if group[key] is not None)
        )
        if group["bits"] == 2:
            warnings.warn(
                "bits=2 is made for Adam and AdamW, and is unproven with AdEMAMix. Its slow "
                "momentum keeps 8 bits, so the state is only an eighth smaller than with bits=4; "
                "use that",
                stacklevel=1,
            )

    def rule(self, group: Group) -> Rule:
        return AdEMAMixRule()

    def scalars(self, group: Group, step: int) -> dict[str, Number]:
        """They have alpha and beta3 as far as those have risen."""
        beta1, beta2, beta3 = group["betas"]
        if (done := _done(step, group["t_beta3"])) < 1:
            first, last = (-1 / math.log(b) if b else 0.0 for b in map(float, (beta1, beta3)))
            life = min(first + done * (last - first), last)
            beta3 = math.exp(-1 / life) if life else 0.0
        alpha = as_float(group["alpha"]) * _done(step, group["t_alpha"])
        risen = group | {"alpha": alpha, "betas": (beta1, beta2, beta3)}
        return with_corrections(super().scalars(risen, step), group)


def _done(step: int, warm_up: int | None) -> float:
    return min(step / warm_up, 1.0) if warm_up else 1.0
