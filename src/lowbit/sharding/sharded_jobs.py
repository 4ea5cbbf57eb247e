"""Jobs on a shard, which draw the same rounding noise as one process would for those elements."""

from functools import lru_cache

from lowbit.backends.jobs import Job
from lowbit.ir.expr import Graph, Level
from lowbit.sharding.shard import Shard, view_for_run

_runs_of = lru_cache(maxsize=4096)(Shard.runs)


def with_global_indices(graph: Graph, job: Job, shard: Shard, is_complex: bool) -> list[Job]:
    """A job on this rank's part, as jobs that know where their elements lie in the whole tensor."""
    if not shard.cuts:
        return [job]
    names = [x.name for x in graph.buffers if x.level != Level.TENSOR and x.name in job.tensors]
    jobs = []
    for where, layout, first_element, row_gap in _runs_of(shard, is_complex):
        views = {name: view_for_run(job.tensors[name], where, layout) for name in names if where}
        tensors = {**job.tensors, **views} if views else job.tensors
        jobs.append(Job(tensors, layout, job.scalars, job.noise_key, first_element, row_gap))
    return jobs
