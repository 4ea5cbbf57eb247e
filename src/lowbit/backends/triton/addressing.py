"""The start of a printed kernel: which elements its tile has, and where they are in each buffer.

It defines `record` and `changing` (the job's two records in the `table`), `scalars`, the masks
`in_job` per block and `in_block` per element, `indices`, and the pointers `p0`, `p1` and so on.
"""

import torch

from lowbit.backends.table import Field, Records
from lowbit.ir.expr import Buffer, Graph, Level

#: How a buffer's values lie in memory.
STORED = {
    torch.float64: "tl.float64",
    torch.float32: "tl.float32",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.int16",  # widened and narrowed by shifts, which keep every bit
    torch.int32: "tl.int32",
    torch.int16: "tl.int16",
    torch.int8: "tl.int8",
    torch.uint8: "tl.uint8",
}

_TASK = """\
task = tl.program_id(0)
job = tl.load(job_of_task + task)
record = table + job * {steady_size}
changing = table + (first_changing + job * {changing_size})
scalars = table.to(tl.pointer_type({float_type})) + tl.load(record + {SCALARS}).to(tl.int32)
first_block = (task - tl.load(record + {FIRST_TASK})) * BLOCKS
lines = tl.reshape(tl.arange(0, BLOCKS), {per_block})
lanes = tl.reshape(tl.arange(0, CHUNKS), {per_chunk}) * LANES + tl.arange(0, LANES)[None, None, :]
blocks = tl.minimum(tl.load(record + {BLOCKS}) - first_block, BLOCKS).to(tl.int32)
in_job = lines < tl.where(tl.load(skip) == 0, blocks, 0)
"""

# Where every block is full and follows the one before, rows do not matter.
_FULL_BLOCKS = """\
start = first_block * (CHUNKS * LANES)
offsets = lines * (CHUNKS * LANES) + lanes
in_block = in_job
indices = (tl.load(record + {FIRST_ELEMENT}) + start).to(tl.int32) + offsets
"""

# Only a tile's start needs 64 bits. Offsets and lengths are multiplied by VECTOR last, so that
# the compiler can see that every VECTOR elements are aligned, and share one mask.
_ANY_ROWS = """\
row_length = tl.load(record + {ROW_LENGTH})
per_row = (row_length + ({size} - 1)) >> {log_size}
missing = (per_row * {size} - row_length).to(tl.int32) // VECTOR
first_row = first_block // per_row
first_column = first_block - first_row * per_row
start = first_row * row_length + first_column * {size}

columns = first_column.to(tl.uint32) + lines.to(tl.uint32)
rows = columns // per_row.to(tl.uint32)
ends_row = columns + 1 == (rows + 1) * per_row.to(tl.uint32)
lengths = tl.where(in_job, {size} // VECTOR - tl.where(ends_row, missing, 0), 0) * VECTOR
offsets = (lines * ({size} // VECTOR) - rows.to(tl.int32) * missing) * VECTOR + lanes
in_block = lanes < lengths
row_gap = tl.load(record + {ROW_GAP})
first_index = (tl.load(record + {FIRST_ELEMENT}) + start + first_row * row_gap).to(tl.int32)
indices = first_index + rows.to(tl.int32) * row_gap.to(tl.int32) + offsets
"""

# The same for buffers with {per_byte} codes in a byte, in a tile of so many times fewer lanes.
# BYTES bytes are aligned. Every name ends in the codes' width, since a graph may have several.
_PACKED = """\
BYTES{bits}: tl.constexpr = (VECTOR + {per_byte} - 1) // {per_byte}
byte_lanes{bits} = tl.reshape(tl.arange(0, CHUNKS), {per_chunk}) * (LANES // {per_byte})
byte_lanes{bits} += tl.arange(0, LANES // {per_byte})[None, None, :]
"""
_PACKED_FULL_BLOCKS = """\
byte_start{bits} = first_block * (CHUNKS * LANES // {per_byte})
byte_offsets{bits} = lines * (CHUNKS * LANES // {per_byte}) + byte_lanes{bits}
in_bytes{bits} = in_job
"""
_PACKED_ANY_ROWS = """\
CODES{bits}: tl.constexpr = BYTES{bits} * {per_byte}
byte_start{bits} = first_row * ((row_length + {per_byte} - 1) >> {log_per_byte})
byte_start{bits} += first_column * ({size} // {per_byte})
byte_rows{bits} = rows.to(tl.int32) * (missing * VECTOR // CODES{bits})
byte_lines{bits} = (lines * ({size} // CODES{bits}) - byte_rows{bits}) * BYTES{bits}
byte_offsets{bits} = byte_lines{bits} + byte_lanes{bits}
in_bytes{bits} = byte_lanes{bits} < (lengths + {per_byte} - 1) // CODES{bits} * BYTES{bits}
"""


def print_addressing(
    graph: Graph, block_size: int, axes: tuple[str, ...], full_blocks: bool
) -> list[str]:
    records = Records.of(graph)
    names = {field.name: int(field) for field in Field} | {
        "steady_size": records.steady_size,
        "changing_size": records.changing_size,
        "float_type": STORED[graph.float_dtype],
        "size": block_size,
        "log_size": block_size.bit_length() - 1,
        "per_block": shape_of(axes, "BLOCKS"),
        "per_chunk": shape_of(axes, "CHUNKS"),
    }
    text = (_TASK + (_FULL_BLOCKS if full_blocks else _ANY_ROWS)).format(**names)
    for bits in graph.packed_widths:
        packing = {
            "bits": bits,
            "per_byte": 8 // bits,
            "log_per_byte": (8 // bits).bit_length() - 1,
        }
        template = _PACKED + (_PACKED_FULL_BLOCKS if full_blocks else _PACKED_ANY_ROWS)
        text += template.format(**packing, **names)
    pointers = [f"p{i} = {_pointers(buffer, records)}" for i, buffer in enumerate(graph.buffers)]
    return text.splitlines() + pointers


def shape_of(axes: tuple[str, ...], *kept: str) -> str:
    return f"({', '.join(axis if axis in kept else '1' for axis in axes)})"


def _pointers(buffer: Buffer, records: Records) -> str:
    if buffer in records.steady:
        word = f"record + {records.steady[buffer]}"
    else:
        word = f"changing + {records.changing[buffer]}"
    first = f"tl.load({word}).to(tl.pointer_type({STORED[buffer.dtype]}))"
    if buffer.level == Level.TENSOR:
        return first
    if buffer.level == Level.BLOCK:
        return f"{first} + first_block + lines"
    if bits := buffer.packed_bits:
        return f"tl.multiple_of({first} + byte_start{bits}, BYTES{bits}) + byte_offsets{bits}"
    return f"tl.multiple_of({first} + start, VECTOR * {buffer.dtype.itemsize}) + offsets"
