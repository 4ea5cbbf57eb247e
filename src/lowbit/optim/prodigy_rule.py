"""Prodigy's arithmetic per element, and the shapes in which its reference saves the slots."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowbit.engine.rule import State, TotalsRule, with_decay
from lowbit.formats.base import FineSlot, Slot
from lowbit.formats.floats import SIGN
from lowbit.ir.expr import Expr, element_index, fma, scalar, where, wrap
from lowbit.optim.moments import MOMENTS
from lowbit.sharding import dtensors
from lowbit.state.translation import Subject, Translation

_MOMENTUM, _SQUARES = MOMENTS
_SUM = Slot("s", over=_SQUARES.name, slow=True)
# A sum of the steps would be more exact, but would miss what other code does to the weights. A
# step that a clamp or a norm limit has undone would count as progress, and d would run away.
_START = FineSlot("p0", accumulates=False)
SLOTS = (_MOMENTUM, _SUM, _START, _SQUARES)


@dataclass(frozen=True)
class ProdigyRule(TotalsRule):
    has_momentum: bool
    decoupled: bool
    slice_p: int

    @property
    def slots(self) -> tuple[Slot, ...]:
        return SLOTS if self.has_momentum else SLOTS[1:]

    def totals(self, weight: Expr, grad: Expr, state: State) -> Mapping[str, Expr]:
        grad = self._in_slice(self._with_decay(grad, weight))
        offset = _start(weight, state) - weight
        progress = where(grad.equals(0.0), 0.0, grad * offset)  # a mask's offset is NaN
        return {
            "numerator": scalar("gain of numerator") * progress,
            "denominator": scalar("is active") * abs(_new_sum(grad, state)),
        }

    def update(self, weight: Expr, grad: Expr, state: State) -> Expr:
        grad = self._with_decay(grad, weight)
        state[_SUM.name] = _new_sum(self._in_slice(grad), state)
        scaled = scalar("d") * grad
        v = fma(scalar("1 - beta2") * scaled, scaled, scalar("beta2") * state[_SQUARES.name])
        state[_SQUARES.name] = v
        if self.has_momentum:
            old = scalar("beta1") * state[_MOMENTUM.name]
            m = state[_MOMENTUM.name] = fma(scalar("1 - beta1"), scaled, old)
        else:
            m = scalar("is active") * scalar("new d") * grad
        direction = m / (v.sqrt() + state.eps)
        if self.decoupled:
            direction = with_decay(direction, weight)
        state[_START.name] = _start(weight, state)
        return weight - scalar("step size") * direction

    def compensate(self, weight: Expr, lost: Mapping[str, Expr], state: State) -> Expr:
        return weight - scalar("step size") * scalar("later_steps") * lost[_MOMENTUM.name]

    def _with_decay(self, grad: Expr, weight: Expr) -> Expr:
        return grad if self.decoupled else with_decay(grad, weight)

    def _in_slice(self, x: Expr) -> Expr:
        """Zero but for every `slice_p`th element."""
        if self.slice_p == 1:
            return x
        # Times the inverse of an odd number modulo 2**32, its multiples become the smallest ints.
        index, even = element_index(), self.slice_p & -self.slice_p
        odd = self.slice_p // even
        is_multiple = (index * pow(odd, -1, 2**32)) ^ SIGN <= wrap((2**32 - 1) // odd ^ SIGN)
        return where(is_multiple & (index & (even - 1)).equals(0), x, 0.0)


def _start(weight: Expr, state: State) -> Expr:
    return where(state.is_new, weight, state[_START.name])


def _new_sum(grad: Expr, state: State) -> Expr:
    return fma(scalar("gain of s"), grad, scalar("beta3") * state[_SUM.name])


class ProdigyTranslation(Translation):
    """The reference flattens and slices `s` and `p0`, and keeps a `p0` of zeros as one 0."""

    def from_saved(self, state: Mapping[Any, Any], subject: Subject) -> Mapping[Any, Any]:
        shape, every, found = subject.param.shape, subject.group["slice_p"], dict(state)
        sliced = (len(range(0, shape.numel(), every)),)
        for name in (_SUM.name, _START.name):
            saved = state.get(name)
            if isinstance(saved, Tensor) and not dtensors.is_dtensor(saved):
                is_zeros = name == _START.name and not saved.dim() and not saved.any()
                if is_zeros or saved.shape == sliced:
                    found[name] = _spread(saved, shape, every)
        return found

    def to_saved(self, state: dict[Any, Any], subject: Subject) -> dict[Any, Any]:
        """A DTensor cannot be flattened where it lies, so it keeps its shape."""
        if dtensors.is_dtensor(subject.param):
            return state
        every = subject.group["slice_p"]
        return state | {x.name: state[x.name].flatten()[::every].clone() for x in (_SUM, _START)}


def _spread(values: Tensor, shape: torch.Size, every: int) -> Tensor:
    whole = values.new_zeros(shape)
    whole.view(-1)[::every] = values
    return whole
