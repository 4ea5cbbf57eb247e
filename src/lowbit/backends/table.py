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
from typing import NamedTuple

import torch

from lowbit.backends.base import Inputs, Job
from lowbit.ir.expr import Graph
from lowbit.ir.layout import ceil_div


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


def rows_of(graph: Graph, job: Job) -> tuple[int, int]:
    """Rows and their length. Without blocks or gaps, one row will do, and has no ragged ends."""
    layout = job.layout
    return (layout.rows, layout.row_length) if graph.block_size or job.row_gap else (1, layout.size)


def pack(graph: Graph, jobs: Sequence[Job], block_size: int, task_blocks: int) -> Table:
    """With no header."""
    return filled(graph, outline(graph, jobs, block_size, task_blocks, 0), Inputs.of(jobs))


def outline(
    graph: Graph, jobs: Sequence[Job], block_size: int, task_blocks: int, header_size: int
) -> Table:
    """What follows from the jobs' shapes alone."""
    words, tasks, rest = [0] * header_size, 0, [0] * (record_size(graph) - Field.KEY)
    for job in jobs:
        rows, length = rows_of(graph, job)
        blocks = rows * ceil_div(length, block_size)
        first, tasks = tasks, tasks + ceil_div(blocks, task_blocks)
        words += (first, tasks, blocks, length, job.first_element, job.row_gap, *rest)
    return Table(array("q", words), tasks, {})


def filled(graph: Graph, blank: Table, inputs: Inputs) -> Table:
    """A copy of an `outline`, ready to run."""
    words, size, count = blank.words[:], record_size(graph), len(graph.buffers)
    addresses = list(map(torch.Tensor.data_ptr, inputs.tensors))
    if not all(addresses):
        raise RuntimeError(f"{graph.buffers[addresses.index(0) % count].name!r} has no memory")
    # Addresses on Intel's GPUs have bit 63 set, so only their bits fit into a signed word.
    pointers = array("q", array("Q", addresses).tobytes())
    floats_per_word = words.itemsize // graph.float_dtype.itemsize
    first_float = len(words) * floats_per_word
    floats: list[float] = []
    positions, pending = {}, {}
    for identity, scalars in dict(
        zip(map(id, inputs.scalars), inputs.scalars, strict=True)
    ).items():
        positions[identity] = first_float + len(floats)
        for name in graph.scalars:
            if isinstance(value := scalars[name], torch.Tensor):
                pending[first_float + len(floats)], value = value, 0.0
            floats.append(value)
    starts = [positions[id(scalars)] for scalars in inputs.scalars]
    columns = [array("q", inputs.noise_keys), array("q", starts)]
    columns += [pointers[i::count] for i in range(count)]
    first = len(words) - size * len(inputs.scalars) + Field.KEY
    for i, column in enumerate(columns):
        words[first + i :: size] = column
    floats += [0.0] * (-len(floats) % floats_per_word)
    words.frombytes(as_floats(graph, floats).tobytes())
    return Table(words, blank.tasks, pending)
