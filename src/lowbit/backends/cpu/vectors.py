"""A graph's operations as LLVM vector instructions.

There are no fast-math flags and no estimates, so an element's result never depends on which
loop, lane or thread computed it. With AVX-512, a refined estimate of the reciprocal measured no
faster than the division.
"""

from collections.abc import Callable

import torch
from llvmlite import ir

from lowbit.backends.cpu import lookups
from lowbit.backends.cpu.builder import F16, F32, F64, I1, I8, I16, I32, Builder, Type, Value
from lowbit.backends.cpu.jit import Target
from lowbit.ir.expr import Expr, Graph, Level

#: How a buffer's values lie in memory.
STORED: dict[torch.dtype, Type] = {
    torch.float64: F64,
    torch.float32: F32,
    torch.float16: F16,
    torch.bfloat16: I16,
    torch.int32: I32,
    torch.int16: I16,
    torch.int8: I8,
    torch.uint8: I8,
}

_FLOAT_METHODS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_INT_METHODS = {
    **{op: op for op in ("add", "sub", "mul", "neg", "xor", "shl")},
    **{"and": "and_", "or": "or_", "shr": "ashr", "logical_shr": "lshr"},
}
_FLOAT_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "fma": "fmuladd"}
_CASTS = {"to_int": "fptosi", "to_float": "sitofp", "bits": "bitcast", "from_bits": "bitcast"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "=="}


def scalar_type(graph: Graph, node: Expr) -> Type:
    return {"float": STORED[graph.float_dtype], "int": I32, "bool": I1}[node.kind]


def _hidden_from_optimiser(node: Expr) -> bool:
    """Results that LLVM would fold into their uses, at the price of more work per element.

    It splits up sums with a per-tensor offset, and repeats a multiply to save a shift.
    """
    if node.kind != "int" or node.op == "const":
        return False
    return node.level == Level.TENSOR or (node.op == "mul" and node.args[0].op != "index")


class Vectors:
    """Computes nodes as vectors of `lanes` values, each node once.

    `source` supplies the nodes that are not to be computed here, and None for the others.
    """

    def __init__(
        self,
        builder: Builder,
        graph: Graph,
        target: Target,
        lanes: int,
        source: Callable[[Expr], Value],
    ) -> None:
        self._builder, self._graph, self._lanes, self._source = builder, graph, lanes, source
        self._is_avx512_register = lanes == target.register_lanes == 16
        self._values: dict[Expr, Value] = {}

    def __getitem__(self, node: Expr) -> Value:
        if node not in self._values:
            value = self._source(node)
            if value is None:
                value = self._compute(node, *(self[arg] for arg in node.args))
                if _hidden_from_optimiser(node):
                    value = self._builder.opaque(value)
            elif node.op == "load" and value.type != self._vector(self._type(node)):
                value = self._widen(value, node)
            self._values[node] = value
        return self._values[node]

    def narrowed(self, node: Expr, dtype: torch.dtype) -> Value:
        """The node's value as a buffer of this dtype holds it."""
        b, value, stored = self._builder, self[node], self._vector(STORED[dtype])
        if dtype == torch.bfloat16:
            bits = b.bitcast(value, self._vector(I32))
            return b.trunc(b.lshr(bits, b.splat(I32(16), self._lanes)), stored)
        return (b.fptrunc if dtype.is_floating_point else b.trunc)(value, stored)

    def _widen(self, value: Value, load: Expr) -> Value:
        b, dtype, wide = self._builder, load.detail.dtype, self._vector(self._type(load))
        if dtype == torch.bfloat16:
            bits = b.shl(b.zext(value, self._vector(I32)), b.splat(I32(16), self._lanes))
            value = b.bitcast(bits, self._vector(F32))
        if dtype.is_floating_point:
            return b.fpext(value, wide)
        # Left to itself, LLVM compares the narrow codes and then has to widen the mask too.
        return b.opaque((b.sext if dtype.is_signed else b.zext)(value, wide))

    def _type(self, node: Expr) -> Type:
        return scalar_type(self._graph, node)

    def _vector(self, type_: Type) -> Type:
        return ir.VectorType(type_, self._lanes)

    def _compute(self, node: Expr, *args: Value) -> Value:
        b, op = self._builder, node.op
        if op == "const":
            return b.splat(self._type(node)(node.detail), self._lanes)
        if op == "lookup":
            permuted = self._is_avx512_register and self._type(node) == F32
            return (lookups.permuted if permuted else lookups.gathered)(
                b, node.detail, self._type(node), args[0]
            )
        if op == "where":
            return b.select(*args)
        if op in _CASTS:
            cast = getattr(b, _CASTS[op])(args[0], self._vector(self._type(node)))
            return b.freeze(cast) if op == "to_int" else cast
        floats = node.args[0].kind == "float"
        compare = b.fcmp_ordered if floats else b.icmp_signed
        if op in _COMPARISONS:
            return compare(_COMPARISONS[op], *args)
        if op in ("min", "max"):
            return b.select(compare("<" if op == "min" else ">", *args), *args)
        if floats and op in _FLOAT_INTRINSICS:
            return b.math(_FLOAT_INTRINSICS[op], *args)
        if op == "abs":
            return b.math("abs", args[0], I1(0))
        return getattr(b, (_FLOAT_METHODS if floats else _INT_METHODS)[op])(*args)
