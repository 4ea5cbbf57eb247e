"""The expression type that rules and formats are written in, and the graph it traces to.

An `Expr` stands for a value that a kernel will compute. It has a *kind* (float, 32-bit int
with wrap-around, or bool) and a *level*: one value per tensor, per block or per element.
Levels mix freely and broadcast. Kinds never mix without an explicit conversion.

>>> x = load(Buffer("x", torch.float32))
>>> graph = Graph({Buffer("y", torch.float32): x * scalar("gain") + 1})
>>> [node.op for node in graph.nodes]
['load', 'scalar', 'mul', 'const', 'add']
"""

from __future__ import annotations

import ast
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal, TypeAlias
from weakref import WeakValueDictionary

import torch

Kind: TypeAlias = Literal["float", "int", "bool"]
Operand: TypeAlias = "Expr | float"

#: The reductions, each with the value that leaves its result unchanged.
REDUCTIONS = {"block_max": -(2**31), "block_min": 2**31 - 1, "block_sum": 0}

#: The block size that makes a whole tensor one block, across its rows.
WHOLE_TENSOR = 2**62


#: How a `Formula` writes each operation. `engine.scalars` has the functions.
_IN_PYTHON = {
    **{"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "neg": "-{}"},
    **{"lt": "{} < {}", "le": "{} <= {}", "eq": "{} == {}", "and": "{} & {}", "or": "{} | {}"},
    **{"min": "_min({}, {})", "max": "_max({}, {})", "abs": "_abs({})", "fma": "{} * {} + {}"},
    **{"pow": "_pow({}, {})", "sqrt": "_pow({}, 0.5)", "where": "_where({}, {}, {})"},
}


class Formula(str):
    """The name of a scalar that is Python source in hyperparameters, such as "1 - beta1".

    Arithmetic on such scalars and constants gives another one, and no node for the kernel.

    >>> (1 - scalar(Formula("lr")) * scalar(Formula("weight_decay"))).detail
    Formula('1 - lr * weight_decay')
    """

    def __repr__(self) -> str:
        return f"Formula({str(self)!r})"


class Level(IntEnum):
    TENSOR = 0
    BLOCK = 1
    ELEMENT = 2


@dataclass(frozen=True)
class Buffer:
    """A tensor that a kernel reads or writes.

    Loads widen to float or int. A stored value must be exactly representable in `dtype`:
    rounding and clamping are the graph's job, so that every back end does them alike.

    With `packed_bits`, each byte holds several ints of that width, signed if `dtype` is. The
    earlier ones have the lower bits. Each row starts a new byte, and its last is filled with zeros.

    A buffer with one value per tensor can only be read.

    With `per`, it has entries for the rows or columns of a `Layout`'s matrices:

        "row"     is only read, and has the level of a block: the value of the block's row.
        "column"  is only read, and has the level of an element: the value of its column.
        "band"    is only written, with a value per element. It gets their sum down each column
                  of each band of rows. So no two tasks of a launch add to the same entry.
    """

    name: str
    dtype: torch.dtype
    level: Level = Level.ELEMENT
    packed_bits: int | None = None
    per: Literal["row", "column", "band"] | None = None

    @property
    def kind(self) -> Kind:
        return "float" if self.dtype.is_floating_point else "int"

    def span(self, block_size: int | None) -> int:
        """How many elements each entry of the tensor stands for."""
        if self.level == Level.TENSOR:
            return WHOLE_TENSOR
        if self.level == Level.BLOCK and block_size:
            return block_size
        return 8 // self.packed_bits if self.packed_bits else 1


def _operator(
    op: str, *kinds: Kind, result: Kind | None = None, swap: bool = False
) -> Callable[[Expr, Operand], Expr]:
    def method(self: Expr, other: Operand) -> Expr:
        return _apply(op, (other, self) if swap else (self, other), kinds, result)

    return method


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """One node. Equal expressions are the same object, so shared work is done once."""

    op: str
    args: tuple[Expr, ...]
    kind: Kind
    level: Level
    detail: Any = None

    __add__ = _operator("add", "float", "int")
    __radd__ = _operator("add", "float", "int", swap=True)
    __sub__ = _operator("sub", "float", "int")
    __rsub__ = _operator("sub", "float", "int", swap=True)
    __mul__ = _operator("mul", "float", "int")
    __rmul__ = _operator("mul", "float", "int", swap=True)
    __truediv__ = _operator("div", "float")
    __rtruediv__ = _operator("div", "float", swap=True)
    __pow__ = _operator("pow", "float")  # of hyperparameters only
    __rpow__ = _operator("pow", "float", swap=True)
    __and__ = _operator("and", "int", "bool")
    __or__ = _operator("or", "int", "bool")
    __xor__ = _operator("xor", "int", "bool")
    # Shift counts must lie in 0..31. `>>` keeps the sign, `logical_shift` fills with zeros.
    __lshift__ = _operator("shl", "int")
    __rlshift__ = _operator("shl", "int", swap=True)
    __rshift__ = _operator("shr", "int")
    logical_shift = _operator("logical_shr", "int")
    # Every comparison with NaN is false.
    __lt__ = _operator("lt", "float", "int", result="bool")
    __le__ = _operator("le", "float", "int", result="bool")
    __gt__ = _operator("lt", "float", "int", result="bool", swap=True)
    __ge__ = _operator("le", "float", "int", result="bool", swap=True)
    equals = _operator("eq", "float", "int", result="bool")

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        """Python's own answer would be a bool, which arithmetic would take for a constant."""
        raise TypeError("write a.equals(b) for a == b, and swap the cases of where() for a != b")

    def __neg__(self) -> Expr:
        return _apply("neg", (self,), ("float", "int"))

    def __abs__(self) -> Expr:
        return _apply("abs", (self,), ("float", "int"))

    def __bool__(self) -> bool:
        raise TypeError("an expression has no value while it is traced: use where()")

    def sqrt(self) -> Expr:
        return _apply("sqrt", (self,), ("float",))

    def to_int(self) -> Expr:
        """Round towards zero. NaN, or a value that does not fit, gives any int."""
        return _apply("to_int", (self,), ("float",), "int")

    def to_float(self) -> Expr:
        return _apply("to_float", (self,), ("int",), "float")

    def bits(self) -> Expr:
        """The bit pattern of an fp32 value. Non-negative floats order as their patterns do."""
        return _apply("bits", (self,), ("float",), "int")

    def from_bits(self) -> Expr:
        return _apply("from_bits", (self,), ("int",), "float")


_interned: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()


def _node(op: str, args: tuple[Expr, ...], kind: Kind, level: Level, detail: Any = None) -> Expr:
    key = (op, args, kind, repr(detail))  # repr keeps 0.0 and -0.0 apart
    return _interned.setdefault(key, Expr(op, args, kind, level, detail))


def _unify(op: str, operands: Sequence[Operand], kinds: Sequence[Kind]) -> tuple[Expr, ...]:
    """Turn Python numbers into constants of the other operands' kind."""
    found = {x.kind for x in operands if isinstance(x, Expr)}
    if any(isinstance(x, float) for x in operands):
        found.add("float")
    kind = next(iter(found), "int")
    if len(found) > 1 or kind not in kinds:
        raise TypeError(f"{op} takes {' or '.join(kinds)} operands of one kind: {sorted(found)}")
    return tuple(
        x if isinstance(x, Expr) else const(float(x) if kind == "float" else x) for x in operands
    )


def _apply(
    op: str, operands: Sequence[Operand], kinds: Sequence[Kind], result: Kind | None = None
) -> Expr:
    args = _unify(op, operands, kinds)
    return _operation(op, args, result or args[0].kind)


def _operation(op: str, args: tuple[Expr, ...], kind: Kind) -> Expr:
    """Its node, or a scalar if it depends on hyperparameters alone."""
    if kind == "float" and (source := _source(op, args)) and _has_formula(args):
        return scalar(Formula(ast.unparse(ast.parse(source))))  # with no needless brackets
    if op == "pow":
        raise TypeError("** is for numbers and state.hyper; write x * x or x.sqrt() for others")
    return _node(op, args, kind, max(x.level for x in args))


def _has_formula(args: Sequence[Expr]) -> bool:
    return any(isinstance(x.detail, Formula) for x in in_order(args))


def _source(op: str, args: Sequence[Expr]) -> str | None:
    """The operation in Python, unless it needs something that only a kernel has."""
    parts: list[str | None] = []
    for x in args:
        if x.op == "const" and x.kind == "float":
            number = repr(x.detail) if math.isfinite(x.detail) else f"_float('{x.detail}')"
            parts.append(number.removesuffix(".0") if x.detail else number)
        elif x.kind == "bool":
            parts.append(_source(x.op, x.args))
        else:
            parts.append(x.detail if isinstance(x.detail, Formula) else None)
    is_known = op in _IN_PYTHON and all(parts)
    return _IN_PYTHON[op].format(*(f"({part})" for part in parts)) if is_known else None


def const(value: float) -> Expr:
    if isinstance(value, float):
        return _node("const", (), "float", Level.TENSOR, value)
    return _node("const", (), "int", Level.TENSOR, wrap(value))


def wrap(value: int) -> int:
    """The signed 32-bit integer with the same low 32 bits."""
    return (value + 2**31) % 2**32 - 2**31


def scalar(name: str) -> Expr:
    """A float that is given at run time, such as the learning rate."""
    return _node("scalar", (), "float", Level.TENSOR, name)


def noise_key() -> Expr:
    """An int that is given at run time, for each tensor."""
    return _node("key", (), "int", Level.TENSOR)


def element_index() -> Expr:
    """The low 32 bits of an element's position in the whole tensor, in logical order."""
    return _node("index", (), "int", Level.ELEMENT)


def load(buffer: Buffer) -> Expr:
    """What the buffer held before the kernel ran."""
    return _node("load", (), buffer.kind, buffer.level, buffer)


def fma(a: Operand, b: Operand, c: Operand) -> Expr:
    """a * b + c, rounded once where the hardware can. Nothing else is ever fused."""
    return _apply("fma", (a, b, c), ("float",))


def maximum(a: Operand, b: Operand) -> Expr:
    """NaN in `b` gives NaN. NaN in `a` may give either operand."""
    return _apply("max", (a, b), ("float", "int"))


def minimum(a: Operand, b: Operand) -> Expr:
    """NaN in `b` gives NaN. NaN in `a` may give either operand."""
    return _apply("min", (a, b), ("float", "int"))


def clamp(x: Expr, low: Operand, high: Operand) -> Expr:
    """`x`, held between `low` and `high`."""
    return minimum(high, maximum(low, x))


def where(condition: Expr, a: Operand, b: Operand) -> Expr:
    """`a` where the condition holds, and `b` elsewhere."""
    if not isinstance(condition, Expr) or condition.kind != "bool":
        raise TypeError("where takes a comparison first")
    args = (condition, *_unify("where", (a, b), ("float", "int")))
    return _operation("where", args, args[1].kind)


def lookup(table: Sequence[float], position: Expr) -> Expr:
    """table[position]. The position is clamped, so that no code can read past the table."""
    inside = _unify("lookup", (clamp(position, 0, len(table) - 1),), ("int",))
    return _node("lookup", inside, "float", position.level, tuple(table))


def _reduction(op: str, *kinds: Kind) -> Callable[[Expr], Expr]:
    def reduce(x: Expr) -> Expr:
        if x.kind not in kinds or x.level != Level.ELEMENT:
            raise TypeError(f"{op} takes one {' or '.join(kinds)} per element")
        return _node(op, (x,), x.kind, Level.BLOCK)

    return reduce


# Formats reduce ints only: the result is then exact, whatever order a back end works in.
block_max, block_min = _reduction("block_max", "int"), _reduction("block_min", "int")
block_sum = _reduction("block_sum", "int", "float")


def reduction_of_matrix(x: Expr, detail: Any) -> Expr:
    """A value that no kernel can compute. `engine.passes` replaces it before one sees it."""
    return _node("mean", (x,), "float", Level.ELEMENT, detail)


def with_args(node: Expr, args: Sequence[Expr]) -> Expr:
    """The same operation on other arguments of the same kinds."""
    level = node.level if node.op in REDUCTIONS else max(x.level for x in args)
    return _node(node.op, tuple(args), node.kind, level, node.detail)


def in_order(roots: Iterable[Expr]) -> list[Expr]:
    """Every node that the roots need, each after its arguments."""
    seen: dict[Expr, None] = {}

    def visit(node: Expr) -> None:
        if node not in seen:
            for arg in node.args:
                visit(arg)
            seen[node] = None

    for root in roots:
        visit(root)
    return list(seen)


class Graph:
    """What a kernel does: the value that each written buffer gets.

    `buffers` come first in the graph's own list of them, before the others that it uses.
    `block_size` is None for a graph that treats every element on its own. Floats are fp32,
    or float64 if any buffer is. `samples` are valid contents, for the self-check, of buffers
    in which random bytes would mean nothing.

    A back end may get the last two bits of the `estimable` nodes wrong, if that is faster. They
    are fp32 square roots, whose argument may count as zero if it is subnormal, and divisions. In
    one per element, the divisor is at least 2**-100, and from 2**100 on may count as any as large.
    """

    def __init__(
        self,
        stores: Mapping[Buffer, Expr],
        block_size: int | None = None,
        buffers: Sequence[Buffer] = (),
        samples: Mapping[Buffer, Expr] | None = None,
        estimable: Iterable[Expr] = (),
    ) -> None:
        self.stores = dict(stores)
        self.block_size, self.estimable = block_size, frozenset(estimable)
        self.nodes = in_order(self.stores.values())
        loaded = [node.detail for node in self.nodes if node.op == "load"]
        self.buffers: tuple[Buffer, ...] = tuple(dict.fromkeys([*buffers, *loaded, *stores]))
        self.samples = {b: x for b, x in (samples or {}).items() if b in loaded}
        self.written = tuple(buffer.name for buffer in self.buffers if buffer in stores)
        self.scalars = tuple(str(node.detail) for node in self.nodes if node.op == "scalar")
        self.draws_noise = any(node.op == "key" for node in self.nodes)
        self.packed_widths = sorted({b.packed_bits for b in self.buffers if b.packed_bits})
        self.has_matrices = any(buffer.per for buffer in self.buffers)
        self.has_bands = any(buffer.per == "band" for buffer in self.buffers)
        wide = any(buffer.dtype == torch.float64 for buffer in self.buffers)
        self.float_dtype = torch.float64 if wide else torch.float32
        if len({buffer.name for buffer in self.buffers}) < len(self.buffers):
            raise TypeError("a graph's buffers need distinct names")
        for buffer, value in self.stores.items():
            if buffer.level == Level.TENSOR:
                raise TypeError(f"{buffer.name} has one value per tensor, and cannot be written")
            if value.kind != buffer.kind or value.level > buffer.level:
                raise TypeError(f"{buffer.name} cannot hold a {value.kind} per {value.level.name}")
        if block_size is None and any(node.level == Level.BLOCK for node in self.nodes):
            raise TypeError("a graph with values per block needs a block size")
        if block_size is None and self.packed_widths:
            raise TypeError("a graph with packed buffers needs a block size, to have rows")
        if block_size in (None, WHOLE_TENSOR) and self.has_matrices:
            raise TypeError("a graph with values per row or column needs blocks inside its rows")

    def without_estimates(self) -> Graph:
        return Graph(self.stores, self.block_size, self.buffers, self.samples)
