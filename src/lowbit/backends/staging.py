"""Run a device's kernel on tensors of which some stay in host memory.

They go through a few buffers on the device, a batch of pieces at a time. While the kernel works
on one batch, the next is copied in and the one before is copied out, each on its own stream.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

from lowbit.backends.atomic import in_turn
from lowbit.backends.base import Kernel
from lowbit.backends.jobs import Job
from lowbit.ir.expr import WHOLE_TENSOR
from lowbit.ir.layout import ceil_div

BATCH_BYTES = 32 << 20
BUFFERS = 3  # one to fill, one to work on, one to drain
_ALIGNMENT = 256  # bytes

_Copies: TypeAlias = list[tuple[torch.Tensor, torch.Tensor]]  # each target, with its source


class Queue:
    """A stream. Work that is put in it runs in order, and perhaps much later."""

    def __init__(self, device: torch.device, current: bool = False) -> None:
        self._module = torch.get_device_module(device)
        self._stream = None  # the CPU does everything at once
        if device.type != "cpu":
            self._stream = (self._module.current_stream if current else self._module.Stream)(device)

    def copy(self, copies: _Copies) -> None:
        with self._module.stream(self._stream):
            for target, source in copies:
                target.copy_(source, non_blocking=True)

    def launch(self, kernel: Kernel, jobs: Sequence[Job]) -> None:
        """Only for the current stream."""
        kernel.launch(jobs)

    def mark(self) -> Any:
        """An event for the end of all that is in it now."""
        return self._stream and self._stream.record_event()

    def wait(self, mark: Any) -> None:
        if self._stream:
            self._stream.wait_event(mark)

    def finish(self) -> None:
        if self._stream:
            self._stream.synchronize()


def has_own_memory(device: torch.device) -> bool:
    """And streams, to reach the host's with."""
    return device.type in ("cuda", "xpu")


class StagedKernel(Kernel):
    """The tensors of the buffers with these names are on the host. A launch waits for its end."""

    def __init__(self, kernel: Kernel, names: Collection[str]) -> None:
        super().__init__(kernel.graph, kernel.device)
        self._kernel = kernel
        self._staged = [name for name in self.buffer_devices if name in names]
        self.buffer_devices |= dict.fromkeys(self._staged, torch.device("cpu"))
        self._queues = Queue(self.device), Queue(self.device)

    @property
    def piece_size(self) -> int:
        if self.graph.block_size == WHOLE_TENSOR:  # its one block cannot be cut
            return WHOLE_TENSOR
        return BATCH_BYTES // 32  # a fraction of a batch, even for fp32 slots

    def can_share_launch(self, job: Job) -> bool:
        return self._kernel.can_share_launch(job)

    def launch(self, jobs: Sequence[Job]) -> None:
        batches = list(self._batches(jobs))
        size = max(sum(map(self._bytes, batch)) for batch in batches)
        count = min(BUFFERS, len(batches))
        buffers = torch.empty(count, size, dtype=torch.uint8, device=self.device)
        (inward, outward), compute = self._queues, Queue(self.device, current=True)
        drained = [compute.mark()] * count  # the allocator's memory may be in use until here

        def pass_through(i: int) -> None:
            staged, copies, results = self._stage(batches[i], buffers[i % count])
            inward.wait(drained[i % count])
            inward.copy(copies)
            compute.wait(inward.mark())
            compute.launch(self._kernel, staged)
            outward.wait(compute.mark())
            outward.copy(results)
            drained[i % count] = outward.mark()

        try:
            in_turn(partial(pass_through, i) for i in range(len(batches)))
        finally:  # the host may read the state next, and the buffers are about to be freed
            inward.finish()
            outward.finish()

    def _batches(self, jobs: Sequence[Job]) -> Iterator[list[Job]]:
        batch: list[Job] = []
        size = 0
        for piece in (self.job_for(job, x) for job in jobs for x in self.pieces(job)):
            if batch and size + self._bytes(piece) > BATCH_BYTES:
                yield batch
                batch, size = [], 0
            batch.append(piece)
            size += self._bytes(piece)
        yield batch

    def _bytes(self, job: Job) -> int:
        return sum(_room(job.tensors[name]) for name in self._staged)

    def _stage(self, batch: list[Job], buffer: torch.Tensor) -> tuple[list[Job], _Copies, _Copies]:
        """The jobs with their tensors in the buffer, and the copies into it and out of it."""
        jobs, copies, results, start = [], [], [], 0
        for job in batch:
            tensors = dict(job.tensors)
            for name in self._staged:
                host = tensors[name]
                tensors[name] = buffer[start : start + host.nbytes].view(host.dtype)
                start += _room(host)
                copies.append((tensors[name], host))
                if name in self.graph.written:
                    results.append((host, tensors[name]))
            jobs.append(job._replace(tensors=tensors))
        return jobs, copies, results


def _room(tensor: torch.Tensor) -> int:
    return ceil_div(tensor.nbytes, _ALIGNMENT) * _ALIGNMENT
