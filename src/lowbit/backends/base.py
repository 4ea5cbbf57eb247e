"""What every back end takes, and the handling of memory that they all share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import torch

from lowbit.backends.atomic import in_turn
from lowbit.backends.tensors import overlapping
from lowbit.ir.expr import WHOLE_TENSOR, Graph
from lowbit.ir.layout import Layout, Piece

Scalars: TypeAlias = Mapping[str, float | torch.Tensor]


class Job(NamedTuple):
    """One parameter's share of a kernel's work.

    The caller vouches for the tensors: one for each of the graph's buffers, of its dtype,
    with the number of values that the layout gives it. A tensor that is not contiguous has the
    layout's own dimensions. One that is may also be its values' bytes. `Kernel.run` checks that
    each is on the right device.

    For the noise, elements are numbered from `first_element`, skipping `row_gap` after each row.
    """

    tensors: Sequence[torch.Tensor]
    layout: Layout
    scalars: Scalars
    noise_key: int
    first_element: int = 0
    row_gap: int = 0


class Inputs(NamedTuple):
    """All that changes from one launch of some jobs to the next."""

    tensors: Sequence[torch.Tensor]  # those of each job in turn
    scalars: Sequence[Scalars]
    noise_keys: Sequence[int]

    @staticmethod
    def of(jobs: Sequence[Job]) -> "Inputs":
        tensors = [tensor for job in jobs for tensor in job.tensors]
        return Inputs(tensors, [job.scalars for job in jobs], [job.noise_key for job in jobs])

    def jobs(self, layouts: Sequence[Layout]) -> list[Job]:
        count = len(self.tensors) // len(layouts)
        return [
            Job(self.tensors[i * count : (i + 1) * count], *rest)
            for i, rest in enumerate(zip(layouts, self.scalars, self.noise_keys, strict=True))
        ]


class Kernel(ABC):
    """A graph, ready to run on one device."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        self.graph = graph
        self.device = device
        #: Where the tensor for each of the graph's buffers has to be.
        self.buffer_devices = [device] * len(graph.buffers)

    @property
    def piece_size(self) -> int:
        """Elements to handle at a time, wherever that takes scratch memory."""
        return 1 << (17 if self.device.type == "cpu" else 22)

    @abstractmethod
    def launch(self, jobs: Sequence[Job]) -> None:
        """Run jobs that are contiguous, not empty, and write to separate memory."""

    def launcher(self, layouts: Sequence[Layout]) -> Callable[[Inputs], None]:
        """`launch`, for a caller that will run whole tensors of these layouts many times."""
        return lambda inputs: self.launch(inputs.jobs(layouts))

    def launch_strided(self, job: Job) -> None:
        self.piece_by_piece(job, lambda piece: self.launch([piece]))

    def takes_at_once(self, job: Job) -> bool:
        """Can it share a launch with others, which then happens for all of them or for none?"""
        return all(map(torch.Tensor.is_contiguous, job.tensors))

    def run(self, jobs: Sequence[Job]) -> None:
        """Run any jobs, in place."""
        actions, direct = [], []
        for job in jobs:
            if not job.layout.size:
                continue
            self._check_devices(job)
            if all(map(torch.Tensor.is_contiguous, job.tensors)):
                direct.append(job)
            else:
                actions.append(partial(self.launch_strided, job))
        shared = overlapping([job.tensors[self.graph.written[0]] for job in direct]) is not None
        launches = [[job] for job in direct] if shared else [direct]
        in_turn(actions + [partial(self.launch, alike) for alike in launches if alike])
        self.mark_written([tensor for job in jobs for tensor in job.tensors])

    def _check_devices(self, job: Job) -> None:
        """A compiled kernel gets bare addresses, and would use another device's as its own."""
        if [tensor.device for tensor in job.tensors] == self.buffer_devices:
            return
        listed = zip(self.graph.buffers, job.tensors, self.buffer_devices, strict=True)
        for buffer, tensor, device in listed:
            if tensor.device != device:
                raise RuntimeError(
                    f"{buffer.name!r} is on {tensor.device}, and its kernel needs it on {device}"
                )

    def mark_written(self, tensors: Sequence[torch.Tensor]) -> None:
        """Autograd cannot see a write through a raw pointer unless it is told."""
        for i in self.graph.written:
            torch.autograd.graph.increment_version(tensors[i :: len(self.graph.buffers)])

    def pieces(self, job: Job) -> Iterator[Piece]:
        size = self.graph.block_size
        unit = 8 if size == WHOLE_TENSOR else size or 1  # whole bytes, at any width
        return job.layout.pieces(self.piece_size, unit)

    def job_for(self, job: Job, piece: Piece) -> Job:
        """A contiguous one, which has a scratch copy of any strided tensor."""
        tensors = []
        for buffer, tensor in zip(self.graph.buffers, job.tensors, strict=True):
            if tensor.is_contiguous():
                entries = job.layout.entries_of(piece, buffer.span(self.graph.block_size))
                tensors.append(tensor.view(-1).view(buffer.dtype)[entries])
            else:
                tensors.append(tensor[piece.where].contiguous())
        skipped = piece.first_element // job.layout.row_length * job.row_gap
        return job._replace(
            tensors=tensors,
            layout=Layout((piece.rows,), (piece.row_length,)),
            first_element=job.first_element + piece.first_element + skipped,
        )

    def piece_by_piece(self, job: Job, work: Callable[[Job], None]) -> None:
        def do(piece: Piece) -> None:
            work(small := self.job_for(job, piece))
            for i in self.graph.written:
                if not job.tensors[i].is_contiguous():
                    job.tensors[i][piece.where].copy_(small.tensors[i])

        in_turn(partial(do, piece) for piece in self.pieces(job))
