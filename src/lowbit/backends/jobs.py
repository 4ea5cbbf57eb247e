"""What a kernel is given to work on: one job, or the same for many jobs in columns."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from itertools import compress
from types import MappingProxyType
from typing import NamedTuple, TypeAlias, TypeVar

import torch

from lowbit.ir.layout import Layout

Scalars: TypeAlias = Mapping[str, float | torch.Tensor]
#: Some of a launch's jobs: a run of them, or for each one whether it is chosen.
Choice: TypeAlias = slice | Sequence[bool]
T = TypeVar("T")


class Region(NamedTuple):
    """The shape of a job. For the noise, its elements are numbered from `first_element`, and
    `row_gap` numbers are skipped after each row. Both are zero unless it is a part of a tensor.
    """

    layout: Layout
    first_element: int = 0
    row_gap: int = 0


class Job(NamedTuple):
    """One parameter's share of a kernel's work.

    The caller vouches for the tensors. Under the name of each of the graph's buffers there is
    one of its dtype, with the number of values that the layout gives it; others are ignored. A
    tensor that is not contiguous has the layout's own dimensions. One that is may also be its
    values' bytes. `Kernel.run` checks that each is on the right device.
    """

    tensors: Mapping[str, torch.Tensor]
    layout: Layout
    scalars: Scalars = MappingProxyType({})
    noise_key: int = 0  # only its low 32 bits count
    first_element: int = 0
    row_gap: int = 0

    @property
    def region(self) -> Region:
        return Region(self.layout, self.first_element, self.row_gap)


class Slices:
    """A column of parts of one contiguous tensor. A view for each would take too long to make."""

    def __init__(self, tensor: torch.Tensor, starts: Sequence[int], sizes: Sequence[int]) -> None:
        self._tensor, self._starts, self._sizes = tensor, starts, sizes

    @staticmethod
    def of_each_row(values: torch.Tensor) -> Slices:
        """Of each entry along the first dimension of a contiguous tensor."""
        count = values.shape[0]
        size = values.numel() // count
        return Slices(values, [i * size for i in range(count)], [size] * count)

    @staticmethod
    def repeating(value: torch.Tensor, count: int) -> Slices:
        return Slices(value.reshape(1), [0] * count, [1] * count)

    def __getitem__(self, i: int) -> torch.Tensor:
        return self._tensor.view(-1).narrow(0, self._starts[i], self._sizes[i])

    def only(self, jobs: Choice) -> Slices:
        return Slices(self._tensor, _only(self._starts, jobs), _only(self._sizes, jobs))

    @property
    def addresses(self) -> array[int]:
        first, size = self._tensor.data_ptr(), self._tensor.itemsize
        return array("Q", [first + size * start for start in self._starts])


class Located(list[torch.Tensor]):
    """A column whose addresses have been read and checked already."""

    def __init__(self, tensors: Sequence[torch.Tensor], addresses: array[int]) -> None:
        super().__init__(tensors)
        self.addresses = addresses

    def only(self, jobs: Choice) -> Located:
        return Located(_only(self, jobs), array("Q", _only(self.addresses, jobs)))


#: One buffer's tensor for each job.
Column: TypeAlias = Sequence[torch.Tensor] | Slices


def addresses(column: Column) -> array[int]:
    """They are unsigned, since those on Intel's GPUs have bit 63 set."""
    if isinstance(column, Slices | Located):
        return column.addresses
    return array("Q", list(map(torch.Tensor.data_ptr, column)))


class Inputs(NamedTuple):
    """All that changes from one launch of some jobs to the next."""

    tensors: Mapping[str, Column]  # by the buffer's name
    scalar_sets: Sequence[Scalars]  # many jobs share each of these
    scalar_set_of_job: Sequence[int]
    noise_keys: Sequence[int]

    @staticmethod
    def of(jobs: Sequence[Job]) -> Inputs:
        sets = {id(job.scalars): job.scalars for job in jobs}
        position = {identity: i for i, identity in enumerate(sets)}
        return Inputs(
            {name: [job.tensors[name] for job in jobs] for name in jobs[0].tensors},
            list(sets.values()),
            [position[id(job.scalars)] for job in jobs],
            [job.noise_key for job in jobs],
        )

    def job(self, i: int, region: Region) -> Job:
        tensors = {name: column[i] for name, column in self.tensors.items()}
        scalars = self.scalar_sets[self.scalar_set_of_job[i]]
        return Job(tensors, region.layout, scalars, self.noise_keys[i], *region[1:])

    def jobs(self, regions: Sequence[Region]) -> list[Job]:
        return [self.job(i, region) for i, region in enumerate(regions)]

    def only(self, jobs: Choice) -> Inputs:
        tensors: dict[str, Column] = {
            name: column.only(jobs) if isinstance(column, Slices | Located) else _only(column, jobs)
            for name, column in self.tensors.items()
        }
        sets, keys = _only(self.scalar_set_of_job, jobs), _only(self.noise_keys, jobs)
        return Inputs(tensors, self.scalar_sets, sets, keys)

    def with_tensors(self, more: Mapping[str, Column]) -> Inputs:
        return Inputs({**self.tensors, **more}, *self[1:])


def _only(values: Sequence[T], jobs: Choice) -> Sequence[T]:
    return values[jobs] if isinstance(jobs, slice) else list(compress(values, jobs))
