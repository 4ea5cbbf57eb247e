"""The `cpu` back end: explicit LLVM vectors, compiled for the host through llvmlite.

`tiles` or `short_rows` writes the loops over blocks, and `vectors` the arithmetic inside them.
`tasks` shares the work of many tensors between `threads`, and `jit` turns it into machine code.
"""

import ctypes
from collections.abc import Sequence

import torch

from lowbit.backends.base import ONE_VECTOR, CompiledKernel, Kernel, Launcher
from lowbit.backends.cpu import jit, tasks, threads
from lowbit.backends.jobs import Inputs, Region
from lowbit.backends.variants import Variant
from lowbit.ir.expr import Graph


class CpuKernel(CompiledKernel):
    def __init__(self, graph: Graph, device: torch.device, target: jit.Target, width: int) -> None:
        super().__init__(graph, device)
        self._width, self.only_row_length = width, width if width <= ONE_VECTOR else None
        if not target.has_fp16 and any(b.dtype == torch.float16 for b in graph.buffers):
            raise RuntimeError("this processor cannot convert fp16")
        self._engine = jit.load(tasks.write_module(graph, target, width), target)
        self._work = threads.Worker(self._engine.get_function_address("work"))
        mode_address = self._engine.get_function_address("float_mode")
        self._float_mode = ctypes.CFUNCTYPE(ctypes.c_int64)(mode_address)

    def launcher(self, regions: Sequence[Region]) -> Launcher:
        width, lengths = self._width, {region.layout.row_length for region in regions}
        if self.only_row_length and lengths != {width}:
            raise ValueError(f"this kernel is for rows of {width}, not of {sorted(lengths)}")
        table = tasks.table_for(self.graph, width, regions)
        # Waking a thread costs more than a small step does.
        worthwhile = 1 + sum(region.layout.size for region in regions) // tasks.TASK_SIZE

        def launch(inputs: Inputs) -> None:
            words = tasks.filled(self.graph, table, inputs, self._float_mode())
            threads.run(self._work, words.buffer_info()[0], worthwhile)

        return launch


def build(graph: Graph, device: torch.device, width: int, variant: Variant) -> Kernel:
    """Its kernels run jobs of any variant."""
    if device.type != "cpu":
        raise ValueError(f"it runs on the CPU, and this tensor is on {device}")
    return CpuKernel(graph, device, jit.host(), width)
