"""The `triton` back end: the graph as a GPU kernel. A launch never waits for the device."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from itertools import compress
from typing import Any

import torch
import triton

from lowbit.backends.base import CompiledKernel, Kernel, Launcher
from lowbit.backends.jobs import Inputs, Region, addresses
from lowbit.backends.table import Table, rows_of
from lowbit.backends.triton.device_table import DeviceTable
from lowbit.backends.triton.program import Program, Variant, is_interpreted
from lowbit.ir.expr import Graph, Level

#: The types of device whose memory a compiled kernel can use.
DEVICE_TYPES = ("cuda", "xpu")


class TritonKernel(CompiledKernel):
    can_skip = True

    def __init__(self, graph: Graph, device: torch.device, width: int) -> None:
        super().__init__(graph, device)
        self._is_interpreted = is_interpreted()
        # Pointers travel inside the table, so Triton cannot see that they are on the wrong side.
        if self._is_interpreted:
            if device.type != "cpu":
                raise ValueError(f"TRITON_INTERPRET=1 needs the CPU; this tensor is on {device}")
            for_nvidia, warp_size = False, 32  # any size will do
        elif device.type not in DEVICE_TYPES:
            raise ValueError(f"it needs a GPU, or TRITON_INTERPRET=1; this tensor is on {device}")
        else:
            with self._on_device():
                target = triton.runtime.driver.active.get_current_target()
            for_nvidia, warp_size = target.backend == "cuda", target.warp_size
        self._program = program = Program(graph, width, for_nvidia)
        self._keywords = {x: program.constants(x) | program.options(warp_size) for x in Variant}
        levels = program.levels or (0.0,)
        self._levels = torch.tensor(levels, dtype=graph.float_dtype, device=device)
        self._never_skip = torch.zeros((), dtype=torch.float32, device=device)
        self._alignments = {
            buffer.name: program.vector * buffer.dtype.itemsize // buffer.span(None) or 1
            for buffer in graph.buffers
            if buffer.level == Level.ELEMENT and buffer.per != "band"
        }

    def launcher(self, regions: Sequence[Region]) -> Launcher:
        program = self._program
        if program.width < min(program.block_size, max(x.layout.row_length for x in regions)):
            raise ValueError(f"this kernel is for rows of at most {program.width}")

        @lru_cache(maxsize=1)
        def launches(unaligned: frozenset[int]) -> list[tuple[Variant, list[bool], DeviceTable]]:
            variants = [self._variant_for(x, i in unaligned) for i, x in enumerate(regions)]
            chosen = {variant: [x is variant for x in variants] for variant in Variant}
            return [
                (x, jobs, self._table(regions, jobs)) for x, jobs in chosen.items() if any(jobs)
            ]

        def launch(inputs: Inputs) -> None:
            needed = launches(self._unaligned_jobs(inputs))
            skip = self._never_skip if inputs.skip is None else inputs.skip.to(self.device)
            with self._on_device():
                for _, jobs, table in needed:  # all memory is taken before anything is written
                    table.update(inputs if len(needed) == 1 else inputs.only(jobs))
                for variant, _, table in needed:
                    self._run(variant, table, skip)

        return launch

    def _variant_for(self, region: Region, has_unaligned_address: bool) -> Variant:
        _, length = rows_of(self.graph, region)
        if has_unaligned_address or length % self._program.vector:
            return Variant.UNALIGNED
        is_full = not region.row_gap and not length % self._program.width
        return Variant.FULL_BLOCKS if is_full and not self.graph.has_matrices else Variant.ALIGNED

    def _unaligned_jobs(self, inputs: Inputs) -> frozenset[int]:
        found: set[int] = set()
        for name, size in self._alignments.items():
            column = addresses(inputs.tensors[name])
            if math.gcd(size, *column) < size:
                found.update(i for i, address in enumerate(column) if address % size)
        return frozenset(found)

    def _table(self, regions: Sequence[Region], chosen: Sequence[bool]) -> DeviceTable:
        sizes = self._program.block_size, self._program.tile_blocks
        table = Table(self.graph, list(compress(regions, chosen)), *sizes, splits_bands=True)
        return DeviceTable(table, self.graph.float_dtype, self.device)

    def _run(self, variant: Variant, on_device: DeviceTable, skip: torch.Tensor) -> None:
        table, function = on_device.table, self._program.functions[variant]
        arguments = on_device.words, on_device.job_of_task, table.first_changing, skip
        function[(table.tasks,)](*arguments, self._levels, **self._keywords[variant])

    def _on_device(self) -> AbstractContextManager[Any]:
        """Triton launches on the current device's current stream."""
        context: AbstractContextManager[Any]
        if self._is_interpreted:
            import numpy  # the interpreter's arithmetic, which would warn of every NaN

            context = numpy.errstate(all="ignore")
        else:
            context = torch.get_device_module(self.device).device(self.device)
        return context


def build(graph: Graph, device: torch.device, width: int) -> Kernel:
    return TritonKernel(graph, device, width)
