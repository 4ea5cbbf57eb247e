"""The loops that run a graph over a run of blocks.

A reduction splits a graph into *phases*: nothing that needs a block's maximum can start until
every element has been seen. The kernel takes a *tile* of a few blocks through all the phases
while it sits in the first-level cache, so memory is read and written once. In each phase it
first computes what belongs to blocks, with one lane per block, and then loops over each
block's elements. That shares the slow scalar work (scales, reciprocals) between the blocks of
a tile, and keeps short rows nearly as fast as long ones.
"""

from collections.abc import Mapping
from typing import NamedTuple

from lowbit.backends.cpu.builder import I8, I32, I64, POINTER, VOID, Builder, Value
from lowbit.backends.cpu.vectors import STORED, Vectors, scalar_type
from lowbit.expr import REDUCTIONS, Buffer, Expr, Graph, Level

import os
LANES = int(os.environ.get("L", 16))
_TILE_SIZE = int(os.environ.get("T", 1024))  # elements
_PREFETCH = int(os.environ.get("P", 1024))
_MODE = os.environ.get("M", "last")
_CACHE_LINE = 64

#: Each reduction's LLVM name and neutral value.
_REDUCERS = {"block_max": ("smax", -(2**31)), "block_min": ("smin", 2**31 - 1), "block_sum": ("add", 0)}


def loop_size(graph: Graph) -> int:
    """Elements per inner loop: a block, or for a graph without blocks, a whole tile."""
    return graph.block_size or _TILE_SIZE


class Run(NamedTuple):
    """Blocks `first` to `stop` of one tensor, as LLVM values."""

    pointers: Mapping[Buffer, Value]
    inputs: Mapping[Expr, Value]  # the scalars and the noise key
    row_length: Value
    first_element: Value
    first: Value
    stop: Value


class _Schedule:
    """The phase of each node, and the nodes that must be kept for a later loop."""

    def __init__(self, graph: Graph) -> None:
        self.phase: dict[Expr, int] = {}
        from_memory: set[Expr] = set()
        self.kept: dict[Expr, None] = {}
        for node in graph.nodes:
            latest = max((self.phase[arg] for arg in node.args), default=0)
            self.phase[node] = latest + (node.op in REDUCTIONS)
            if node.op == "load" or from_memory.intersection(node.args):
                from_memory.add(node)
            if node.op in REDUCTIONS:
                self.kept[node] = None
            elif node.level == Level.ELEMENT:
                # Noise is cheaper to compute where it is used than to keep.
                for arg in node.args:
                    earlier = arg in from_memory and self.phase[arg] < latest
                    if arg.level == Level.BLOCK or (arg.level == Level.ELEMENT and earlier):
                        self.kept[arg] = None
        for buffer, node in graph.stores.items():
            if node.level == Level.BLOCK and buffer.level == Level.ELEMENT:
                self.kept[node] = None
        self.phases = max(self.phase.values()) + 1


class TileWriter:
    def __init__(self, builder: Builder, graph: Graph, run: Run) -> None:
        self.b, self.graph, self.run = builder, graph, run
        self.schedule = _Schedule(graph)
        self.block_size = loop_size(graph)
        self.tile_blocks = max(_TILE_SIZE // self.block_size, 1)
        sizes = {Level.BLOCK: self.tile_blocks, Level.ELEMENT: self.tile_blocks * self.block_size}
        self.scratch = {
            node: builder.stack(self._kept_type(node), sizes[node.level])
            for node in self.schedule.kept
        }
        #: Where each of the tile's blocks starts, and where the last one ends.
        self.edges = builder.stack(I64, self.tile_blocks + 1)

    def write(self) -> None:
        b, run, size = self.b, self.run, I64(self.block_size)
        per_row = b.udiv(b.add(run.row_length, I64(self.block_size - 1)), size)
        first_column = b.mul(b.urem(run.first, per_row), size)
        start = b.add(b.mul(b.udiv(run.first, per_row), run.row_length), first_column)
        cursor, left_in_row = b.variable(start), b.variable(b.sub(run.row_length, first_column))
        with b.loop(run.first, run.stop, self.tile_blocks) as tile:
            count = b.math("smin", b.sub(run.stop, tile), I64(self.tile_blocks))
            b.put(b.get(cursor, I64), self.edges)
            with b.loop(I64(0), count) as block:
                left = b.get(left_in_row, I64)
                end = b.add(b.get(cursor, I64), b.math("smin", left, size))
                b.put(end, cursor)
                b.put(end, self.edges, b.add(block, I64(1)))
                more = b.icmp_signed(">", left, size)
                b.put(b.select(more, b.sub(left, size), run.row_length), left_in_row)
            self._tile(tile, count)

    def _tile(self, tile: Value, count: Value) -> None:
        b, lanes, phase_of = self.b, self.tile_blocks, self.schedule.phase
        mask = b.first_lanes(count, lanes)
        whole = b.icmp_signed("==", count, I64(lanes))

        def source(node: Expr) -> Value:
            if node.op in REDUCTIONS:
                return b.read(self.scratch[node], I32, lanes)
            if node.op != "load":
                return self._input(node, lanes)
            # Masks are slow without AVX-512, and only a run's last tile needs one.
            stored, address = STORED[node.detail.dtype], self._address(node.detail, tile)
            result = b.variable(b.splat(stored(None), lanes))
            with b.if_else(whole) as branches:
                for branch, lanes_used in zip(branches, (None, mask), strict=True):
                    with branch:
                        b.put(b.read(address, stored, lanes, lanes_used), result)
            return b.read(result, stored, lanes)

        blocks = Vectors(b, self.graph, lanes, source)
        for phase in range(self.schedule.phases):
            for node, scratch in self.scratch.items():
                if node.level == Level.BLOCK and phase_of[node] == phase:
                    self._keep(node, blocks[node], scratch)
            with b.loop(I64(0), count) as block:
                self._block(phase, block)
        stores = {
            buffer: blocks.narrowed(node, buffer.dtype)
            for buffer, node in self.graph.stores.items()
            if buffer.level == Level.BLOCK
        }
        with b.if_else(whole) as branches:
            for branch, lanes_used in zip(branches, (None, mask), strict=True):
                with branch:
                    for buffer, value in stores.items():
                        b.write(value, self._address(buffer, tile), lanes_used)

    def _block(self, phase: int, block: Value) -> None:
        """One phase of one block: whole vectors, then what is left under a mask."""
        b, phase_of = self.b, self.schedule.phase
        start = b.get(self.edges, I64, block)
        length = b.sub(b.get(self.edges, I64, b.add(block, I64(1))), start)
        shared = {
            node: b.splat(b.get(scratch, self._kept_type(node), block), LANES)
            for node, scratch in self.scratch.items()
            if node.level == Level.BLOCK and phase_of[node] <= phase
        }
        totals = {
            node: b.variable(b.splat(I32(_REDUCERS[node.op][1]), LANES))
            for node in self.scratch
            if node.op in REDUCTIONS and phase_of[node] == phase + 1
        }
        in_tile = b.mul(block, I64(self.block_size))
        whole = b.and_(length, I64(-LANES))
        with b.loop(I64(0), whole, LANES) as i:
            self._prefetch(phase, b.add(start, i))
            self._vector(phase, b.add(start, i), b.add(in_tile, i), shared, totals, None)
        with b.if_then(b.icmp_signed("<", whole, length), likely=False):
            mask = b.first_lanes(b.sub(length, whole), LANES)
            self._vector(phase, b.add(start, whole), b.add(in_tile, whole), shared, totals, mask)
        for node, total in totals.items():
            vector = b.read(total, I32, LANES)
            name = f"vector.reduce.{_REDUCERS[node.op][0]}"
            b.put(b.intrinsic(name, [vector.type], I32, vector), self.scratch[node], block)

    def _vector(
        self,
        phase: int,
        element: Value,
        in_tile: Value,
        shared: Mapping[Expr, Value],
        totals: Mapping[Expr, Value],
        mask: Value,
    ) -> None:
        b, phase_of = self.b, self.schedule.phase

        def kept_at(node: Expr) -> Value:
            return b.at(self.scratch[node], self._kept_type(node), in_tile)

        def source(node: Expr) -> Value:
            if node in shared:
                return self._restored(node, shared[node])
            if node in self.scratch and phase_of[node] < phase:
                return self._restored(node, b.read(kept_at(node), self._kept_type(node), LANES))
            if node.op == "load":
                address = self._address(node.detail, element)
                return b.read(address, STORED[node.detail.dtype], LANES, mask)
            if node.op == "index":
                first = b.trunc(b.add(element, self.run.first_element), I32)
                return b.add(b.splat(first, LANES), b.iota(LANES))
            return self._input(node, LANES)

        values = Vectors(b, self.graph, LANES, source)
        for node in self.scratch:
            if node.level == Level.ELEMENT and phase_of[node] == phase:
                self._keep(node, values[node], kept_at(node))
        for node, total in totals.items():
            name, so_far = _REDUCERS[node.op][0], b.read(total, I32, LANES)
            new = values[node.args[0]]
            combined = b.add(so_far, new) if name == "add" else b.math(name, so_far, new)
            b.put(combined if mask is None else b.select(mask, combined, so_far), total)
        # Every load is in the first phase, and comes before any store: buffers change in place.
        stores = {
            buffer: values.narrowed(node, buffer.dtype)
            for buffer, node in self.graph.stores.items()
            if buffer.level == Level.ELEMENT and phase_of[node] == phase
        }
        for buffer, value in stores.items():
            b.write(value, self._address(buffer, element), mask)

    def _prefetch(self, phase: int, element: Value) -> None:
        b = self.b
        ahead = b.add(element, I64(_PREFETCH))
        bufs = [x for x in self.graph.buffers if x.level == Level.ELEMENT]
        last = self.schedule.phases - 1
        for n, buffer in enumerate(bufs):
            when = {"last": last, "first": 0, "none": -1, "split": last if n % 2 == 0 else 0}[_MODE]
            if phase == when:
                address = self._address(buffer, ahead)
                for offset in range(0, LANES * buffer.dtype.itemsize, _CACHE_LINE):
                    line = b.at(address, I8, offset)
                    b.intrinsic("prefetch", [POINTER], VOID, line, I32(0), I32(int(os.environ.get("H", 3))), I32(1))

    def _input(self, node: Expr, lanes: int) -> Value:
        return self.b.splat(self.run.inputs[node], lanes) if node in self.run.inputs else None

    def _address(self, buffer: Buffer, position: Value) -> Value:
        return self.b.at(self.run.pointers[buffer], STORED[buffer.dtype], position)

    def _kept_type(self, node: Expr) -> Value:
        """A vector of bools is packed in memory, where single lanes have no address."""
        return I32 if node.kind == "bool" else scalar_type(self.graph, node)

    def _keep(self, node: Expr, vector: Value, address: Value) -> None:
        if node.kind == "bool":
            vector = self.b.sext(vector, self.b.iota(vector.type.count).type)
        self.b.write(vector, address)

    def _restored(self, node: Expr, vector: Value) -> Value:
        return self.b.icmp_signed("<", vector, vector.type(None)) if node.kind == "bool" else vector
