"""LAMB (You et al., arXiv 1904.00962)."""

from collections.abc import Mapping

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from lowbit.engine.rule import Rule, State, rms, with_decay
from lowbit.engine.scalars import Number
from lowbit.ir.expr import Expr, fma, where
from lowbit.optim.adam import MOMENTS, check_moments, update_moments, with_corrections
from lowbit.optim.base import Optimizer, named_arguments
from lowbit.state.optimizer_view import Group
from lowbit.state.options import Options


class LAMBRule(Rule):
    slots = MOMENTS

    def update(self, weight: Expr, grad: Expr, state: State) -> Expr:
        update_moments(grad, state)
        direction = _direction(weight, state)
        return fma(-_step_size(weight, direction), direction, weight)

    def compensate(self, weight: Expr, lost: Mapping[str, Expr], state: State) -> Expr:
        step_size = _step_size(state.old_weight, _direction(state.old_weight, state))
        return fma(-(step_size * state.hyper.later_steps), lost["exp_avg"], weight)


def _direction(weight: Expr, state: State) -> Expr:
    ratio = state["exp_avg"] / (state["exp_avg_sq"].sqrt() + state.eps)
    return with_decay(state.hyper.correction * ratio, weight)


def _step_size(weight: Expr, direction: Expr) -> Expr:
    w, u = rms(weight), rms(direction)
    return State.hyper.lr * where(w.equals(0.0) | u.equals(0.0), 1.0, w / u)


class LAMB(Optimizer):
    """LAMB with low-bit state. With Adam's m and v, and L2 norms over each tensor:

        u = (m / (1 - beta1**t)) / (sqrt(v / (1 - beta2**t)) + eps) + weight_decay * w
        w = w - lr * |w| / |u| * u      (the ratio is 1 if either norm is zero)

    It takes `lowbit.options.Options` too.
    """

    slots = MOMENTS

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, named_arguments(locals()), options)

    def check(self, group: Group) -> None:
        check_moments(group)
        # The state of these would load, but their lr means something else.
        for key, owner in (("amsgrad", "Adam"), ("d_coef", "Prodigy")):
            if key in group:
                raise ValueError(f"LAMB has no {key!r}; was it saved by {owner}?")

    def rule(self, group: Group) -> Rule:
        return LAMBRule()

    def scalars(self, group: Group, step: int) -> dict[str, Number]:
        return with_corrections(super().scalars(group, step), group)
