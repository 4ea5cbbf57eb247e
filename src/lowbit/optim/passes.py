"""The passes that only read, before a step: a rule's first pass, and the gradients' norm."""

from collections.abc import Iterable, Iterator, Sequence

import torch

from lowbit.backends.base import Job, Kernel
from lowbit.expr import Buffer, Graph, Level
from lowbit.rule import TwoPassRule, total

_MOST_BLOCKS = 1 << 18  # in one launch for the norm, unless one tensor has more


def with_first_pass(rule: TwoPassRule, kernel: Kernel, step: Graph, job: Job) -> Job:
    """Complete a job of the `step` graph with what the rule makes of its first pass."""
    graph, tensors = kernel.graph, dict(zip(step.buffers, job.tensors, strict=False))
    for buffer in graph.stores:
        shape = _shape(buffer, graph, job)
        tensors[buffer] = torch.zeros(shape, dtype=buffer.dtype, device=kernel.device)
    kernel.run([job._replace(tensors=[tensors[buffer] for buffer in graph.buffers])])
    found = rule.between({buffer.name: tensors.pop(buffer) for buffer in graph.stores}, job.scalars)
    more = [torch.as_tensor(found[buffer.name]) for buffer in step.buffers[len(job.tensors) :]]
    return job._replace(tensors=[*job.tensors, *more], scalars={**job.scalars, **found})


def gradient_norm(batches: Iterable[tuple[Kernel | None, Sequence[Job]]]) -> torch.Tensor:
    """The L2 norm of the gradients of a step's jobs, given with their kernels for squares."""
    alike: dict[Kernel, list[Job]] = {}
    for kernel, jobs in batches:
        assert kernel is not None
        alike.setdefault(kernel, []).extend(jobs)
    sums = [x for kernel, jobs in alike.items() for x in _sums_of_squares(kernel, jobs)]
    return torch.stack([x.to(sums[0]) for x in sums]).sum().sqrt()


def _sums_of_squares(kernel: Kernel, jobs: Sequence[Job]) -> Iterator[torch.Tensor]:
    *inputs, squares = kernel.graph.buffers
    launch: list[Job] = []
    sizes: list[int] = []
    blocks = 0
    for job in jobs:
        launch.append(job)
        sizes.append(_shape(squares, kernel.graph, job).numel())
        blocks += sizes[-1]
        if blocks >= _MOST_BLOCKS or job is jobs[-1]:
            scratch = torch.zeros(blocks, dtype=squares.dtype, device=kernel.device)
            parts = zip(launch, scratch.split(sizes), strict=True)
            kernel.run([j._replace(tensors=[*j.tensors[-len(inputs) :], out]) for j, out in parts])
            yield total(scratch)
            launch, sizes, blocks = [], [], 0


def _shape(buffer: Buffer, graph: Graph, job: Job) -> torch.Size:
    if buffer.level == Level.ELEMENT:
        return job.tensors[0].shape
    return torch.Size(job.layout.shape_of(buffer.span(graph.block_size)))
