"""The passes that only read, before a step: a rule's first pass, and the gradients' norm."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import cache

import torch

from lowbit.backends.base import Job, Kernel
from lowbit.engine.rule import TwoPassRule
from lowbit.ir.expr import Buffer, Graph, Level
from lowbit.state import dtensors

_MOST_BLOCKS = 1 << 18  # in one launch for the norm, unless one tensor has more


def with_first_pass(
    rule: TwoPassRule, kernel: Kernel, step: Graph, job: Job, param: torch.Tensor
) -> Job:
    """Complete a job of the `step` graph with what the rule makes of its first pass."""
    graph, tensors = kernel.graph, dict(zip(step.buffers, job.tensors, strict=False))
    for buffer in graph.stores:
        shape = _shape(buffer, graph, job)
        tensors[buffer] = torch.zeros(shape, dtype=buffer.dtype, device=kernel.device)
    kernel.run([job._replace(tensors=[tensors[buffer] for buffer in graph.buffers])])
    found = rule.between(
        _of_all_ranks({b: tensors.pop(b) for b in graph.stores}, param), job.scalars
    )
    more = []
    for buffer in step.buffers[len(job.tensors) :]:
        values = found[buffer.name]
        if not isinstance(values, torch.Tensor):
            raise TypeError(f"{type(rule).__name__}.between must give {buffer.name!r} as a tensor")
        more.append(dtensors.part_of(values, param))
    return job._replace(tensors=[*job.tensors, *more], scalars={**job.scalars, **found})


def _of_all_ranks(
    scratch: dict[Buffer, torch.Tensor], param: torch.Tensor
) -> dict[str, torch.Tensor]:
    sums = {b.name: _total(x) for b, x in scratch.items() if b.level == Level.BLOCK}
    if sums:
        summed = dtensors.sum_over_parts(torch.stack(list(sums.values())), param)
        sums = dict(zip(sums, summed, strict=True))
    return sums | {
        b.name: dtensors.gather(x, param) for b, x in scratch.items() if b.name not in sums
    }


def gradient_norm(gradients: Iterable[tuple[Kernel | None, Job, torch.Tensor]]) -> torch.Tensor:
    """The L2 norm over all ranks, from each parameter's job and its kernel for squares."""
    # All ranks list the parameters alike, so they reduce in the same order.
    alike: dict[Hashable, tuple[torch.Tensor, dict[Kernel, list[Job]]]] = {}
    for kernel, job, param in gradients:
        assert kernel is not None
        alike.setdefault(dtensors.sharers(param), (param, {}))[1].setdefault(kernel, []).append(job)
    sums = []
    for param, launches in alike.values():
        own = [x for kernel, jobs in launches.items() for x in _sums_of_squares(kernel, jobs)]
        sums.append(dtensors.sum_over_parts(_added(own), param))
    return _added(sums).sqrt()


def _added(values: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.stack([x.to(values[0]) for x in values]).sum()


def _total(values: torch.Tensor) -> torch.Tensor:
    """The sum, in float64 if the device has that.

    Rounded to fp32, it then does not show how threads or ranks shared the work.
    """
    return values.sum(dtype=torch.float64 if _has_float64(values.device) else None)


@cache
def _has_float64(device: torch.device) -> bool:
    if device.type == "xpu":
        return bool(torch.xpu.get_device_properties(device).has_fp64)
    return device.type != "mps"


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
            yield _total(scratch)
            launch, sizes, blocks = [], [], 0


def _shape(buffer: Buffer, graph: Graph, job: Job) -> torch.Size:
    if buffer.level == Level.ELEMENT:
        return job.tensors[0].shape
    return torch.Size(job.layout.shape_of(buffer.span(graph.block_size)))
