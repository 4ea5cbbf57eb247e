"""The loops that run a graph over a run of blocks.

The kernel takes a *tile* of a few blocks through all its phases (see `schedule`) while it
sits in the first-level cache, so memory is read and written once. In each phase it first
computes what belongs to blocks, with one lane per block, and then loops over each block's
elements. That shares the slow work on scales and reciprocals between the blocks of a tile,
as it does the shuffles that finish their reductions.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from lowbit.backends.cpu import packing
from lowbit.backends.cpu.builder import I8, I32, I64, POINTER, VOID, Builder, Type, Value
from lowbit.backends.cpu.jit import Target
from lowbit.backends.cpu.schedule import Schedule
from lowbit.backends.cpu.vectors import STORED, Vectors, scalar_type
from lowbit.ir.expr import REDUCTIONS, Buffer, Expr, Graph, Level

LANES = 16  # one AVX-512 register, two of AVX2 or four of NEON
_TILE_SIZE = 1024  # elements
_MOST_BLOCKS = 32  # in a tile
_CACHE_LINE = 64  # bytes


def loop_size(graph: Graph, width: int) -> int:
    """Elements per inner loop: the widest block, or for a graph without blocks, a whole tile."""
    return width if graph.block_size else _TILE_SIZE


def _wide_lanes(graph: Graph, width: int, target: Target) -> int:
    """The lanes of the loop for full blocks. Several registers share constants and upkeep.

    Four registers at a time suit AVX2 and AMD's AVX-512. With Intel's, two are a little faster.
    A graph without blocks waits on memory, and a quick lookup takes just one register.
    """
    if not graph.block_size or any(node.op == "lookup" for node in graph.nodes):
        return LANES
    is_intel_avx512 = target.has("avx512f") and not target.cpu.startswith("znver")
    return min((2 if is_intel_avx512 else 4) * target.register_lanes, width)


class Run(NamedTuple):
    """Blocks `first` to `stop` of one tensor, as LLVM values."""

    pointers: Mapping[Buffer, Value]  # for sums over a band, to those of this band
    inputs: Mapping[Expr, Value]  # the scalars, the noise key, and what is read once per tensor
    row_length: Value
    first_element: Value
    row_gap: Value
    matrix_rows: Value
    first: Value
    stop: Value


class _Rows:
    """Variables for the current row, and for where its matrix's columns start."""

    def __init__(self, b: Builder, run: Run, row: Value) -> None:
        self._b, self._run, self.row = b, run, b.variable(row)
        matrix = b.udiv(row, run.matrix_rows)
        self.first_column = b.variable(b.mul(matrix, run.row_length))
        self._matrix_end = b.variable(b.mul(b.add(matrix, I64(1)), run.matrix_rows))

    def advance_unless(self, row_goes_on: Value) -> None:
        b, run = self._b, self._run
        row = b.add(b.get(self.row, I64), b.select(row_goes_on, I64(0), I64(1)))
        b.put(row, self.row)
        with b.if_then(b.icmp_signed("==", row, b.get(self._matrix_end, I64)), likely=False):
            b.put(b.add(row, run.matrix_rows), self._matrix_end)
            b.put(b.add(b.get(self.first_column, I64), run.row_length), self.first_column)


class _Block(NamedTuple):
    """One block in one phase."""

    phase: int
    start: Value  # of its elements in the tensor
    first_bytes: Mapping[int, Value]  # of its elements in a packed buffer, by the codes' width
    first_index: Value  # of its elements in the noise
    first_column: Value  # among those of all matrices
    column_in_row: Value
    scratch_start: Value
    shared: Mapping[Expr, Value]  # its own values
    totals: Mapping[Expr, Value]  # variables for the reductions under way


class TileWriter:
    def __init__(
        self, builder: Builder, graph: Graph, run: Run, target: Target, width: int
    ) -> None:
        self.b, self.graph, self.run, self.target = builder, graph, run, target
        self.register_lanes = target.register_lanes
        self.schedule = Schedule(graph, target.register_lanes)
        self.block_size = loop_size(graph, width)
        self.wide_lanes = _wide_lanes(graph, width, target)
        self.tile_blocks = min(max(_TILE_SIZE // self.block_size, 1), _MOST_BLOCKS)
        sizes = {Level.BLOCK: self.tile_blocks, Level.ELEMENT: self.tile_blocks * self.block_size}
        self.scratch = {
            node: builder.stack(self._kept_type(node), sizes[node.level])
            for node in self.schedule.kept
        }
        #: For each reduction and block, a register's worth of values that are yet to be combined.
        self.unfinished = {
            node: builder.stack(self._kept_type(node), self.tile_blocks * self.register_lanes)
            for node in self.schedule.kept
            if node.op in REDUCTIONS
        }
        #: Where each of the tile's blocks starts, and where the last one ends.
        self.edges = builder.stack(I64, self.tile_blocks + 1)
        self.first_bytes = {n: builder.stack(I64, self.tile_blocks) for n in graph.packed_widths}
        # LLVM drops these, with the work that fills them, if the graph never reads them.
        self.first_indices = builder.stack(I32, self.tile_blocks)
        self.first_columns, self.columns_in_row = (
            builder.stack(I64, self.tile_blocks) for _ in range(2)
        )
        self.row_values = {
            x: builder.stack(STORED[x.dtype], self.tile_blocks)
            for x in graph.buffers
            if x.per == "row"
        }

    def write(self) -> None:
        b, run, size = self.b, self.run, I64(self.block_size)
        per_row = b.ceil_div(run.row_length, self.block_size)
        first_column = b.mul(b.urem(run.first, per_row), size)
        first_row = b.udiv(run.first, per_row)
        start = b.add(b.mul(first_row, run.row_length), first_column)
        next_bytes = {}
        for bits in self.first_bytes:
            rows_before = b.mul(first_row, packing.bytes_for(b, run.row_length, bits))
            in_row = packing.bytes_for(b, first_column, bits)
            next_bytes[bits] = b.variable(b.add(rows_before, in_row))
        cursor, left_in_row = b.variable(start), b.variable(b.sub(run.row_length, first_column))
        skipped = b.variable(b.add(run.first_element, b.mul(first_row, run.row_gap)))
        rows = _Rows(b, run, first_row) if self.graph.has_matrices else None
        with b.loop(run.first, run.stop, self.tile_blocks) as tile:
            count = b.math("smin", b.sub(run.stop, tile), I64(self.tile_blocks))
            b.put(b.get(cursor, I64), self.edges)
            with b.loop(I64(0), count) as block:
                left = size if self.block_size == LANES else b.get(left_in_row, I64)
                length = b.math("smin", left, size)
                for bits, byte in next_bytes.items():
                    b.put(b.get(byte, I64), self.first_bytes[bits], block)
                    b.put(b.add(b.get(byte, I64), packing.bytes_for(b, length, bits)), byte)
                index = b.add(b.get(cursor, I64), b.get(skipped, I64))
                b.put(b.trunc(index, I32), self.first_indices, block)
                end = b.add(b.get(cursor, I64), length)
                b.put(end, cursor)
                b.put(end, self.edges, b.add(block, I64(1)))
                more = b.icmp_signed(">", left, size)
                b.put(b.select(more, b.sub(left, size), run.row_length), left_in_row)
                b.put(b.add(b.get(skipped, I64), b.select(more, I64(0), run.row_gap)), skipped)
                if rows:
                    self._place_in_matrix(rows, block, b.sub(run.row_length, left))
                    rows.advance_unless(more)
            self._tile(tile, count)

    def _place_in_matrix(self, rows: "_Rows", block: Value, column: Value) -> None:
        b = self.b
        b.put(column, self.columns_in_row, block)
        b.put(b.add(b.get(rows.first_column, I64), column), self.first_columns, block)
        for buffer, values in self.row_values.items():
            own = b.get(self.run.pointers[buffer], STORED[buffer.dtype], b.get(rows.row, I64))
            b.put(own, values, block)

    def _tile(self, tile: Value, count: Value) -> None:
        b, lanes = self.b, self.tile_blocks

        def masks() -> Iterator[Value]:
            """Branch in two: masks are slow without AVX-512, and only a last tile needs one."""
            with b.if_else(b.icmp_signed("==", count, I64(lanes))) as (whole, partial):
                with whole:
                    yield None
                with partial:
                    yield b.first_lanes(count, lanes)

        def source(node: Expr) -> Value:
            if node.op in REDUCTIONS:
                count = lanes * self.register_lanes
                values = b.read(self.unfinished[node], self._kept_type(node), count)
                return b.combine_neighbours(node.op, values, lanes)
            if node.op != "load" or node.level == Level.TENSOR:
                return self._input(node, lanes)
            stored = STORED[node.detail.dtype]
            if node.detail.per == "row":
                return b.read(self.row_values[node.detail], stored, lanes)
            result = b.variable(b.splat(stored(None), lanes))
            for mask in masks():
                b.put(b.read(self._address(node.detail, tile), stored, lanes, mask), result)
            return b.read(result, stored, lanes)

        blocks = Vectors(b, self.graph, self.target, lanes, source)
        for phase in range(self.schedule.phases):
            for node, scratch in self.scratch.items():
                if node.level == Level.BLOCK and self.schedule.phase[node] == phase:
                    self._keep(node, blocks[node], scratch)
            with b.loop(I64(0), count) as block:
                self._block(phase, block)
        stores = {
            buffer: blocks.narrowed(node, buffer.dtype)
            for buffer, node in self.graph.stores.items()
            if buffer.level == Level.BLOCK
        }
        for mask in masks():
            for buffer, value in stores.items():
                b.write(value, self._address(buffer, tile), mask)

    def _block(self, phase: int, position: Value) -> None:
        """One phase of one block."""
        b, phase_of = self.b, self.schedule.phase
        if self.block_size == LANES:  # each is a row of one vector, which saves most of the upkeep
            start, length = b.add(b.get(self.edges, I64), b.mul(position, I64(LANES))), I64(LANES)
        else:
            start = b.get(self.edges, I64, position)
            length = b.sub(b.get(self.edges, I64, b.add(position, I64(1))), start)
        shared = {
            node: b.get(scratch, self._kept_type(node), position)
            for node, scratch in self.scratch.items()
            if node.level == Level.BLOCK and phase_of[node] <= phase
        }
        totals = {
            node: b.variable(self._neutral(node, self.register_lanes))
            for node in self.scratch
            if node.op in REDUCTIONS and phase_of[node] == phase + 1
        }
        first_bytes = {bits: b.get(x, I64, position) for bits, x in self.first_bytes.items()}
        in_scratch = b.mul(position, I64(self.block_size))
        first_index = b.get(self.first_indices, I32, position)
        columns = (
            b.get(self.first_columns, I64, position),
            b.get(self.columns_in_row, I64, position),
        )
        block = _Block(phase, start, first_bytes, first_index, *columns, in_scratch, shared, totals)
        if self.wide_lanes == LANES:
            self._elements(block, length)
        else:
            is_full = b.icmp_signed("==", length, I64(self.block_size))
            with b.if_else(is_full, likely=True) as (full, short):
                with full:
                    self._whole_vectors(block, I64(self.block_size), self.wide_lanes)
                with short:
                    self._elements(block, length)
        for node, total in totals.items():
            vector = b.read(total, self._kept_type(node), self.register_lanes)
            b.put(vector, self.unfinished[node], position)

    def _elements(self, block: _Block, length: Value) -> None:
        """Whole vectors, then what is left under a mask."""
        b = self.b
        self._whole_vectors(block, whole := b.and_(length, I64(-LANES)), LANES)
        with b.if_then(b.icmp_signed("<", whole, length), likely=False):
            self._vector(block, whole, LANES, b.first_lanes(b.sub(length, whole), LANES))

    def _whole_vectors(self, block: _Block, length: Value, lanes: int) -> None:
        with self.b.loop(I64(0), length, lanes) as offset:
            self._prefetch(block, offset, lanes)
            self._vector(block, offset, lanes)

    def _vector(self, block: _Block, offset: Value, lanes: int, mask: Value = None) -> None:
        b, phase_of = self.b, self.schedule.phase
        in_scratch = b.add(block.scratch_start, offset)

        def kept_at(node: Expr) -> Value:
            return b.at(self.scratch[node], self._kept_type(node), in_scratch)

        def source(node: Expr) -> Value:
            if node in block.shared:
                return self._restored(node, b.splat(block.shared[node], lanes))
            if node in self.scratch and phase_of[node] < block.phase:
                return self._restored(node, b.read(kept_at(node), self._kept_type(node), lanes))
            if node.op == "load" and node.level != Level.TENSOR:
                address = self._element_address(node.detail, block, offset)
                if bits := node.detail.packed_bits:
                    return packing.read(b, address, bits, node.detail.dtype.is_signed, lanes, mask)
                return b.read(address, STORED[node.detail.dtype], lanes, mask)
            if node.op == "index":
                first = b.add(block.first_index, b.trunc(offset, I32))
                return b.add(b.splat(first, lanes), b.iota(lanes))
            return self._input(node, lanes)

        values = Vectors(b, self.graph, self.target, lanes, source)
        for node in self.scratch:
            if node.level == Level.ELEMENT and phase_of[node] == block.phase:
                self._keep(node, values[node], kept_at(node))
        for node, total in block.totals.items():
            self._accumulate(node, total, values[node.args[0]], mask)
        # All loads come before any store, because buffers change in place.
        stores = {
            buffer: values.narrowed(node, buffer.dtype)
            for buffer, node in self.graph.stores.items()
            if buffer.level == Level.ELEMENT and phase_of[node] == block.phase
        }
        for buffer, value in stores.items():
            address = self._element_address(buffer, block, offset)
            if buffer.packed_bits:
                packing.write(b, value, address, buffer.packed_bits, mask)
            elif buffer.per == "band":
                so_far = b.read(address, STORED[buffer.dtype], lanes, mask)
                b.write(b.fadd(so_far, value), address, mask)
            else:
                b.write(value, address, mask)

    def _accumulate(self, node: Expr, total: Value, new: Value, mask: Value) -> None:
        """Fold into one register's worth: wider totals would push other values out to memory."""
        b, width, lanes = self.b, self.register_lanes, new.type.count
        if mask is not None:
            new = b.select(mask, new, self._neutral(node, lanes))
        so_far = b.read(total, self._kept_type(node), width)
        for start in range(0, lanes, width):
            so_far = b.combine(node.op, so_far, b.pick(new, range(start, start + width)))
        b.put(so_far, total)

    def _neutral(self, reduction: Expr, lanes: int) -> Value:
        return self.b.splat(self._kept_type(reduction)(REDUCTIONS[reduction.op]), lanes)

    def _prefetch(self, block: _Block, offset: Value, lanes: int) -> None:
        """Ask for the same place in the next tile. Past a tensor's end this does nothing."""
        b = self.b
        ahead = b.add(offset, I64(max(self.block_size, _TILE_SIZE)))
        for buffer in self.schedule.prefetched[block.phase]:
            for byte in range(0, lanes * buffer.dtype.itemsize, _CACHE_LINE):
                line = b.at(self._element_address(buffer, block, ahead), I8, byte)
                b.intrinsic("prefetch", [POINTER], VOID, line, I32(0), I32(3), I32(1))

    def _input(self, node: Expr, lanes: int) -> Value:
        return self.b.splat(self.run.inputs[node], lanes) if node in self.run.inputs else None

    def _address(self, buffer: Buffer, position: Value) -> Value:
        return self.b.at(self.run.pointers[buffer], STORED[buffer.dtype], position)

    def _element_address(self, buffer: Buffer, block: _Block, offset: Value) -> Value:
        b = self.b
        if bits := buffer.packed_bits:
            in_block = b.udiv(offset, I64(8 // bits))
            return self._address(buffer, b.add(block.first_bytes[bits], in_block))
        starts = {None: block.start, "column": block.first_column, "band": block.column_in_row}
        return self._address(buffer, b.add(starts[buffer.per], offset))

    def _kept_type(self, node: Expr) -> Type:
        """A vector of bools is packed in memory, where single lanes have no address."""
        return I32 if node.kind == "bool" else scalar_type(self.graph, node)

    def _keep(self, node: Expr, vector: Value, address: Value) -> None:
        if node.kind == "bool":
            vector = self.b.sext(vector, self.b.iota(vector.type.count).type)
        self.b.write(vector, address)

    def _restored(self, node: Expr, vector: Value) -> Value:
        return self.b.icmp_signed("<", vector, vector.type(None)) if node.kind == "bool" else vector
