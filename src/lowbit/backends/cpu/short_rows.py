"""The loop that runs a graph over rows of a few elements, with one lane for each row.

A vector along such a row would be mostly empty, and each would need its own reductions. So a
few rows are transposed into one vector for each column. A block's values then share the lanes of
its elements, and a reduction is plain arithmetic between columns.
"""

from collections.abc import Mapping, Sequence
from functools import partial, reduce

from lowbit.backends.cpu.builder import I1, I8, I32, I64, POINTER, VOID, Builder, Value
from lowbit.backends.cpu.jit import Target
from lowbit.backends.cpu.tiles import Run
from lowbit.backends.cpu.vectors import STORED, Vectors
from lowbit.ir.expr import REDUCTIONS, Buffer, Expr, Graph, Level
from lowbit.ir.layout import ceil_div


class ShortRowWriter:
    def __init__(self, b: Builder, graph: Graph, run: Run, target: Target, length: int) -> None:
        self.b, self.graph, self.run, self.target, self.length = b, graph, run, target, length
        self.lanes = max(target.register_lanes, 8)
        #: The entries that each buffer has for one row.
        self.entries = {
            buffer: ceil_div(length, buffer.span(graph.block_size))
            for buffer in graph.buffers
            if buffer.level != Level.TENSOR
        }

    def write(self) -> None:
        """The last rows of a tensor may not fill the lanes. They go through scratch memory."""
        b, run, lanes = self.b, self.run, self.lanes
        row_bytes = {x: count * x.dtype.itemsize for x, count in self.entries.items()}
        scratch = {buffer: b.stack(I8, lanes * size) for buffer, size in row_bytes.items()}
        with b.loop(run.first, run.stop, lanes) as row:
            left = b.sub(run.stop, row)
            is_partial = b.icmp_signed("<", left, I64(lanes))
            places = {
                x: b.at(run.pointers[x], I8, b.mul(row, I64(n))) for x, n in row_bytes.items()
            }
            with b.if_then(is_partial, likely=False):
                for buffer, size in row_bytes.items():
                    self._copy(scratch[buffer], places[buffer], b.mul(left, I64(size)))
            self._rows(row, {x: b.select(is_partial, scratch[x], places[x]) for x in places})
            with b.if_then(is_partial, likely=False):
                for buffer in self.graph.stores:
                    self._copy(places[buffer], scratch[buffer], b.mul(left, I64(row_bytes[buffer])))

    def _copy(self, target: Value, source: Value, size: Value) -> None:
        self.b.intrinsic("memcpy", [POINTER, POINTER, I64], VOID, target, source, size, I1(0))

    def _rows(self, first_row: Value, places: Mapping[Buffer, Value]) -> None:
        b, run, lanes = self.b, self.run, self.lanes
        loaded = {x: self._read(x, place) for x, place in places.items()}  # LLVM drops the unused
        pitch = b.trunc(b.add(run.row_gap, I64(self.length)), I32)
        first = b.add(b.trunc(run.first_element, I32), b.mul(b.trunc(first_row, I32), pitch))
        row_starts = b.add(b.splat(first, lanes), b.mul(b.iota(lanes), b.splat(pitch, lanes)))

        def of_block(node: Expr) -> Value:
            if node.op in REDUCTIONS:
                return reduce(partial(b.combine, node.op), [x[node.args[0]] for x in columns])
            if node in run.inputs:
                return b.splat(run.inputs[node], lanes)
            return loaded[node.detail][0] if node.op == "load" else None

        def of_column(i: int, node: Expr) -> Value:
            if node.level != Level.ELEMENT:
                return blocks[node]
            if node.op == "index":
                return b.add(row_starts, b.splat(I32(i), lanes))
            return loaded[node.detail][i] if node.op == "load" else None

        vectors = partial(Vectors, b, self.graph, self.target, lanes)
        blocks = vectors(of_block)
        columns = [vectors(partial(of_column, i)) for i in range(self.length)]
        for buffer, node in self.graph.stores.items():
            owners = columns if buffer.level == Level.ELEMENT else [blocks]
            if buffer.packed_bits:
                values = _packed(b, [x[node] for x in owners], buffer.packed_bits)
            else:
                values = [x.narrowed(node, buffer.dtype) for x in owners]
            b.write(_interleaved(b, values), places[buffer])

    def _read(self, buffer: Buffer, place: Value) -> list[Value]:
        """One vector for each column."""
        b, count = self.b, self.entries[buffer]
        columns = _columns(b, b.read(place, STORED[buffer.dtype], self.lanes * count), count)
        if not (bits := buffer.packed_bits):
            return columns
        shift_right, codes = b.ashr if buffer.dtype.is_signed else b.lshr, []
        for byte in columns:
            word = b.zext(byte, b.iota(self.lanes).type)
            for start in range(0, 8, bits):
                on_top = b.shl(word, b.splat(I32(32 - bits - start), self.lanes))
                codes.append(shift_right(on_top, b.splat(I32(32 - bits), self.lanes)))
        return codes


def _packed(b: Builder, codes: Sequence[Value], bits: int) -> list[Value]:
    """The columns of bytes that hold these columns of codes."""
    per_byte, lanes = 8 // bits, codes[0].type.count
    placed = [
        b.shl(b.and_(code, b.splat(I32(2**bits - 1), lanes)), b.splat(I32(i * bits % 8), lanes))
        for i, code in enumerate(codes)
    ]
    joined = [reduce(b.or_, placed[i : i + per_byte]) for i in range(0, len(placed), per_byte)]
    return [b.trunc(word, b.splat(I8(0), lanes).type) for word in joined]


def _columns(b: Builder, rows: Value, count: int) -> list[Value]:
    """Undo `_interleaved`. Halving again and again takes fewer shuffles than doing it at once."""
    size = rows.type.count
    if count % 2:
        return [b.pick(rows, range(i, size, count)) for i in range(count)]
    even, odd = (_columns(b, b.pick(rows, range(i, size, 2)), count // 2) for i in (0, 1))
    return [column for pair in zip(even, odd, strict=True) for column in pair]


def _interleaved(b: Builder, columns: Sequence[Value]) -> Value:
    """One vector with the first lane of each column, then the second, and so on."""
    if len(columns) % 2 == 0:
        columns = [_interleaved(b, columns[i::2]) for i in (0, 1)]
    count, lanes = len(columns), columns[0].type.count
    return b.pick(b.joined(columns), [i % count * lanes + i // count for i in range(count * lanes)])
