"""The last resort, for a device on which even torch's operations fail the self-check."""

from collections.abc import Sequence
from functools import partial

import torch

from lowbit.backends.atomic import in_turn
from lowbit.backends.base import Kernel
from lowbit.backends.jobs import Job
from lowbit.backends.whole import torch_kernel
from lowbit.ir.expr import Graph


class HostKernel(Kernel):
    """Copies one job's tensors to the CPU, runs the graph there, and copies the results back."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        super().__init__(graph, device)
        self._on_cpu = torch_kernel(graph, torch.device("cpu"))

    def can_share_launch(self, job: Job) -> bool:
        return False

    def launch(self, jobs: Sequence[Job]) -> None:
        in_turn(partial(self.launch_strided, job) for job in jobs)

    def launch_strided(self, job: Job) -> None:
        copies = {name: job.tensors[name].to("cpu", copy=True) for name in self.buffer_devices}
        self._on_cpu.run([job._replace(tensors=copies)])
        for name in self.graph.written:
            job.tensors[name].copy_(copies[name])
