"""The `triton` back end: the graph as a GPU kernel. A launch never waits for the device."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from itertools import compress, repeat
from operator import mod, not_
from typing import Any

import torch
import triton

from lowbit.backends import table
from lowbit.backends.base import CompiledKernel, Kernel, Launcher
from lowbit.backends.jobs import Inputs, Region, addresses
from lowbit.backends.triton.program import Program
from lowbit.ir.expr import Graph, Level


class TritonKernel(CompiledKernel):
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
        self._alignments = {
            buffer.name: self._program.vector * buffer.dtype.itemsize // buffer.span(None) or 1
            for buffer in graph.buffers
            if buffer.level == Level.ELEMENT
        }

    def launcher(self, regions: Sequence[Region]) -> Launcher:
        graph, program = self.graph, self._program
        if program.width < min(program.block_size, max(x.layout.row_length for x in regions)):
            raise ValueError(f"this kernel is for rows of at most {program.width}")
        ragged = [table.rows_of(graph, region)[1] % program.vector for region in regions]

        @lru_cache(maxsize=2)
        def outline(chosen: tuple[bool, ...]) -> table.Table:
            alike = list(compress(regions, chosen))
            return table.outline(graph, alike, program.block_size, program.tile_blocks)

        def launch(inputs: Inputs) -> None:
            unaligned = self._unaligned(inputs, ragged)
            with self._on_device():
                launches = []  # all memory is taken before anything is written
                for wide, chosen in ((True, tuple(map(not_, unaligned))), (False, unaligned)):
                    if any(chosen):
                        own = inputs if all(chosen) else inputs.only(chosen)
                        packed = table.filled(graph, outline(chosen), own)
                        arguments = (self._upload(packed), sum(chosen), self._levels)
                        launches.append((program.function[(packed.tasks,)], arguments, wide))
                for function, arguments, wide in launches:
                    function(*arguments, **program.constants(wide), **self._options)

        return launch

    def _unaligned(self, inputs: Inputs, ragged: Sequence[int]) -> tuple[bool, ...]:
        """For each job, whether its rows or its addresses rule out the kernel with wide loads."""
        offsets = [
            map(mod, addresses(inputs.tensors[name]), repeat(size))
            for name, size in self._alignments.items()
        ]
        return tuple(map(any, zip(ragged, *offsets, strict=True)))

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
