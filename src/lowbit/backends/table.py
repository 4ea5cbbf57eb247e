"""The table through which one launch of a compiled kernel serves many tensors.

Each job is cut into *tasks* of a fixed number of blocks, numbered through all the jobs. The
table is 64-bit words: a header that belongs to the back end, then for each job its `Field`s
and its pointers, then each distinct set of scalars as doubles.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch

from lowbit.backends.base import Job
from lowbit.expr import Graph, wrap
from lowbit.layout import ceil_div


class Field(IntEnum):
    FIRST_TASK = 0
    STOP_TASK = 1
    BLOCKS = 2
    ROW_LENGTH = 3
    FIRST_ELEMENT = 4
    ROW_GAP = 5
    KEY = 6
    SCALARS = 7  # the position of the job's first scalar in the table


class Table(NamedTuple):
    words: array[int]
    tasks: int
    #: Scalars that are tensors, by position. They are left at zero: reading one could wait.
    pending: dict[int, torch.Tensor]


def record_size(graph: Graph) -> int:
    return len(Field) + len(graph.buffers)


def rows_of(graph: Graph, job: Job) -> tuple[int, int]:
    """Rows and their length. Without blocks or gaps, one row will do, and has no ragged ends."""
    layout = job.layout
    return (layout.rows, layout.row_length) if graph.block_size or job.row_gap else (1, layout.size)


def pack(
    graph: Graph, jobs: Sequence[Job], block_size: int, task_blocks: int, header_size: int = 0
) -> Table:
    words, pending = [0] * header_size, {}
    doubles: list[float] = []
    first_scalar = header_size + len(jobs) * record_size(graph)
    positions: dict[int, int] = {}
    tasks = 0
    for job in jobs:
        if (scalars := positions.get(id(job.scalars))) is None:
            scalars = positions[id(job.scalars)] = first_scalar + len(doubles)
            for name in graph.scalars:
                if isinstance(value := job.scalars[name], torch.Tensor):
                    pending[first_scalar + len(doubles)], value = value, 0.0
                doubles.append(value)
        rows, length = rows_of(graph, job)
        blocks = rows * ceil_div(length, block_size)
        first, tasks = tasks, tasks + ceil_div(blocks, task_blocks)
        noise = job.first_element, job.row_gap, wrap(job.noise_key)
        words += (first, tasks, blocks, length, *noise, scalars)
        pointers = list(map(torch.Tensor.data_ptr, job.tensors))
        if not all(pointers):
            raise RuntimeError(f"{graph.buffers[pointers.index(0)].name!r} has no memory")
        words += pointers
    table = array("q", words)
    table.frombytes(struct.pack(f"{len(doubles)}d", *doubles))
    return Table(table, tasks, pending)
