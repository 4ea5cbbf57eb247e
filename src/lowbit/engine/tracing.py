"""Decode, rule and encode, traced as graphs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch

from lowbit.engine.feedback import Feedback, momentum_for_feedback
from lowbit.engine.passes import EXTENTS, Extent, Input, Pass, Splitter
from lowbit.engine.rule import MATRIX, MatrixRule, Momentum, Rule, State, TotalsRule
from lowbit.formats.base import GradientSlot, Per
from lowbit.ir.expr import Buffer, Expr, Graph, Level, block_sum, in_order, load
from lowbit.ir.noise import WEIGHT_STREAM, hashed_with_index, uniform
from lowbit.sharding.shard import Shard
from lowbit.state.recode import recode
from lowbit.state.storage import Encoding, Storage, full_precision
from lowbit.state.weight import Weight

#: The names of some buffers: an unquantized gradient, the factor that clips or scales a gradient,
#: the sums of squares of a gradient's blocks, and the checksums of a weight's blocks.
GRADIENT, GRADIENT_FACTOR = "grad", "gradient scale"
SQUARES, CHECKSUMS = "gradient squares", "checksums"
#: For graphs that need blocks, where the state has none.
DEFAULT_BLOCK_SIZE = 128

_GRADIENT = GradientSlot(GRADIENT)


def gradient_storage(dtype: torch.dtype, encoding: Encoding | None = None) -> Storage:
    return Storage((_GRADIENT,), encoding, dtype)


def dense_gradient(
    storage: Storage,
    tensors: Mapping[str, torch.Tensor],
    shard: Shard,
    device: torch.device,
    backend: str,
) -> torch.Tensor:
    """The values of a gradient whose parts are among these tensors, which may be on the host."""
    if storage.encoding is None:
        return tensors[GRADIENT]
    dense = replace(storage, encoding=None)
    return recode(tensors, storage, dense, shard, device, backend)[GRADIENT]


class Operands(NamedTuple):
    """How a kernel finds one parameter's values. Storages that have blocks share their size."""

    weight: Weight
    gradient: Storage
    state: Storage
    maximize: bool = False
    has_gradient_factor: bool = False
    spreads: bool = False  # see `Splitter`

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return (*self.weight.buffers, *self.state.buffers, *self.gradient.buffers)

    @property
    def block_size(self) -> int | None:
        return self.state.block_size or self.gradient.block_size or self.weight.block_size

    def decode(self) -> tuple[Expr, Expr, State]:
        [grad] = self.gradient.decode().values()
        if self.has_gradient_factor:
            grad = grad * load(Buffer(GRADIENT_FACTOR, self.state.dtype, Level.TENSOR))
        weight = self.weight.decode()
        return weight, -grad if self.maximize else grad, State(self.state, weight)

    def samples(self) -> dict[Buffer, Expr]:
        return self.weight.samples() | self.state.samples() | _gradient_samples(self.gradient)


class Trace(NamedTuple):
    """A rule's step: its passes in order, and then the update, which alone writes in place."""

    passes: tuple[Pass, ...]
    update: Graph
    inputs: tuple[Input, ...]  # of any of those graphs
    small_slots: Mapping[str, Expr]  # their new values
    scalars: frozenset[str]  # all that it uses
    uses_rows_or_columns: bool
    feedback: Momentum | None  # the slot that takes the weight's rounding errors
    has_small_values: bool  # any inputs or small slots


@cache
def trace_of(rule: Rule, operands: Operands, rounding: str) -> Trace:
    """The inputs of `update` have the same names whatever the operands. `Monitor` relies on it."""
    weight, grad, state = operands.decode()
    small, dtype = Storage(rule.slots, None).small_slots, operands.state.dtype
    state.update({name: load(Buffer(name, dtype)) for name in small})
    momentum = momentum_for_feedback(rule, operands.state) if operands.weight.is_int8 else None
    feedback = Feedback(rule, momentum, operands.weight.loaded) if momentum else None
    if feedback:
        feedback.before_update(grad, state)
    updated = rule.update(weight, grad, state)
    splitter = Splitter(small, dtype, operands.spreads)
    _check_result(rule, updated, state, splitter)
    for value in (updated, *(state[slot.name] for slot in operands.state.slots)):
        splitter.for_kernel(value)
    if lost := operands.state.lost(state, grad, rounding):
        updated = rule.compensate(updated, lost, state)
    # Even noise depends on earlier draws, and so does an error that has been fed back. Together
    # they would round in the direction of the movement too often.
    parts = operands.weight.encode(updated, uniform(WEIGHT_STREAM, even=not feedback))
    if feedback:
        feedback.after_update(updated, parts, state)
    traced = operands.weight.stores(parts) | operands.state.encode(state, grad, rounding)
    stores = {buffer: splitter.for_kernel(value) for buffer, value in traced.items()}

    roots = [*traced.values(), *(state[name] for name in small)]
    passes = tuple(_pass_for(means, splitter, operands) for means in splitter.means_by_pass(roots))
    nodes = in_order(roots)
    pers = [x.detail.per for x in nodes if x.op == "mean"] + [x.per for x in small.values()]
    uses_rows = any(per is not Per.TENSOR for per in pers)
    size = operands.block_size or (DEFAULT_BLOCK_SIZE if uses_rows else None)
    estimable = _estimable(stores, operands.state)
    return Trace(
        passes=passes,
        update=Graph(stores, size, operands.buffers, operands.samples(), estimable),
        inputs=tuple(splitter.inputs.values()),
        small_slots={name: state[name] for name in small},
        scalars=frozenset(str(node.detail) for node in nodes if node.op == "scalar"),
        uses_rows_or_columns=uses_rows,
        feedback=momentum,
        has_small_values=bool(splitter.inputs or small),
    )


def needs_whole_tensors(rule: Rule) -> bool:
    """Would it step differently if its parameters were joined into one, or cut into several?"""
    single = torch.float32
    state = Storage(rule.slots, None).simplest()
    trace = trace_of(rule, Operands(Weight(single), gradient_storage(single), state), "nearest")
    return trace.has_small_values or isinstance(rule, MatrixRule | TotalsRule)


def _pass_for(means: list[Expr], splitter: Splitter, operands: Operands) -> Pass:
    stores = dict(splitter.store_for(node, f"sums {i}") for i, node in enumerate(means))
    return Pass(_reading_graph(stores, operands), dict(zip(stores, means, strict=True)))


def _reading_graph(stores: Mapping[Buffer, Expr], operands: Operands) -> Graph:
    """One that writes only scratch memory."""
    size = operands.block_size or DEFAULT_BLOCK_SIZE
    return Graph(stores, size, (), operands.samples(), _estimable(stores, operands.state))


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


def _check_result(rule: Rule, weight: object, state: State, splitter: Splitter) -> None:
    name, pers = type(rule).__name__, {slot.name: slot.per for slot in rule.slots}
    if set(state) != set(pers):
        raise TypeError(f"{name}.update left {list(state)} in state, and its slots are {[*pers]}")
    for what, value in {"the weight that it returns": weight, **state}.items():
        per, fits = pers.get(what, Per.ELEMENT), False
        if isinstance(value, Expr) and value.kind == "float":
            extent = splitter.extent(value)
            fits = extent is Extent.ALL if per is Per.ELEMENT else extent in EXTENTS[per]
        if not fits:
            raise TypeError(
                f"in {name}.update, {what} must be an expression of a float per {per.value}"
            )


@cache
def matrix_graph(rule: MatrixRule, operands: Operands) -> Graph:
    """Write the matrix that is to be transformed."""
    matrix = Buffer(MATRIX, operands.state.dtype)
    return _reading_graph({matrix: rule.matrix(*operands.decode())}, operands)


@cache
def totals_graph(rule: TotalsRule, operands: Operands) -> Graph:
    """Write each block's share of each total."""
    terms, dtype = rule.totals(*operands.decode()), operands.state.dtype
    stores = {Buffer(name, dtype, Level.BLOCK): block_sum(x) for name, x in terms.items()}
    return _reading_graph(stores, operands)


@cache
def squares_graph(gradient: Storage) -> Graph:
    """Write each block's sum of squares."""
    [grad] = gradient.decode().values()
    squares = Buffer(SQUARES, full_precision(gradient.dtype), Level.BLOCK)
    size = gradient.block_size or DEFAULT_BLOCK_SIZE
    stores = {squares: block_sum(grad * grad)}
    return Graph(stores, size, gradient.buffers, _gradient_samples(gradient))


@cache
def with_squares(update: Graph, gradient: Storage) -> Graph:
    """The update, which then does the work of `squares_graph` too, in its own blocks."""
    stores = update.stores | squares_graph(gradient).stores
    return Graph(stores, update.block_size, update.buffers, update.samples, update.estimable)


@cache
def checksum_graph(weight: Weight) -> Graph:
    """Write each block's checksum."""
    checksums = Buffer(CHECKSUMS, torch.int32, Level.BLOCK)
    stores = {checksums: block_sum(hashed_with_index(weight.decode().bits()))}
    return Graph(stores, DEFAULT_BLOCK_SIZE, weight.buffers, weight.samples())


def _gradient_samples(gradient: Storage) -> dict[Buffer, Expr]:
    return gradient.samples() if gradient.encoding else {}
