"""The `triton` back end: the graph as a GPU kernel. A launch never waits for the device."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import triton

from lowbit.backends import table
from lowbit.backends.base import Job, Kernel
from lowbit.backends.triton.program import Program
from lowbit.ir.expr import Graph, Level


class TritonKernel(Kernel):
    def __init__(self, graph: Graph, device: torch.device, width: int) -> None:
        super().__init__(graph, device)
        self._program = Program(graph, width)
        # Pointers travel inside the table, so Triton cannot see that they are on the wrong side.
        if self._program.is_interpreted:
            if device.type != "cpu":
                raise ValueError(f"TRITON_INTERPRET=1 needs the CPU; this tensor is on {device}")
            warp_size = 32  # any will do
        elif device.type not in ("cuda", "xpu"):
            raise ValueError(f"it needs a GPU, or TRITON_INTERPRET=1; this tensor is on {device}")
        else:
            with self._on_device():
                warp_size = triton.runtime.driver.active.get_current_target().warp_size
        self._options = self._program.options(warp_size)
        levels = self._program.levels or (0.0,)
        self._levels = torch.tensor(levels, dtype=graph.float_dtype, device=device)
        self._alignments = [
            (i, self._program.vector * buffer.dtype.itemsize // buffer.span(None))
            for i, buffer in enumerate(graph.buffers)
            if buffer.level == Level.ELEMENT
        ]

    def launch(self, jobs: Sequence[Job]) -> None:
        variants: dict[bool, list[Job]] = {}
        for job in jobs:
            if self._program.width < min(self._program.block_size, job.layout.row_length):
                raise ValueError(f"this kernel is for rows of at most {self._program.width}")
            variants.setdefault(self._is_aligned(job), []).append(job)
        program = self._program
        with self._on_device():
            launches = []  # all memory is taken before anything is written
            for wide, alike in variants.items():
                packed = table.pack(self.graph, alike, program.block_size, program.tile_blocks)
                arguments = (self._upload(packed), len(alike), self._levels)
                launches.append((program.function[(packed.tasks,)], arguments, wide))
            for launcher, arguments, wide in launches:
                launcher(*arguments, **program.constants(wide), **self._options)

    def _is_aligned(self, job: Job) -> bool:
        if table.rows_of(self.graph, job)[1] % self._program.vector:
            return False
        return not any(job.tensors[i].data_ptr() % size for i, size in self._alignments)

    def _upload(self, packed: table.Table) -> torch.Tensor:
        words = torch.frombuffer(packed.words, dtype=torch.int64)
        if self.device.type != "cpu":
            # From pinned memory the copy only joins the stream, and torch keeps the source alive.
            words = words.pin_memory().to(self.device, non_blocking=True)
        for position, value in packed.pending.items():
            words.view(self.graph.float_dtype)[position].copy_(value.reshape(()))
        return words

    def _on_device(self) -> AbstractContextManager[Any]:
        """Triton launches on the current device's current stream."""
        context: AbstractContextManager[Any]
        if self._program.is_interpreted:
            import numpy  # the interpreter's arithmetic, which would warn of every NaN

            context = numpy.errstate(all="ignore")
        else:
            context = torch.get_device_module(self.device).device(self.device)
        return context


def build(graph: Graph, device: torch.device, width: int) -> Kernel:
    return TritonKernel(graph, device, width)
