"""LAMB (You et al., arXiv 1904.00962)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from lowbit.backends.jobs import Scalars
from lowbit.engine.rule import NormRule, Rule, State, with_decay
from lowbit.formats.base import Per
from lowbit.ir.expr import Expr, fma, scalar, where
from lowbit.optim.base import Optimizer
from lowbit.optim.moments import MOMENTS, check_moments, moment_scalars, update_moments
from lowbit.state.contents import Group
from lowbit.state.options import Options

if TYPE_CHECKING:
    from typing_extensions import Unpack


class LAMBRule(NormRule):
    slots = MOMENTS

    def norms(self, weight: Expr, grad: Expr, state: State) -> Mapping[str, Expr]:
        return {"|w|": weight, "|u|": _direction(weight, grad, state)}

    def update(self, weight: Expr, grad: Expr, state: State) -> Expr:
        return fma(-_step_size(state), _direction(weight, grad, state), weight)

    def compensate(self, weight: Expr, lost: Mapping[str, Expr], state: State) -> Expr:
        return fma(-(_step_size(state) * scalar("later_steps")), lost["exp_avg"], weight)


def _direction(weight: Expr, grad: Expr, state: State) -> Expr:
    m, v = update_moments(grad, state)
    return with_decay(scalar("correction") * (m / (v.sqrt() + state.eps)), weight)


def _step_size(state: State) -> Expr:
    w, u = state.computed("|w|", Per.TENSOR), state.computed("|u|", Per.TENSOR)
    return scalar("lr") * where(w.equals(0.0) | u.equals(0.0), 1.0, w / u)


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
        hyperparameters = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, hyperparameters, options)

    def check(self, group: Group) -> None:
        check_moments(group)
        if "amsgrad" in group:  # the state would load, but its lr means something else here
            raise ValueError("LAMB has no 'amsgrad'; was it saved by Adam?")

    def rule(self, group: Group) -> Rule:
        return LAMBRule()

    def scalars(self, group: Group, step: int) -> Scalars:
        return moment_scalars(group, step)
