"""The table through which one launch of a compiled kernel serves many tensors.

Each job is cut into *tasks* of a fixed number of blocks, numbered through all the jobs. The
table is 64-bit words: a header that belongs to the back end, then for each job its `Field`s
and its pointers, then each distinct set of scalars. Those have the graph's float dtype, so an
fp32 kernel runs on a GPU that has no float64.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from lowbit.backends.jobs import Inputs, Located, Region, addresses
from lowbit.ir.expr import Graph
from lowbit.ir.layout import ceil_div

_WORD = "Q"  # as `addresses` gives them


class Field(IntEnum):
    FIRST_TASK = 0
    STOP_TASK = 1
    BLOCKS = 2
    ROW_LENGTH = 3
    FIRST_ELEMENT = 4
    ROW_GAP = 5
    KEY = 6
    SCALARS = 7  # the position of the job's first scalar, with the table seen as floats


class Table(NamedTuple):
    words: array[int]
    tasks: int
    #: Scalars that are tensors, by position. They are left at zero: reading one could wait.
    pending: dict[int, torch.Tensor]


def record_size(graph: Graph) -> int:
    return len(Field) + len(graph.buffers)


def as_floats(graph: Graph, values: Sequence[float]) -> array[float]:
    """The values, rounded to the dtype that the table holds scalars in."""
    return array("d" if graph.float_dtype == torch.float64 else "f", values)


def rows_of(graph: Graph, region: Region) -> tuple[int, int]:
    """Rows and their length. Without blocks or gaps, one row will do, and has no ragged ends."""
    layout = region.layout
    has_rows = graph.block_size or region.row_gap
    return (layout.rows, layout.row_length) if has_rows else (1, layout.size)


def outline(
    graph: Graph, regions: Sequence[Region], block_size: int, task_blocks: int, header_size: int = 0
) -> Table:
    """What follows from the jobs' shapes alone."""
    words, tasks, rest = [0] * header_size, 0, [0] * (record_size(graph) - Field.KEY)
    for region in regions:
        rows, length = rows_of(graph, region)
        blocks = rows * ceil_div(length, block_size)
        first, tasks = tasks, tasks + ceil_div(blocks, task_blocks)
        words += (first, tasks, blocks, length, region.first_element, region.row_gap, *rest)
    return Table(array(_WORD, words), tasks, {})


def filled(graph: Graph, blank: Table, inputs: Inputs) -> Table:
    """A copy of an `outline`, ready to run."""
    words, size = blank.words[:], record_size(graph)
    floats_per_word = words.itemsize // graph.float_dtype.itemsize
    first_float, set_size = len(words) * floats_per_word, len(graph.scalars)
    set_starts = [first_float + i * set_size for i in range(len(inputs.scalar_sets))]
    job_starts = list(map(set_starts.__getitem__, inputs.scalar_set_of_job))
    columns = [array(_WORD, inputs.noise_keys), array(_WORD, job_starts)]
    for buffer in graph.buffers:
        columns.append(addresses(tensors := inputs.tensors[buffer.name]))
        if not isinstance(tensors, Located) and 0 in columns[-1]:
            raise RuntimeError(f"{buffer.name!r} has no memory")
    first = len(words) - size * len(inputs.noise_keys) + Field.KEY
    for i, column in enumerate(columns):
        words[first + i :: size] = column

    floats: list[Any] = [scalars[name] for scalars in inputs.scalar_sets for name in graph.scalars]
    pending = {}
    if any(issubclass(kind, torch.Tensor) for kind in set(map(type, floats))):
        for i, value in enumerate(floats):
            if isinstance(value, torch.Tensor):
                pending[first_float + i], floats[i] = value, 0.0
    floats += [0.0] * (-len(floats) % floats_per_word)
    words.frombytes(as_floats(graph, floats).tobytes())
    return Table(words, blank.tasks, pending)
