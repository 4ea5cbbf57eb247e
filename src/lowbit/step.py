"""Decode, rule and encode, traced as one graph."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cache

import torch

from lowbit.expr import Buffer, Expr, Graph, fma, load, scalar, where
from lowbit.formats.base import Slot
from lowbit.formats.floats import round_weight
from lowbit.noise import WEIGHT_STREAM, uniform
from lowbit.storage import Storage


class State(dict[str, Expr]):
    """Each slot's value by name, and `eps` to add to the root of a squared one."""

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage.decode())
        self.eps = storage.eps()


class Rule(ABC):
    """An update in full precision, one element at a time, that knows nothing of storage.

    A rule is hashable, and equal rules share their kernels. So its fields are the switches
    that change the arithmetic; numbers come in at run time, through `scalar`.
    """

    @property
    @abstractmethod
    def slots(self) -> tuple[Slot, ...]: ...

    @abstractmethod
    def update(self, weight: Expr, grad: Expr, state: State) -> Expr:
        """Return the new weight, and put each slot's new value in `state`."""

    def compensate(self, weight: Expr, lost: Mapping[str, Expr], state: State) -> Expr:
        """Move the new weight now, as what was rounded away would have over later steps.

        `lost` has that part of each slot that is `over` another, divided by that one's root +
        eps. It is given only where codes are coarse. Other slots get none: with no divisor to
        bound it, the move raises the next gradient and so the next move, and can diverge.
        """
        return weight


def with_decay(grad: Expr, weight: Expr) -> Expr:
    """grad + weight_decay * weight. With no decay, an infinite weight (a mask) adds no NaN."""
    decay = scalar("weight_decay")
    return where(decay.equals(0.0), grad, fma(weight, decay, grad))


@cache
def step_graph(
    rule: Rule,
    storage: Storage,
    rounding: str,
    weight_dtype: torch.dtype,
    grad_dtype: torch.dtype,
) -> Graph:
    """One step in place. It takes the weight, the gradient, then the storage's buffers."""
    weight, grad = Buffer("weight", weight_dtype), Buffer("grad", grad_dtype)
    state = State(storage)
    updated = rule.update(load(weight), load(grad), state)
    if lost := storage.lost(state, load(grad), rounding):
        updated = rule.compensate(updated, lost, state)
    stores = {
        weight: round_weight(updated, weight_dtype, uniform(WEIGHT_STREAM)),
        **storage.encode(state, load(grad), rounding),
    }
    return Graph(stores, storage.block_size, (weight, grad, *storage.buffers))


@cache
def recode_graph(source: Storage, target: Storage, rounding: str) -> Graph:
    """Quantize or dequantize: one side is unquantized. It takes source, then target buffers."""
    stores = target.encode(source.decode(), None, rounding)
    block_size = source.block_size or target.block_size
    return Graph(stores, block_size, (*source.buffers, *target.buffers))
