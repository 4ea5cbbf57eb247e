"""Decode, rule and encode, traced as graphs."""

from functools import cache
from typing import NamedTuple

import torch

from lowbit.engine.rule import Rule, State, TwoPassRule
from lowbit.formats.base import GradientSlot
from lowbit.ir.expr import Buffer, Expr, Graph, Level, block_sum, load, scalar
from lowbit.ir.noise import WEIGHT_STREAM, hashed_with_index, uniform
from lowbit.state.storage import Encoding, Storage, full_precision
from lowbit.state.weight import Weight

#: The scalar that clips gradients.
CLIP = "gradient scale"
#: For graphs that need blocks, where the state has none.
DEFAULT_BLOCK_SIZE = 128

_GRADIENT = GradientSlot("grad")


def gradient_storage(dtype: torch.dtype, encoding: Encoding | None = None) -> Storage:
    return Storage((_GRADIENT,), encoding, dtype)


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
        grad = grad * scalar(CLIP) if self.clip else grad
        return self.weight.decode(), -grad if self.maximize else grad, State(self.state)

    def samples(self) -> dict[Buffer, Expr]:
        return self.state.samples() | _gradient_samples(self.gradient)


@cache
def step_graph(rule: Rule, operands: Operands, rounding: str) -> Graph:
    """One step in place. It takes the operands' buffers, then any others that the rule reads."""
    weight, grad, state = operands.decode()
    updated = rule.update(weight, grad, state)
    _check_result(rule, updated, state)
    if lost := operands.state.lost(state, grad, rounding):
        updated = rule.compensate(updated, lost, state)
    stores = operands.weight.encode(updated, uniform(WEIGHT_STREAM))
    stores |= operands.state.encode(state, grad, rounding)
    return Graph(stores, operands.block_size, operands.buffers, operands.samples())


def _check_result(rule: Rule, weight: object, state: State) -> None:
    name, slots = type(rule).__name__, [slot.name for slot in rule.slots]
    if set(state) != set(slots):
        raise TypeError(f"{name}.update left {list(state)} in state, and its slots are {slots}")
    for what, value in {"the weight that it returns": weight, **state}.items():
        if not isinstance(value, Expr) or (value.kind, value.level) != ("float", Level.ELEMENT):
            raise TypeError(
                f"in {name}.update, {what} must be an expression of a float per element"
            )


@cache
def first_pass_graph(rule: TwoPassRule, operands: Operands) -> Graph:
    """It takes those of the operands' buffers that it reads, and writes only scratch."""
    dtype = full_precision(operands.weight.dtype)
    found = rule.first_pass(*operands.decode())
    stores = {Buffer(name, dtype, x.level): x for name, x in found.items()}
    return Graph(stores, operands.block_size or DEFAULT_BLOCK_SIZE, (), operands.samples())


@cache
def squares_graph(gradient: Storage) -> Graph:
    """Each block's sum of squares. It takes the gradient's buffers, then that to write."""
    [grad] = gradient.decode().values()
    squares = Buffer("squares", full_precision(gradient.dtype), Level.BLOCK)
    size = gradient.block_size or DEFAULT_BLOCK_SIZE
    stores = {squares: block_sum(grad * grad)}
    return Graph(stores, size, gradient.buffers, _gradient_samples(gradient))


@cache
def checksum_graph(weight: Weight) -> Graph:
    """Each block's checksum. It takes the weight's buffers, then that to write."""
    checksums = Buffer("checksums", torch.int32, Level.BLOCK)
    stores = {checksums: block_sum(hashed_with_index(weight.decode().bits()))}
    return Graph(stores, DEFAULT_BLOCK_SIZE, weight.buffers)


@cache
def accumulate_graph(gradient: Storage, dtype: torch.dtype) -> Graph:
    """Add to a gradient, without bias. It takes that one's buffers, then what to add."""
    [total], added = gradient.decode().values(), Buffer("added", dtype)
    stores = gradient.encode({_GRADIENT.name: total + load(added)}, None, "stochastic")
    return Graph(
        stores, gradient.block_size, (*gradient.buffers, added), _gradient_samples(gradient)
    )


def _gradient_samples(gradient: Storage) -> dict[Buffer, Expr]:
    return gradient.samples() if gradient.encoding else {}


@cache
def recode_graph(source: Storage, target: Storage, rounding: str) -> Graph:
    """Quantize or dequantize: one side is unquantized. It takes source, then target buffers."""
    stores = target.encode(source.decode(), None, rounding)
    block_size = source.block_size or target.block_size
    return Graph(stores, block_size, (*source.buffers, *target.buffers), source.samples())
