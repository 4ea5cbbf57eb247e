"""What bitsandbytes calls LAMB and LARS: AdamW and SGD, with a cap on each tensor's direction.

A direction is shortened until its norm is at most `max_unorm` times the weight's. These are not
the papers' algorithms, and a learning rate that suits one does not suit the other.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from lowbit.engine.rule import Rule, State, rms
from lowbit.formats.base import Slot
from lowbit.ir.expr import Expr, fma, where
from lowbit.optim.adam import AdamRule, AdamW
from lowbit.optim.base import Optimizer
from lowbit.optim.hyperparameters import check_non_negative
from lowbit.optim.sgd import SGD, SGDRule
from lowbit.state.optimizer_view import Group


@dataclass(frozen=True)
class CappedRule(Rule):
    inner: AdamRule | SGDRule

    @property
    def slots(self) -> tuple[Slot, ...]:
        return self.inner.slots

    def for_parameter(self, param: Tensor, is_quantized: bool) -> Rule:
        inner = self.inner.for_parameter(param, is_quantized)
        assert isinstance(inner, AdamRule | SGDRule)
        return CappedRule(inner)

    def update(self, weight: Expr, grad: Expr, state: State) -> Expr:
        h = state.hyper
        decayed, direction = self._split(weight, grad, state)
        most, size = h.max_unorm * rms(weight), rms(direction)
        return fma(-h.lr * where(size > most, most / size, 1.0), direction, decayed)

    def _split(self, weight: Expr, grad: Expr, state: State) -> tuple[Expr, Expr]:
        if isinstance(self.inner, SGDRule):
            return weight, self.inner.direction(weight, grad, state)
        decayed, ratio = self.inner.split(weight, grad, state)
        return decayed, state.hyper.correction * ratio


class _Capped(Optimizer):
    def __init__(self, params: ParamsT, max_unorm: float, **arguments: Any) -> None:
        check_non_negative({"max_unorm": max_unorm}, "max_unorm")
        super().__init__(params, **arguments)
        self.defaults["max_unorm"] = max_unorm
        for group in self.param_groups:
            group.setdefault("max_unorm", max_unorm)

    def check(self, group: Group) -> None:
        super().check(group)
        check_non_negative({"max_unorm": 0} | group, "max_unorm")

    def rule(self, group: Group) -> Rule:
        inner = super().rule(group)
        assert isinstance(inner, AdamRule | SGDRule)
        return CappedRule(inner) if group["max_unorm"] else inner


class CappedAdamW(_Capped, AdamW):
    pass


class CappedSGD(_Capped, SGD):
    pass
