"""The `cpu` back end: explicit LLVM vectors, compiled for the host through llvmlite.

`tiles` writes the loops over blocks and `vectors` the arithmetic inside them. `tasks` shares
the work of many tensors between `threads`, and `jit` turns it all into machine code.
"""

import ctypes
from collections.abc import Callable, Sequence

import torch

from lowbit.backends.base import Inputs, Job, Kernel
from lowbit.backends.cpu import jit, tasks, threads
from lowbit.ir.expr import Graph
from lowbit.ir.layout import Layout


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
        self._launcher_for(jobs)(Inputs.of(jobs))

    def launcher(self, layouts: Sequence[Layout]) -> Callable[[Inputs], None]:
        return self._launcher_for([Job((), layout, {}, 0) for layout in layouts])

    def _launcher_for(self, jobs: Sequence[Job]) -> Callable[[Inputs], None]:
        blank = tasks.outline(self.graph, jobs)
        # Waking a thread costs more than a small step does.
        worthwhile = 1 + sum(job.layout.size for job in jobs) // tasks.TASK_SIZE

        def launch(inputs: Inputs) -> None:
            table = tasks.filled(self.graph, blank, inputs, self._float_mode())
            threads.run(self._work, table.buffer_info()[0], worthwhile)

        return launch


def build(graph: Graph, device: torch.device, width: int) -> Kernel:
    """One kernel serves rows of every width."""
    if device.type != "cpu":
        raise ValueError(f"it runs on the CPU, and this tensor is on {device}")
    return CpuKernel(graph, device, jit.host())
