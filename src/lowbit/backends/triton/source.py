"""A graph, printed as a Triton kernel.

One program does one task of the launch's `table`: a tile of BLOCKS blocks. It loads
everything, computes in registers, and stores, so memory is read and written once.

A tile has the axes CHUNKS and BLOCKS, then LANES: each block is CHUNKS runs of LANES elements.
Triton spreads the lanes over threads, and then one of the other axes. If that one is BLOCKS, a
thread's elements all come from one block, and it works out only that block's scales.
"""

import math
import textwrap
from typing import NamedTuple

import torch

from lowbit.backends.table import Field, record_size
from lowbit.ir.expr import REDUCTIONS, Buffer, Expr, Graph, Level

NAME = "lowbit_step"

#: How a buffer's values lie in memory.
_STORED = {
    torch.float64: "tl.float64",
    torch.float32: "tl.float32",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.int16",  # widened and narrowed by shifts, which keep every bit
    torch.int32: "tl.int32",
    torch.int16: "tl.int16",
    torch.int8: "tl.int8",
    torch.uint8: "tl.uint8",
}

_INFIX = {"add": "+", "sub": "-", "mul": "*", "lt": "<", "le": "<=", "eq": "=="}
_INFIX |= {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}

_TEMPLATES = {
    **{op: f"{{0}} {symbol} {{1}}" for op, symbol in _INFIX.items()},
    "neg": "{0} * -1",  # Triton's own minus is 0 - x, which loses the sign of zero
    "abs": "tl.abs({0})",
    "fma": "tl.fma({0}, {1}, {2})",
    "where": "tl.where({0}, {1}, {2})",
    "min": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "max": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "logical_shr": "({0}.to(tl.uint32) >> {1}.to(tl.uint32)).to(tl.int32)",
    "to_int": "{0}.to(tl.int32)",
    "bits": "{0}.to(tl.int32, bitcast=True)",
    "from_bits": "{0}.to(tl.float32, bitcast=True)",
    "key": f"tl.load(record + {Field.KEY:d}).to(tl.int32)",
    "index": "first_index + offsets",
}
# In fp32 the plain forms are estimates, which would not agree with the other back ends.
_BY_PRECISION = {
    torch.float32: {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"},
    torch.float64: {"div": "{0} / {1}", "sqrt": "tl.sqrt({0})"},
}

# Only a tile's start needs 64 bits. Offsets and lengths are multiplied by VECTOR last, so that
# the compiler can see that every VECTOR elements are aligned, and share one mask.
_PROLOGUE = """\
task = tl.program_id(0)
low = task * 0
high = jobs - 1
while low < high:
    middle = (low + high) >> 1
    beyond = tl.load(table + middle * {record_size} + {STOP_TASK}) <= task
    low = tl.where(beyond, middle + 1, low)
    high = tl.where(beyond, high, middle)
record = table + low * {record_size}
scalars = table.to(tl.pointer_type({float_type})) + tl.load(record + {SCALARS})

row_length = tl.load(record + {ROW_LENGTH})
per_row = (row_length + ({size} - 1)) >> {log_size}
missing = (per_row * {size} - row_length).to(tl.int32) // VECTOR
first_block = (task - tl.load(record + {FIRST_TASK})) * BLOCKS
first_row = first_block // per_row
first_column = first_block - first_row * per_row
start = first_row * row_length + first_column * {size}

lines = tl.reshape(tl.arange(0, BLOCKS), {per_block})
columns = first_column.to(tl.uint32) + lines.to(tl.uint32)
rows = columns // per_row.to(tl.uint32)
ends_row = columns + 1 == (rows + 1) * per_row.to(tl.uint32)
in_job = lines < tl.minimum(tl.load(record + {BLOCKS}) - first_block, BLOCKS).to(tl.int32)
lengths = tl.where(in_job, {size} // VECTOR - tl.where(ends_row, missing, 0), 0) * VECTOR
lanes = tl.reshape(tl.arange(0, CHUNKS), {per_chunk}) * LANES + tl.arange(0, LANES)[None, None, :]
offsets = (lines * ({size} // VECTOR) - rows.to(tl.int32) * missing) * VECTOR + lanes
in_block = lanes < lengths
row_gap = tl.load(record + {ROW_GAP})
first_index = (tl.load(record + {FIRST_ELEMENT}) + start + first_row * row_gap).to(tl.int32)
first_index += rows.to(tl.int32) * row_gap.to(tl.int32)
"""

# The same for buffers with {per_byte} codes in a byte, in a tile of so many times fewer lanes.
# BYTES bytes are aligned. Every name ends in the codes' width, since a graph may have several.
_PACKED_PROLOGUE = """\
BYTES{bits}: tl.constexpr = (VECTOR + {per_byte} - 1) // {per_byte}
CODES{bits}: tl.constexpr = BYTES{bits} * {per_byte}
byte_start{bits} = first_row * ((row_length + {per_byte} - 1) >> {log_per_byte})
byte_start{bits} += first_column * ({size} // {per_byte})
byte_lanes{bits} = tl.reshape(tl.arange(0, CHUNKS), {per_chunk}) * (LANES // {per_byte})
byte_lanes{bits} += tl.arange(0, LANES // {per_byte})[None, None, :]
byte_rows{bits} = rows.to(tl.int32) * (missing * VECTOR // CODES{bits})
byte_lines{bits} = (lines * ({size} // CODES{bits}) - byte_rows{bits}) * BYTES{bits}
byte_offsets{bits} = byte_lines{bits} + byte_lanes{bits}
in_bytes{bits} = byte_lanes{bits} < (lengths + {per_byte} - 1) // CODES{bits} * BYTES{bits}
"""


class Source(NamedTuple):
    text: str
    levels: tuple[float, ...]  # the graph's lookup tables, end to end, to pass as `levels`


def print_kernel(graph: Graph, block_size: int, blocks_first: bool) -> Source:
    axes = ("BLOCKS", "CHUNKS", "LANES") if blocks_first else ("CHUNKS", "BLOCKS", "LANES")
    shapes = {"per_block": _shape(axes, "BLOCKS"), "per_chunk": _shape(axes, "CHUNKS")}
    fields = {field.name: int(field) for field in Field}
    sizes = {"size": block_size, "log_size": block_size.bit_length() - 1}
    lines = _PROLOGUE.format(
        record_size=record_size(graph),
        float_type=_STORED[graph.float_dtype],
        **sizes,
        **shapes,
        **fields,
    ).splitlines()
    for width in graph.packed_widths:
        packing = {"per_byte": 8 // width, "log_per_byte": (8 // width).bit_length() - 1}
        lines += _PACKED_PROLOGUE.format(bits=width, **packing, **sizes, **shapes).splitlines()
    for i, buffer in enumerate(graph.buffers):
        pointer = f"tl.load(record + {len(Field) + i}).to(tl.pointer_type({_STORED[buffer.dtype]}))"
        if buffer.level == Level.TENSOR:
            lines.append(f"p{i} = {pointer}")
        elif buffer.level == Level.BLOCK:
            lines.append(f"p{i} = {pointer} + first_block + lines")
        elif bits := buffer.packed_bits:
            aligned = f"tl.multiple_of({pointer} + byte_start{bits}, BYTES{bits})"
            lines.append(f"p{i} = {aligned} + byte_offsets{bits}")
        else:
            aligned = f"tl.multiple_of({pointer} + start, VECTOR * {buffer.dtype.itemsize})"
            lines.append(f"p{i} = {aligned} + offsets")

    printer = _Printer(graph, axes)
    # Loads first, so that they are all in flight together.
    for node in sorted(graph.nodes, key=lambda node: node.op != "load"):
        lines.append(f"{printer.names[node]} = {printer.value(node)}")
    if any(buffer.level == Level.BLOCK for buffer in graph.stores):
        lines.append("tl.debug_barrier()  # another warp may not have read its block's scale yet")
    lines += [printer.store(buffer, node) for buffer, node in graph.stores.items()]
    constants = ", ".join(
        f"{name}: tl.constexpr" for name in ("CHUNKS", "BLOCKS", "LANES", "VECTOR")
    )
    body = textwrap.indent("\n".join(lines), "    ")
    return Source(f"def {NAME}(table, jobs, levels, {constants}):\n{body}\n", printer.levels)


def _shape(axes: tuple[str, ...], *kept: str) -> str:
    return f"({', '.join(axis if axis in kept else '1' for axis in axes)})"


def _unpacked(byte: str, buffer: Buffer) -> str:
    """Each code of the byte, in lanes next to each other."""
    bits = buffer.packed_bits
    assert bits
    if buffer.dtype.is_signed:
        codes = [f"{byte} << {32 - bits - start} >> {32 - bits}" for start in range(0, 8, bits)]
    else:
        codes = [f"{byte} >> {start} & {2**bits - 1}" for start in range(0, 8, bits)]
    codes[-1] = f"{byte} >> {8 - bits}"  # widening the byte has filled the bits above this one
    while (half := len(codes) // 2) > 0:
        codes = [f"tl.interleave({codes[i]}, {codes[i + half]})" for i in range(half)]
    return codes[0]


class _Printer:
    def __init__(self, graph: Graph, axes: tuple[str, ...]) -> None:
        self._graph, self._axes = graph, axes
        self._types = {"float": _STORED[graph.float_dtype], "int": "tl.int32"}
        self._templates = _TEMPLATES | _BY_PRECISION[graph.float_dtype]
        self.names = {node: f"v{i}" for i, node in enumerate(graph.nodes)}
        self.levels: tuple[float, ...] = ()

    def value(self, node: Expr) -> str:
        args = [self.names[arg] for arg in node.args]
        match node.op:
            case "const":
                return self._constant(node)
            case "scalar":
                return f"tl.load(scalars + {self._graph.scalars.index(node.detail)})"
            case "load":
                pointer, mask = self._place(node.detail)
                loaded = f"tl.load({pointer}, {mask}, other=0)" if mask else f"tl.load({pointer})"
                if node.detail.dtype == torch.bfloat16:
                    loaded = f"({loaded}.to(tl.int32) << 16).to(tl.float32, bitcast=True)"
                if node.detail.packed_bits:
                    return _unpacked(f"{loaded}.to(tl.int32)", node.detail)
                return f"{loaded}.to({self._types[node.kind]})"
            case "lookup":
                first, self.levels = len(self.levels), self.levels + node.detail
                return f"tl.load(levels + {first} + {args[0]})"
            case "to_float":
                return f"{args[0]}.to({self._types['float']})"
            case op if op in REDUCTIONS:
                neutral = f"tl.full((), {REDUCTIONS[op]}, {self._types[node.kind]})"
                inside = f"tl.where(in_block, {args[0]}, {neutral})"
                reduce, chunks = "tl." + op.removeprefix("block_"), self._axes.index("CHUNKS")
                return f"{reduce}({reduce}({inside}, {chunks}, keep_dims=True), 2, keep_dims=True)"
            case "fma":  # unlike the operators, it does not broadcast in every version
                if node.level != Level.TENSOR:
                    kept = self._axes if node.level == Level.ELEMENT else ("BLOCKS",)
                    args = [f"tl.broadcast_to({arg}, {_shape(self._axes, *kept)})" for arg in args]
        return self._templates[node.op].format(*args)

    def store(self, buffer: Buffer, node: Expr) -> str:
        value = self.names[node]
        if buffer.dtype == torch.bfloat16:
            value = f"({value}.to(tl.float32).to(tl.int32, bitcast=True) >> 16)"
        if bits := buffer.packed_bits:
            shape = f"({', '.join(self._axes[:2])}, LANES // {8 // bits}, {8 // bits})"
            codes = f"tl.reshape(tl.where(in_block, {value} & {2**bits - 1}, 0), {shape})"
            shifts = f"(tl.arange(0, {8 // bits}) * {bits})[None, None, None, :]"
            value = f"tl.sum({codes} << {shifts}, 3)"
        pointer, mask = self._place(buffer)
        return f"tl.store({pointer}, {value}.to({_STORED[buffer.dtype]}), {mask})"

    def _constant(self, node: Expr) -> str:
        literal = repr(node.detail) if math.isfinite(node.detail) else f"float('{node.detail}')"
        return f"tl.full((), {literal}, {self._types[node.kind]})"

    def _place(self, buffer: Buffer) -> tuple[str, str | None]:
        """The buffer's pointers, and the mask of those that are inside it."""
        of_elements = f"in_bytes{buffer.packed_bits}" if buffer.packed_bits else "in_block"
        masks = {Level.TENSOR: None, Level.BLOCK: "in_job", Level.ELEMENT: of_elements}
        return f"p{self._graph.buffers.index(buffer)}", masks[buffer.level]
