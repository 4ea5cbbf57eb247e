"""Jobs on a shard, which draw the same rounding noise as one process would for those elements."""

from functools import lru_cache

import torch

from lowbit.backends.jobs import Job
from lowbit.ir.expr import Graph, Level
from lowbit.state.dtensors import is_dtensor, shard_of
from lowbit.state.shard import Shard, view_for_run

_runs_of = lru_cache(maxsize=4096)(Shard.runs)


def with_global_indices(graph: Graph, job: Job, param: torch.Tensor) -> list[Job]:
    """A job on this rank's part, as jobs that know where their elements lie in the whole tensor."""
    if not is_dtensor(param):
        return [job]
    names = [x.name for x in graph.buffers if x.level != Level.TENSOR and x.name in job.tensors]
    jobs = []
    for where, layout, first_element, row_gap in _runs_of(shard_of(param), param.is_complex()):
        views = {name: view_for_run(job.tensors[name], where, layout) for name in names if where}
        tensors = {**job.tensors, **views} if views else job.tensors
        jobs.append(Job(tensors, layout, job.scalars, job.noise_key, first_element, row_gap))
    return jobs
