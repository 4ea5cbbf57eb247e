"""One compiled call for all of a rule's arithmetic on values per row, column and matrix.

It stands in for some fifty of torch's operations, each of which takes longer than the whole call.
"""

import ctypes
from array import array
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from llvmlite import ir

from lowbit.backends.cpu import jit
from lowbit.backends.cpu.builder import F32, F64, I64, POINTER, VOID, Builder, Value
from lowbit.backends.cpu.tiles import LANES
from lowbit.backends.cpu.vectors import Vectors
from lowbit.backends.jobs import Column, Inputs
from lowbit.backends.table import pointers
from lowbit.formats.base import Per
from lowbit.ir.expr import Expr, Graph

_Function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3, *[ctypes.c_void_p] * 2)


class SmallKernel:
    """Computes the `results` from the `given` nodes and from scalars, in fp32.

    Attributes:
        pers: for each node that it reads or computes, what one of its values stands for.
        given: those of the given nodes that it reads.
    """

    def __init__(self, results: Sequence[Expr], given: Mapping[Expr, Per]) -> None:
        self.pers: dict[Expr, Per] = {}
        for node in results:
            self._visit(node, given)
        self.results, self.given = results, [x for x in self.pers if x in given]
        self.scalars = [x for x in self.pers if x.op == "scalar"]
        self._engine = jit.load(_Writer(self).module, jit.host())
        self._function = _Function(self._engine.get_function_address("small_values"))

    def _visit(self, node: Expr, given: Mapping[Expr, Per]) -> Per:
        if node in given:
            self.pers[node] = given[node]
        elif node not in self.pers:
            [per] = {self._visit(x, given) for x in node.args} - {Per.TENSOR} or {Per.TENSOR}
            is_summed = node.op == "mean" and node.detail.per is not per
            self.pers[node] = Per.TENSOR if is_summed else per
        return self.pers[node]

    def run(self, shape: tuple[int, ...], columns: Sequence[Column], inputs: Inputs) -> None:
        """The columns are those of `given` and then of `results`, for matrices of that shape."""
        table = array("Q", inputs.scalar_set_of_job)
        for column in columns:
            table += pointers("a small value", column)
        given: list[Any] = [x[node.detail] for x in inputs.scalar_sets for node in self.scalars]
        floats, count = array("f", given), len(inputs.scalar_set_of_job)
        self._function(count, *shape, table.buffer_info()[0], floats.buffer_info()[0])


class _Writer:
    """For each matrix, a loop for each mean in turn, and then one for each kind of result."""

    def __init__(self, kernel: SmallKernel) -> None:
        self.module, self._pers = ir.Module(), kernel.pers
        self._b = b = Builder(self.module, "small_values", VOID, I64, I64, I64, POINTER, POINTER)
        count, rows, columns, table, floats = b.function.args
        self._lengths = {Per.ROW: rows, Per.COLUMN: columns, Per.TENSOR: I64(1)}
        with b.loop(I64(0), count) as job:
            own = b.at(table, I64, job)
            places = [
                b.inttoptr(b.get(own, I64, b.mul(count, I64(i + 1))), POINTER)
                for i in range(len(kernel.given) + len(kernel.results))
            ]
            self._given = dict(zip(kernel.given, places, strict=False))
            outputs = dict(zip(kernel.results, places[len(kernel.given) :], strict=True))
            scalars = b.at(floats, F32, b.mul(b.get(own, I64), I64(len(kernel.scalars))))
            #: The nodes that have one value for the whole matrix, and that no loop computes.
            self._single = {x: b.get(scalars, F32, i) for i, x in enumerate(kernel.scalars)}
            for node, per in self._pers.items():
                if node in self._given:
                    if per is Per.TENSOR:
                        self._single[node] = b.get(self._given[node], F32)
                elif node.op == "mean" and per is not self._pers[node.args[0]]:
                    self._single[node] = self._mean(node)
            for per in self._lengths:
                if nodes := [x for x in outputs if self._pers[x] is per]:
                    for values, offset, mask in self._vectors(per):
                        for node in nodes:
                            b.write(values[node], b.at(outputs[node], F32, offset), mask)
        b.ret_void()

    def _mean(self, node: Expr) -> Value:
        """It adds up in float64."""
        b, [terms], zeros = self._b, node.args, ir.VectorType(F64, LANES)(None)
        total = b.variable(zeros)
        for values, _, mask in self._vectors(self._pers[terms]):
            added = b.select(mask, b.fpext(values[terms], zeros.type), zeros)
            b.put(b.fadd(b.get(total, zeros.type), added), total)
        whole = b.combine_neighbours("block_sum", b.get(total, zeros.type), 1)
        length = b.uitofp(self._lengths[self._pers[terms]], F64)
        mean = b.fdiv(b.extract_element(whole, I64(0)), length)
        return b.fptrunc(b.math("sqrt", mean) if node.detail.is_root else mean, F32)

    def _vectors(self, per: Per) -> Iterator[tuple[Vectors, Value, Value]]:
        """Write a loop along the rows or columns. Yields its values, its offset and its mask."""
        b, length = self._b, self._lengths[per]

        def source(offset: Value, mask: Value, node: Expr) -> Value:
            if node in self._single:
                return b.splat(self._single[node], LANES)
            if node in self._given:
                return b.read(b.at(self._given[node], F32, offset), F32, LANES, mask)
            if node.op == "mean":  # of one value
                only = values[node.args[0]]
                return b.math("sqrt", only) if node.detail.is_root else only
            if node.op == "fma":  # rounded twice, as it is with torch's operations
                return b.fadd(b.fmul(*(values[x] for x in node.args[:2])), values[node.args[2]])
            return None

        with b.loop(I64(0), length, LANES) as offset:
            mask = b.first_lanes(b.math("smin", b.sub(length, offset), I64(LANES)), LANES)
            values = Vectors(b, Graph({}), jit.host(), LANES, partial(source, offset, mask))
            yield values, offset, mask
