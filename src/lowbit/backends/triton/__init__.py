"""The `triton` back end: the graph as a GPU kernel. A launch never waits for the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, lru_cache, partial
from itertools import compress
from typing import Any, NamedTuple, TypeAlias

import torch
import triton

from lowbit.backends import kernel_for_variant
from lowbit.backends.base import CompiledKernel, Kernel, Launcher
from lowbit.backends.jobs import Inputs, Region, addresses
from lowbit.backends.table import Table
from lowbit.backends.triton import estimates, trial
from lowbit.backends.triton.device_table import DeviceTable
from lowbit.backends.triton.program import Program, is_interpreted
from lowbit.backends.variants import Variant, quickest_variant, vector_length
from lowbit.ir.expr import Expr, Graph, Level

#: The types of device whose memory a compiled kernel can use.
DEVICE_TYPES = ("cuda", "xpu")

#: It puts a launch's inputs on the device, and returns the function that starts the launch.
_Loader: TypeAlias = Callable[[Inputs], Callable[[], None]]


class _Launch(NamedTuple):
    """The part of a launch that one variant runs."""

    jobs: list[bool]  # for each job, whether it is in this part
    load: _Loader


class TritonKernel(CompiledKernel):
    """One variant. It hands a job that needs a later variant to that one's kernel."""

    def __init__(self, graph: Graph, device: torch.device, width: int, variant: Variant) -> None:
        super().__init__(graph, device)
        self.variant = variant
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
            trial.check_compiles_for(target)
            for_nvidia, warp_size = target.backend == "cuda", target.warp_size
        self._program = program = Program(graph, width, variant, for_nvidia)
        self._keywords = program.constants | program.options(warp_size)
        levels = program.levels or (0.0,)
        self._levels = torch.tensor(levels, dtype=graph.float_dtype, device=device)
        self._alignments = {
            buffer.name: vector_length(graph) * buffer.dtype.itemsize // buffer.span(None) or 1
            for buffer in graph.buffers
            if buffer.level == Level.ELEMENT and buffer.per != "band"
        }

    def launcher(self, regions: Sequence[Region]) -> Launcher:
        program = self._program
        if program.width < min(program.block_size, max(x.layout.row_length for x in regions)):
            raise ValueError(f"this kernel is for rows of at most {program.width}")

        @lru_cache(maxsize=1)
        def launches(unaligned: frozenset[int]) -> list[_Launch]:
            variants = [self._variant_for(x, i in unaligned) for i, x in enumerate(regions)]
            needed = sorted(set(variants))
            return [self._launch_of(x, [y is x for y in variants], regions) for x in needed]

        def launch(inputs: Inputs) -> None:
            needed = launches(self._unaligned_jobs(inputs))
            parts = [inputs] if len(needed) == 1 else [inputs.only(x.jobs) for x in needed]
            with self._on_device():
                # All memory is taken before anything is written.
                runs = [x.load(part) for x, part in zip(needed, parts, strict=True)]
                for run in runs:
                    run()

        return launch

    def inexact_result(self, node: Expr, args: list[torch.Tensor]) -> torch.Tensor | None:
        if node not in self.graph.estimable:
            return None
        return estimates.estimate(_kernel_of_estimates(self.device), node, args)

    def _variant_for(self, region: Region, has_unaligned_address: bool) -> Variant:
        if has_unaligned_address:
            return Variant.UNALIGNED
        return max(self.variant, quickest_variant(self.graph, self._program.width, region))

    def _launch_of(self, variant: Variant, jobs: list[bool], regions: Sequence[Region]) -> _Launch:
        chosen, width = list(compress(regions, jobs)), self._program.width
        is_own = variant is self.variant
        kernel = self if is_own else kernel_for_variant(self.graph, self.device, width, variant)
        if isinstance(kernel, TritonKernel):
            return _Launch(jobs, kernel.loader(chosen))
        fallback = kernel.launcher(chosen)
        return _Launch(jobs, lambda inputs: partial(fallback, inputs))

    def loader(self, regions: Sequence[Region]) -> _Loader:
        """For jobs that its own variant can run."""
        sizes = self._program.block_size, self._program.tile_blocks
        table = Table(self.graph, regions, *sizes, splits_bands=True)
        on_device = DeviceTable(table, self.graph.float_dtype, self.device)

        def load(inputs: Inputs) -> Callable[[], None]:
            on_device.update(inputs)
            return partial(self._run, self.variant, on_device)

        return load

    def _unaligned_jobs(self, inputs: Inputs) -> frozenset[int]:
        found: set[int] = set()
        for name, size in self._alignments.items():
            column = addresses(inputs.tensors[name])
            if math.gcd(size, *column) < size:
                found.update(i for i, address in enumerate(column) if address % size)
        return frozenset(found)

    def _run(self, variant: Variant, on_device: DeviceTable) -> None:
        table = on_device.table
        arguments = on_device.words, on_device.job_of_task, table.first_changing
        self._program.function[(table.tasks,)](*arguments, self._levels, **self._keywords)

    def _on_device(self) -> AbstractContextManager[Any]:
        """Triton launches on the current device's current stream."""
        context: AbstractContextManager[Any]
        if self._is_interpreted:
            import numpy  # the interpreter's arithmetic, which would warn of every NaN

            context = numpy.errstate(all="ignore")
        else:
            context = torch.get_device_module(self.device).device(self.device)
        return context


def build(graph: Graph, device: torch.device, width: int, variant: Variant) -> Kernel:
    return TritonKernel(graph, device, width, variant)


@cache
def _kernel_of_estimates(device: torch.device) -> Kernel:
    return TritonKernel(estimates.GRAPH, device, estimates.WIDTH, Variant.FULL_BLOCKS)
