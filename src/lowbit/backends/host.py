"""The last resort, for a device on which even torch's operations fail the self-check."""

from collections.abc import Sequence
from functools import partial

import torch

from lowbit.backends.atomic import in_turn
from lowbit.backends.base import Job, Kernel
from lowbit.backends.whole import torch_kernel
from lowbit.ir.expr import Graph


class HostKernel(Kernel):
    """Copies one job's tensors to the CPU, runs the graph there, and copies the results back."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        super().__init__(graph, device)
        self._on_cpu = torch_kernel(graph, torch.device("cpu"))

    def takes_at_once(self, job: Job) -> bool:
        return False

    def launch(self, jobs: Sequence[Job]) -> None:
        in_turn(partial(self.launch_strided, job) for job in jobs)

    def launch_strided(self, job: Job) -> None:
        copies = [tensor.to("cpu", copy=True) for tensor in job.tensors]
        self._on_cpu.run([job._replace(tensors=copies)])
        for i in self.graph.written:
            job.tensors[i].copy_(copies[i])
