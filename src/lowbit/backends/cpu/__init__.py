"""The `cpu` back end: explicit LLVM vectors, compiled for the host through llvmlite.

`tiles` writes the loops over blocks and `vectors` the arithmetic inside them. `tasks` shares
the work of many tensors between `threads`, and `jit` turns it all into machine code.
"""

import ctypes
from collections.abc import Sequence

import torch

from lowbit.backends.base import Job, Kernel
from lowbit.backends.cpu import jit, tasks, threads
from lowbit.expr import Graph


class CpuKernel(Kernel):
    def __init__(self, graph: Graph, device: torch.device, target: jit.Target) -> None:
        super().__init__(graph, device)
        if not target.has_fp16 and any(b.dtype == torch.float16 for b in graph.buffers):
            raise RuntimeError("this processor cannot convert fp16")
        self._engine = jit.load(tasks.write_module(graph, target), target)
        self._work = threads.Worker(self._engine.get_function_address("work"))
        mode_address = self._engine.get_function_address("float_mode")
        self._float_mode = ctypes.CFUNCTYPE(ctypes.c_int64)(mode_address)

    def launch(self, jobs: Sequence[Job]) -> None:
        table = tasks.pack(self.graph, jobs, self._float_mode())
        # Waking a thread costs more than a small step does.
        worthwhile = 1 + sum(job.layout.size for job in jobs) // tasks.TASK_SIZE
        threads.run(self._work, table.buffer_info()[0], worthwhile)


def build(graph: Graph, device: torch.device, width: int) -> Kernel:
    """One kernel serves rows of every width."""
    if device.type != "cpu":
        raise ValueError(f"it runs on the CPU, and this tensor is on {device}")
    return CpuKernel(graph, device, jit.host())
