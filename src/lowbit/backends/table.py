"""The table through which one launch of a compiled kernel serves many tensors.

Each job is cut into *tasks* of a fixed number of blocks, numbered through all the jobs. In a graph
that sums columns, a task is one band of rows, or on a GPU one block of each of those rows.

The table is 64-bit words. What changes most often is last, so that a GPU needs only that again:

1. A header, which belongs to the back end.
2. A *steady record* for each job: its `Field`s, then its pointers to the buffers that are written.
3. A *changing record* for each job: its noise key, then its pointers to the other buffers.
4. Each distinct set of scalars. Those have the graph's float dtype, so an fp32 kernel runs on a
   GPU that has no float64.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from lowbit.backends.jobs import Column, Inputs, Located, Region, addresses
from lowbit.ir.expr import Buffer, Graph
from lowbit.ir.layout import ceil_div

_WORD = "Q"  # as `addresses` gives them


class Field(IntEnum):
    FIRST_TASK = 0
    STOP_TASK = 1
    BLOCKS = 2
    ROW_LENGTH = 3
    FIRST_ELEMENT = 4
    ROW_GAP = 5
    MATRIX_ROWS = 6
    SCALARS = 7  # the position of the job's first scalar, with the table seen as floats


#: The noise key's place in a changing record.
KEY = 0


class Records(NamedTuple):
    """The place of each buffer's pointer in its record."""

    steady: dict[Buffer, int]
    changing: dict[Buffer, int]

    @staticmethod
    def of(graph: Graph) -> Records:
        written = [buffer for buffer in graph.buffers if buffer in graph.stores]
        others = [buffer for buffer in graph.buffers if buffer not in graph.stores]
        return Records(
            {buffer: i for i, buffer in enumerate(written, len(Field))},
            {buffer: i for i, buffer in enumerate(others, KEY + 1)},
        )

    @property
    def steady_size(self) -> int:
        return len(Field) + len(self.steady)

    @property
    def changing_size(self) -> int:
        return KEY + 1 + len(self.changing)


class Filled(NamedTuple):
    words: array[int]
    #: Scalars that are tensors, by position. They are left at zero: reading one could wait.
    pending: dict[int, torch.Tensor]


class Table:
    """What follows from the jobs' shapes is laid out once, and the rest for each launch.

    Attributes:
        stop_tasks: each job's `Field.STOP_TASK`.
        first_changing: where the changing records start.
    """

    def __init__(
        self,
        graph: Graph,
        regions: Sequence[Region],
        block_size: int,
        task_blocks: int,
        header_size: int = 0,
        splits_bands: bool = False,
    ) -> None:
        self._graph, records = graph, Records.of(graph)
        words, rest = [0] * header_size, [0] * (records.steady_size - Field.SCALARS)
        self.tasks, self.stop_tasks = 0, []
        for region in regions:
            rows, length = rows_of(graph, region)
            blocks = rows * ceil_div(length, block_size)
            layout, tasks = region.layout, ceil_div(blocks, task_blocks)
            if graph.has_bands:
                tasks = layout.matrices * layout.bands * (blocks // rows if splits_bands else 1)
            first, self.tasks = self.tasks, self.tasks + tasks
            self.stop_tasks.append(self.tasks)
            words += (first, self.tasks, blocks, length, region.first_element, region.row_gap)
            words += (layout.matrix_rows, *rest)
        self.first_changing = len(words)
        self.blank = array(_WORD, words + [0] * (len(regions) * records.changing_size))

        def in_steady(place: int) -> slice:
            return slice(header_size + place, self.first_changing, records.steady_size)

        def in_changing(place: int) -> slice:
            return slice(self.first_changing + place, None, records.changing_size)

        # Each of these selects one word for every job.
        self._scalar_starts, self._keys = in_steady(Field.SCALARS), in_changing(KEY)
        self._pointers = [(x.name, in_steady(place)) for x, place in records.steady.items()]
        self._pointers += [(x.name, in_changing(place)) for x, place in records.changing.items()]

    def filled(self, inputs: Inputs) -> Filled:
        graph, words = self._graph, self.blank[:]
        floats_per_word = words.itemsize // graph.float_dtype.itemsize
        first_float, set_size = len(words) * floats_per_word, len(graph.scalars)
        set_starts = [first_float + i * set_size for i in range(len(inputs.scalar_sets))]
        job_starts = list(map(set_starts.__getitem__, inputs.scalar_set_of_job))
        words[self._scalar_starts] = array(_WORD, job_starts)
        words[self._keys] = array(_WORD, inputs.noise_keys)
        for name, places in self._pointers:
            column = inputs.tensors[name]
            words[places] = column.addresses if type(column) is Located else pointers(name, column)

        floats: list[Any] = [x[name] for x in inputs.scalar_sets for name in graph.scalars]
        pending = {}
        if any(issubclass(kind, torch.Tensor) for kind in set(map(type, floats))):
            for i, value in enumerate(floats):
                if isinstance(value, torch.Tensor):
                    pending[first_float + i], floats[i] = value, 0.0
        floats += [0.0] * (-len(floats) % floats_per_word)
        words.frombytes(as_floats(graph, floats).tobytes())
        return Filled(words, pending)


def pointers(name: str, column: Column) -> array[int]:
    """The addresses of a column, for compiled code."""
    if 0 in (found := addresses(column)):
        raise RuntimeError(f"{name!r} has no memory")
    return found


def as_floats(graph: Graph, values: Sequence[float]) -> array[float]:
    """The values, rounded to the dtype that the table holds scalars in."""
    return array("d" if graph.float_dtype == torch.float64 else "f", values)


def rows_of(graph: Graph, region: Region) -> tuple[int, int]:
    """Rows and their length. Without blocks or gaps, one row will do, and has no ragged ends."""
    layout = region.layout
    has_rows = graph.block_size or region.row_gap
    return (layout.rows, layout.row_length) if has_rows else (1, layout.size)
