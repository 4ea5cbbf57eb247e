"""Decode, rule and encode, traced as graphs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch

from lowbit.engine.rule import Rule, State, Sum, TwoPassRule
from lowbit.formats.base import GradientSlot, Per
from lowbit.ir.expr import Buffer, Expr, Graph, Level, block_sum, in_order, load
from lowbit.ir.noise import WEIGHT_STREAM, hashed_with_index, uniform
from lowbit.state.recode import recode
from lowbit.state.shard import Shard
from lowbit.state.storage import Encoding, Storage, full_precision
from lowbit.state.weight import Weight

#: The names of some buffers: an unquantized gradient, what is added to a sum of gradients, the
#: factor that clips gradients, and the checksums of a weight's blocks.
GRADIENT, ADDED, CLIP, CHECKSUMS = "grad", "added", "gradient scale", "checksums"
#: For graphs that need blocks, where the state has none.
DEFAULT_BLOCK_SIZE = 128

_GRADIENT = GradientSlot(GRADIENT)


def gradient_storage(dtype: torch.dtype, encoding: Encoding | None = None) -> Storage:
    return Storage((_GRADIENT,), encoding, dtype)


def dense_gradient(
    storage: Storage, tensors: Mapping[str, torch.Tensor], shard: Shard, backend: str
) -> torch.Tensor:
    """The values of a gradient whose parts are among these tensors."""
    if storage.encoding is None:
        return tensors[GRADIENT]
    device = tensors[storage.buffers[0].name].device
    dense = replace(storage, encoding=None)
    return recode(tensors, storage, dense, shard, device, backend)[GRADIENT]


class Operands(NamedTuple):
    """How a kernel finds one parameter's values. Storages that have blocks share their size."""

    weight: Weight
    gradient: Storage
    state: Storage
    maximize: bool = False
    clip: bool = False

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (*self.weight.buffers, *self.state.buffers, *self.gradient.buffers)

    @property
    def block_size(self) -> int | None:
        return self.state.block_size or self.gradient.block_size

    def decode(self) -> tuple[Expr, Expr, State]:
        [grad] = self.gradient.decode().values()
        if self.clip:
            grad = grad * load(Buffer(CLIP, self.state.dtype, Level.TENSOR))
        return self.weight.decode(), -grad if self.maximize else grad, State(self.state)

    def samples(self) -> dict[Buffer, Expr]:
        return self.state.samples() | _gradient_samples(self.gradient)


@cache
def step_graph(rule: Rule, operands: Operands, rounding: str) -> Graph:
    """One step, in place."""
    weight, grad, state = operands.decode()
    updated = rule.update(weight, grad, state)
    _check_result(rule, updated, state)
    if lost := operands.state.lost(state, grad, rounding):
        updated = rule.compensate(updated, lost, state)
    stores = operands.weight.encode(updated, uniform(WEIGHT_STREAM))
    stores |= operands.state.encode(state, grad, rounding)
    estimable = _estimable(stores, operands.state)
    return Graph(stores, operands.block_size, operands.buffers, operands.samples(), estimable)


def _estimable(stores: Mapping[Buffer, Expr], state: Storage) -> Iterator[Expr]:
    """Where state is quantized, a few last bits are far less than one code.

    That frees the root and the division in each `x / (v.sqrt() + eps)`, where eps is never under
    2**-58, and the reciprocals of blocks' scales.
    """
    nodes = in_order(stores.values()) if state.encoding else []
    for node in (node for node in nodes if node.op == "div"):
        dividend, divisor = node.args
        if node.level == Level.BLOCK and dividend.op == "const":
            yield node
        elif (
            divisor.op == "add" and divisor.args[0].op == "sqrt" and divisor.args[1] is state.eps()
        ):
            yield from (divisor.args[0], node)


def _check_result(rule: Rule, weight: object, state: State) -> None:
    name, slots = type(rule).__name__, [slot.name for slot in rule.slots if slot.per is Per.ELEMENT]
    if set(state) != set(slots):
        raise TypeError(f"{name}.update left {list(state)} in state, and its slots are {slots}")
    for what, value in {"the weight that it returns": weight, **state}.items():
        if not isinstance(value, Expr) or (value.kind, value.level) != ("float", Level.ELEMENT):
            raise TypeError(
                f"in {name}.update, {what} must be an expression of a float per element"
            )


@cache
def sums_of(rule: TwoPassRule, operands: Operands) -> Mapping[str, Sum]:
    return rule.first_pass(*operands.decode())


@cache
def first_pass_graph(rule: TwoPassRule, operands: Operands) -> Graph:
    """It writes only scratch: for a sum per tensor that of each block, and else each value."""
    dtype, stores = full_precision(operands.weight.dtype), {}
    for name, (value, per) in sums_of(rule, operands).items():
        value = block_sum(value) if per is Per.TENSOR else value
        stores[Buffer(name, dtype, value.level)] = value
    size = operands.block_size or DEFAULT_BLOCK_SIZE
    return Graph(stores, size, (), operands.samples(), _estimable(stores, operands.state))


@cache
def squares_graph(gradient: Storage) -> Graph:
    """Write each block's sum of squares."""
    [grad] = gradient.decode().values()
    squares = Buffer("squares", full_precision(gradient.dtype), Level.BLOCK)
    size = gradient.block_size or DEFAULT_BLOCK_SIZE
    stores = {squares: block_sum(grad * grad)}
    return Graph(stores, size, gradient.buffers, _gradient_samples(gradient))


@cache
def checksum_graph(weight: Weight) -> Graph:
    """Write each block's checksum."""
    checksums = Buffer(CHECKSUMS, torch.int32, Level.BLOCK)
    stores = {checksums: block_sum(hashed_with_index(weight.decode().bits()))}
    return Graph(stores, DEFAULT_BLOCK_SIZE, weight.buffers)


@cache
def accumulate_graph(gradient: Storage, dtype: torch.dtype) -> Graph:
    """Add values of that dtype to a gradient, without bias."""
    [total], added = gradient.decode().values(), Buffer(ADDED, dtype)
    stores = gradient.encode({GRADIENT: total + load(added)}, None, "stochastic")
    return Graph(
        stores, gradient.block_size, (*gradient.buffers, added), _gradient_samples(gradient)
    )


def _gradient_samples(gradient: Storage) -> dict[Buffer, Expr]:
    return gradient.samples() if gradient.encoding else {}
