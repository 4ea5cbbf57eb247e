"""Sharing out the work on sharded matrices, so that each is transformed on one rank only.

As many matrices as there are ranks go at a time. Each rank gets all the parts of one, transforms
it, and sends the parts of the result back. So a rank still holds one whole matrix at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lowbit.sharding import dtensors
from lowbit.sharding.shard import Shard


class Ranks(NamedTuple):
    """Those along one dimension of a device mesh."""

    mesh: Any
    dim: int

    @property
    def size(self) -> int:
        return int(self.mesh.size(self.dim))


def _has_whole_matrices(param: Tensor) -> bool:
    """Is it whole, or a stack of matrices that is cut only between them?"""
    return all(cut.dim < param.dim() - 2 for cut in dtensors.shard_of(param).cuts)


def ranks_sharing(param: Any) -> Ranks | None:
    """The ranks between which the parameter's matrices are cut, if that is one simple cut."""
    cuts = dtensors.shard_of(param).cuts
    if len(cuts) != 1 or cuts[0].sections != 1 or _has_whole_matrices(param):
        return None
    mesh, placements = param.device_mesh, enumerate(param.placements)
    [dim] = [i for i, x in placements if not x.is_replicate() and mesh.size(i) > 1]
    return Ranks(mesh, dim)


def transformed(
    params: Sequence[Tensor], parts: Sequence[Tensor], transform: Callable[[int, Tensor], Tensor]
) -> list[Tensor]:
    """This rank's part of `transform(i, whole)`, for the ith of the matrices with these parts.

    They are of one parameter, or of several that have the same `ranks_sharing`.
    """
    if ranks := ranks_sharing(params[0]):
        return _transformed_by_owners(ranks, params, parts, transform)
    [param], [part] = params, parts
    if _has_whole_matrices(param):
        return [transform(0, part)]
    return [dtensors.part_of(transform(0, dtensors.gather(part, param)), param)]


def _transformed_by_owners(
    ranks: Ranks,
    params: Sequence[Tensor],
    parts: Sequence[Tensor],
    transform: Callable[[int, Tensor], Tensor],
) -> list[Tensor]:
    """Rank i calls `transform(i, whole)` on the ith matrix. Every rank gets its parts back.

    There are at most as many as ranks, and the results have the same dtype and shapes.
    """
    rank, group = ranks.mesh.get_local_rank(ranks.dim), ranks.mesh.get_group(ranks.dim)
    dtype, device = parts[0].dtype, torch.device(ranks.mesh.device_type)

    def exchange(outgoing: Sequence[Tensor], incoming: Sequence[tuple[int, ...]]) -> list[Tensor]:
        """One tensor to and from each of the first ranks. They travel as bytes."""
        sent = [x.to(device).flatten() for x in outgoing]
        sizes = [math.prod(shape) for shape in incoming]
        source = torch.cat(sent) if sent else torch.empty(0, dtype=dtype, device=device)
        target = torch.empty(sum(sizes), dtype=dtype, device=device)
        from_each, to_each = (
            [count * dtype.itemsize for count in counts] + [0] * (ranks.size - len(counts))
            for counts in (sizes, [len(x) for x in sent])
        )
        as_bytes = target.view(torch.uint8), source.view(torch.uint8)
        dist.all_to_all_single(*as_bytes, from_each, to_each, group)
        return [x.view(shape) for x, shape in zip(target.split(sizes), incoming, strict=True)]

    pieces: Sequence[Tensor] = ()
    if rank < len(params):
        shard = dtensors.shard_of(params[rank])
        [cut] = shard.cuts
        shapes = [Shard(shard.whole, (cut._replace(position=i),)).shape for i in range(cut.parts)]
        whole = torch.cat(exchange(parts, shapes), cut.dim)
        pieces = transform(rank, whole).split([shape[cut.dim] for shape in shapes], cut.dim)
    else:
        exchange(parts, [(0,)])
    results = exchange(pieces, [part.shape for part in parts])
    return [result.to(part.device) for result, part in zip(results, parts, strict=True)]
