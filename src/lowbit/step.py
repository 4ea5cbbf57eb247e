"""Decode, rule and encode, traced as one graph."""

from abc import ABC, abstractmethod
from functools import cache

import torch

from lowbit.expr import Buffer, Expr, Graph, load, scalar
from lowbit.formats.base import Slot
from lowbit.formats.floats import round_weight
from lowbit.noise import WEIGHT_STREAM, uniform
from lowbit.storage import Storage

#: The scalar under which the root of a squared slot no longer affects a rule's update.
FLOOR = "floor"


class Rule(ABC):
    """An update in full precision, one element at a time, that knows nothing of storage.

    A rule is hashable, and equal rules share their kernels. So its fields are the switches
    that change the arithmetic; numbers come in at run time, through `scalar`.
    """

    @property
    @abstractmethod
    def slots(self) -> tuple[Slot, ...]: ...

    @abstractmethod
    def update(self, weight: Expr, grad: Expr, state: dict[str, Expr]) -> Expr:
        """Return the new weight, and put each slot's new value in `state`."""


@cache
def step_graph(
    rule: Rule,
    storage: Storage,
    stochastic: bool,
    weight_dtype: torch.dtype,
    grad_dtype: torch.dtype,
) -> Graph:
    """One step in place. It takes the weight, the gradient, then the storage's buffers."""
    weight, grad = Buffer("weight", weight_dtype), Buffer("grad", grad_dtype)
    state = storage.decode()
    updated = rule.update(load(weight), load(grad), state)
    stores = {
        weight: round_weight(updated, weight_dtype, uniform(WEIGHT_STREAM)),
        **storage.encode(state, scalar(FLOOR), load(grad), stochastic),
    }
    return Graph(stores, storage.block_size, (weight, grad, *storage.buffers))


@cache
def recode_graph(source: Storage, target: Storage, stochastic: bool) -> Graph:
    """Quantize or dequantize: one side is unquantized. It takes source, then target buffers."""
    stores = target.encode(source.decode(), scalar(FLOOR), None, stochastic)
    block_size = source.block_size or target.block_size
    return Graph(stores, block_size, (*source.buffers, *target.buffers))
