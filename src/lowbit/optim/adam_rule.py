"""Adam's arithmetic per element."""

from collections.abc import Mapping
from dataclasses import dataclass

from lowbit.engine.rule import Momentum, Rule, State, with_decay
from lowbit.formats.base import Slot
from lowbit.ir.expr import Expr, fma, maximum, scalar, where
from lowbit.optim.moments import MOMENTS, update_moments

WITH_AMSGRAD = (*MOMENTS, Slot("max_exp_avg_sq", signed=False, squared=True, accumulates=False))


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
        decayed, ratio = self.split(weight, grad, state)
        return fma(-(scalar("lr") * scalar("correction")), ratio, decayed)

    def split(self, weight: Expr, grad: Expr, state: State) -> tuple[Expr, Expr]:
        """The weight after its decay, and the direction before its bias correction."""
        if self.decoupled:
            weight = weight * scalar("1 - lr * weight_decay")
        else:
            grad = with_decay(grad, weight)
        return weight, self.direction(grad, state)

    def direction(self, grad: Expr, state: State) -> Expr:
        m, v = update_moments(grad, state)
        if self.amsgrad:
            v = state["max_exp_avg_sq"] = maximum(state["max_exp_avg_sq"], v)
        return m / (v.sqrt() + state.eps)

    @property
    def momentum(self) -> Momentum:
        usual_size = (scalar("1 - beta1") / (1.0 + scalar("beta1"))).sqrt()
        return Momentum("exp_avg", "beta1", scalar("root_bias"), usual_size, corrects_bias=True)

    def momentum_divisor(self, state: State) -> Expr:
        return state["max_exp_avg_sq" if self.amsgrad else "exp_avg_sq"].sqrt() + state.eps

    def compensate(self, weight: Expr, lost: Mapping[str, Expr], state: State) -> Expr:
        ratio = lost["exp_avg"]
        if self.amsgrad:
            own, peak = (state[slot.name].sqrt() + state.eps for slot in WITH_AMSGRAD[1:])
            ratio = ratio * where(own < peak, own / peak, 1.0)
        return fma(-(scalar("lr") * scalar("later_steps")), ratio, weight)
