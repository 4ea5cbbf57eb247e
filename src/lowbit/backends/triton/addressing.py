"""The start of a printed kernel: which elements its tile has, and where they are in each buffer.

It defines `record` and `changing` (the job's two records in the `table`), `scalars`, the masks
`in_job` per block and `in_block` per element, `indices`, and the pointers `p0`, `p1` and so on.
A graph that sums columns takes several tiles, one below the other, `down` rows into its band.
"""

import torch

from lowbit.backends.table import Field, Records
from lowbit.ir.expr import Buffer, Graph, Level
from lowbit.ir.layout import BAND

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
in_tasks = task - tl.load(record + {FIRST_TASK})
lines = tl.reshape(tl.arange(0, BLOCKS), {per_block})
lanes = tl.reshape(tl.arange(0, CHUNKS), {per_chunk}) * LANES + tl.arange(0, LANES)[None, None, :]
"""

# A tile of blocks that follow one another.
_RUN_OF_BLOCKS = """\
first_block = in_tasks * BLOCKS
block_offsets = lines
blocks = tl.minimum(tl.load(record + {BLOCKS}) - first_block, BLOCKS).to(tl.int32)
in_job = lines < blocks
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

# Where its blocks lie in the matrices. Only a stack of them needs more than the first matrix.
_IN_MATRICES = """\
matrix_rows = tl.load(record + {MATRIX_ROWS})
first_matrix = first_row // matrix_rows
in_matrix = (first_row - first_matrix * matrix_rows).to(tl.uint32) + rows
matrices = first_matrix + in_matrix // matrix_rows.to(tl.uint32)
in_row = (columns - rows * per_row.to(tl.uint32)).to(tl.int32) * {size}
column_offsets = (matrices * (row_length // VECTOR) + in_row // VECTOR) * VECTOR + lanes
"""

# A task is one block of each row of a band, which it goes down BLOCKS rows at a time.
_BAND = """\
row_length = tl.load(record + {ROW_LENGTH})
matrix_rows = tl.load(record + {MATRIX_ROWS})
per_row = (row_length + ({size} - 1)) >> {log_size}
band = in_tasks // per_row
first_column = in_tasks - band * per_row
bands = (matrix_rows + ({BAND} - 1)) // {BAND}
matrix = band // bands
above = (band - matrix * bands) * {BAND}
height = tl.minimum(matrix_rows - above, {BAND}).to(tl.int32)
length = tl.minimum(row_length - first_column * {size}, {size}).to(tl.int32) // VECTOR * VECTOR
in_columns = lanes < length
column_offsets = (matrix * (row_length // VECTOR) + first_column * ({size} // VECTOR)) * VECTOR
column_offsets += lanes
band_offsets = band * row_length + first_column * {size} + lanes
rows = lines
block_offsets = lines * per_row
offsets = lines * (row_length // VECTOR) * VECTOR + lanes
"""
_DOWN_THE_BAND = """\
first_row = matrix * matrix_rows + above + down
first_block = first_row * per_row + first_column
start = first_row * row_length + first_column * {size}
in_job = lines < height - down
in_block = in_job & in_columns
gaps = (first_row + lines) * tl.load(record + {ROW_GAP})
indices = (tl.load(record + {FIRST_ELEMENT}) + start + gaps + offsets).to(tl.int32)
"""

# The same for buffers with {per_byte} codes in a byte, in a tile of so many times fewer lanes.
# BYTES bytes are aligned. Every name ends in the codes' width, since a graph may have several.
_PACKED = """\
BYTES{bits}: tl.constexpr = (VECTOR + {per_byte} - 1) // {per_byte}
CODES{bits}: tl.constexpr = BYTES{bits} * {per_byte}
byte_lanes{bits} = tl.reshape(tl.arange(0, CHUNKS), {per_chunk}) * (LANES // {per_byte})
byte_lanes{bits} += tl.arange(0, LANES // {per_byte})[None, None, :]
"""
_PACKED_FULL_BLOCKS = """\
byte_start{bits} = first_block * (CHUNKS * LANES // {per_byte})
byte_offsets{bits} = lines * (CHUNKS * LANES // {per_byte}) + byte_lanes{bits}
in_bytes{bits} = in_job
"""
_PACKED_START = """\
byte_start{bits} = first_row * ((row_length + {per_byte} - 1) >> {log_per_byte})
byte_start{bits} += first_column * ({size} // {per_byte})
"""
_PACKED_BAND = """\
byte_pitch{bits} = (row_length + {per_byte} - 1) // CODES{bits} * BYTES{bits}
byte_offsets{bits} = lines * byte_pitch{bits} + byte_lanes{bits}
byte_length{bits} = (length + {per_byte} - 1) // CODES{bits} * BYTES{bits}
in_bytes{bits} = in_job & (byte_lanes{bits} < byte_length{bits})
"""
_PACKED_ANY_ROWS = """\
byte_rows{bits} = rows.to(tl.int32) * (missing * VECTOR // CODES{bits})
byte_lines{bits} = (lines * ({size} // CODES{bits}) - byte_rows{bits}) * BYTES{bits}
byte_offsets{bits} = byte_lines{bits} + byte_lanes{bits}
in_bytes{bits} = byte_lanes{bits} < (lengths + {per_byte} - 1) // CODES{bits} * BYTES{bits}
"""


def print_addressing(
    graph: Graph, block_size: int, axes: tuple[str, ...], full_blocks: bool
) -> tuple[list[str], list[str]]:
    """The lines for the whole task, and those for each tile. Only a band has more than one."""
    records = Records.of(graph)
    names = {field.name: int(field) for field in Field} | {
        "steady_size": records.steady_size,
        "changing_size": records.changing_size,
        "float_type": STORED[graph.float_dtype],
        "BAND": BAND,
        "size": block_size,
        "log_size": block_size.bit_length() - 1,
        "per_block": shape_of(axes, "BLOCKS"),
        "per_chunk": shape_of(axes, "CHUNKS"),
    }
    if graph.has_bands:
        once, each, packed = _BAND, _DOWN_THE_BAND, _PACKED_START + _PACKED_BAND
    elif full_blocks:
        once, each, packed = _RUN_OF_BLOCKS, _FULL_BLOCKS, _PACKED_FULL_BLOCKS
    else:
        each = _ANY_ROWS + _IN_MATRICES * graph.has_matrices
        once, packed = _RUN_OF_BLOCKS, _PACKED_START + _PACKED_ANY_ROWS
    once, each = (_TASK + once).format(**names), each.format(**names)
    for bits in graph.packed_widths:
        packing = {
            "bits": bits,
            "per_byte": 8 // bits,
            "log_per_byte": (8 // bits).bit_length() - 1,
        }
        once += _PACKED.format(**packing, **names)
        each += packed.format(**packing, **names)
    for i, buffer in enumerate(graph.buffers):
        if buffer.per == "band":
            once += f"p{i} = {_pointers(buffer, records)}\n"
        else:
            each += f"p{i} = {_pointers(buffer, records)}\n"
    return once.splitlines(), each.splitlines()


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
    if buffer.per == "row":
        return f"{first} + first_row + rows"
    if buffer.per == "column":
        return f"tl.multiple_of({first}, VECTOR * {buffer.dtype.itemsize}) + column_offsets"
    if buffer.per == "band":
        return f"{first} + band_offsets"
    if buffer.level == Level.BLOCK:
        return f"{first} + first_block + block_offsets"
    if bits := buffer.packed_bits:
        return f"tl.multiple_of({first} + byte_start{bits}, BYTES{bits}) + byte_offsets{bits}"
    return f"tl.multiple_of({first} + start, VECTOR * {buffer.dtype.itemsize}) + offsets"
