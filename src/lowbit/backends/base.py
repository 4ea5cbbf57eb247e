"""What every back end's kernel can do, and the handling of memory that they all share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

import torch

from lowbit.backends.atomic import in_turn
from lowbit.backends.jobs import Inputs, Job, Region
from lowbit.backends.tensors import overlapping
from lowbit.backends.variants import Variant
from lowbit.ir.expr import WHOLE_TENSOR, Expr, Graph
from lowbit.ir.layout import Piece

Launcher: TypeAlias = Callable[[Inputs], None]
#: On the CPU, each row length up to this has a kernel with one lane per row. Longer rows gain
#: nothing by that. Rows of one vector, which LoRA often has, have a kernel of their own too.
SHORT_ROW, ONE_VECTOR = 12, 16


class Kernel(ABC):
    """A graph, ready to run on one device."""

    #: If it can run rows of one length only, that length.
    only_row_length: int | None = None
    #: The jobs that its own code is for, and that its self-check tries.
    variant = Variant.UNALIGNED

    def __init__(self, graph: Graph, device: torch.device) -> None:
        self.graph = graph
        self.device = device
        #: Where the tensor for each of the graph's buffers has to be, by the buffer's name.
        self.buffer_devices = {buffer.name: device for buffer in graph.buffers}

    @property
    def piece_size(self) -> int:
        """Elements to handle at a time, wherever that takes scratch memory."""
        return 1 << (17 if self.device.type == "cpu" else 22)

    @abstractmethod
    def launch(self, jobs: Sequence[Job]) -> None:
        """Run jobs that are contiguous, not empty, and write to separate memory."""

    def launcher(self, regions: Sequence[Region]) -> Launcher:
        """`launch`, for a caller that will run jobs of these shapes many times."""
        return lambda inputs: self.launch(inputs.jobs(regions))

    def inexact_result(self, node: Expr, args: list[torch.Tensor]) -> torch.Tensor | None:
        """What it computes for that node, if the last bits of that are up to the device."""
        return None

    def launch_strided(self, job: Job) -> None:
        self.piece_by_piece(job, lambda piece: self.launch([piece]))

    def can_share_launch(self, job: Job) -> bool:
        """A shared launch needs no scratch memory, so it happens for all its jobs or for none."""
        return _is_contiguous(job)

    def run(self, jobs: Sequence[Job]) -> None:
        """Run any jobs, in place."""
        jobs = [self._with_own_tensors(job) for job in jobs if job.layout.size]
        contiguous = list(filter(_is_contiguous, jobs))
        actions = [partial(self.launch_strided, job) for job in jobs if not _is_contiguous(job)]
        shared = overlapping([job.tensors[self.graph.written[0]] for job in contiguous])
        launches = [[job] for job in contiguous] if shared else [contiguous]
        in_turn(actions + [partial(self.launch, alike) for alike in launches if alike])
        # Autograd cannot see a write through a raw pointer unless it is told.
        written = [job.tensors[name] for job in jobs for name in self.graph.written]
        torch.autograd.graph.increment_version(written)

    def _with_own_tensors(self, job: Job) -> Job:
        """The job with this graph's tensors alone.

        A compiled kernel gets bare addresses, and would use another device's as its own.
        """
        for name, device in self.buffer_devices.items():
            if (found := job.tensors[name].device) != device:
                raise RuntimeError(f"{name!r} is on {found}, and its kernel needs it on {device}")
        return job._replace(tensors={name: job.tensors[name] for name in self.buffer_devices})

    def pieces(self, job: Job) -> Iterator[Piece]:
        size = self.graph.block_size
        unit = 8 if size == WHOLE_TENSOR else size or 1  # whole bytes, at any width
        return job.layout.pieces(self.piece_size, unit, self.graph.has_bands)

    def job_for(self, job: Job, piece: Piece) -> Job:
        """A contiguous job for that piece, which has a scratch copy of any strided tensor."""
        tensors = {}
        for buffer in self.graph.buffers:
            tensor = job.tensors[buffer.name]
            if tensor.is_contiguous():
                entries = job.layout.entries_of(piece, buffer, self.graph.block_size)
                tensors[buffer.name] = tensor.view(-1).view(buffer.dtype)[entries]
            else:
                tensors[buffer.name] = tensor[piece.where].contiguous()
        skipped = piece.first_element // job.layout.row_length * job.row_gap
        return job._replace(
            tensors=tensors,
            layout=job.layout.of_piece(piece),
            first_element=job.first_element + piece.first_element + skipped,
        )

    def piece_by_piece(self, job: Job, work: Callable[[Job], None]) -> None:
        def do(piece: Piece) -> None:
            work(small := self.job_for(job, piece))
            for name in self.graph.written:
                if not job.tensors[name].is_contiguous():
                    job.tensors[name][piece.where].copy_(small.tensors[name])

        in_turn(partial(do, piece) for piece in self.pieces(job))


class CompiledKernel(Kernel):
    """A kernel that serves all the jobs of a launch at once, through a `table`."""

    @abstractmethod
    def launcher(self, regions: Sequence[Region]) -> Launcher:
        """Lay out the table, so that a launch has only to fill in addresses and scalars."""

    def launch(self, jobs: Sequence[Job]) -> None:
        self.launcher([job.region for job in jobs])(Inputs.of(jobs))


def _is_contiguous(job: Job) -> bool:
    return all(map(torch.Tensor.is_contiguous, job.tensors.values()))
