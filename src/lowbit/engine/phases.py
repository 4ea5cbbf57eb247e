"""The phases that only read, and give the update its values: clipping, totals and rules' passes.

Every rank runs the same collectives, because those follow from the order of the sharded
parameters alone.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lowbit.backends.jobs import Inputs, Slices
from lowbit.engine import matrices
from lowbit.engine.batch import Batch
from lowbit.engine.reader import Found
from lowbit.engine.rule import MATRIX
from lowbit.engine.small_values import SmallValues
from lowbit.engine.tracing import CLIP
from lowbit.formats.weights import WEIGHT
from lowbit.state import dtensors


@dataclass
class Work:
    """One batch in one step. Each phase adds to its inputs."""

    batch: Batch
    found: Found
    inputs: Inputs
    #: The new values of slots per row, column or tensor, to be stored with the update.
    small_slots: Mapping[str, Tensor] = field(default_factory=dict)


def gradient_norm(works: Sequence[Work], scale: Tensor | None = None) -> Tensor:
    """The L2 norm of all the gradients, over all ranks, once they are divided by any scale."""
    squares = [work.batch.gradient_squares.per_tensor(work.inputs) for work in works]
    norm = _over_all(works, squares)[0].sqrt()
    return norm if scale is None else norm / scale.to(norm.device)


def totals(works: Sequence[Work]) -> dict[str, float]:
    """Those of a `TotalsRule`, over all ranks. This waits for the device, once."""
    kernel = works[0].batch.first.plan.kernels.totals
    assert kernel is not None
    sums = _over_all(works, [work.batch.totals.per_tensor(work.inputs) for work in works])
    return dict(zip(kernel.graph.written, sums.tolist(), strict=True))


def _over_all(works: Sequence[Work], per_tensor: Sequence[Tensor]) -> Tensor:
    """Add up each row of `BlockSums.per_tensor`, over all parameters and ranks."""
    by_sharding: dict[Hashable, tuple[Tensor, list[Tensor]]] = {}
    for work, sums in zip(works, per_tensor, strict=True):
        param = work.found.survey.params[0]
        by_sharding.setdefault(_sharding(work), (param, []))[1].append(sums.sum(1))
    added = [dtensors.sum_over_parts(_added(sums), param) for param, sums in by_sharding.values()]
    return _added(added)


def _added(values: Sequence[Tensor]) -> Tensor:
    """They may be on several devices."""
    return torch.stack([x.to(values[0]) for x in values]).sum(0) if values[1:] else values[0]


def clip(works: Sequence[Work], norm: Tensor, limit: float, scale: Tensor | None) -> None:
    """Give every update the factor that brings that norm down to the limit, and unscales."""
    factor = (limit / (norm + 1e-6)).clamp(max=1)
    if limit == math.inf:  # only the norm is wanted, and one NaN must not spread through it
        factor = torch.ones_like(factor)
    if scale is not None:
        factor = factor / scale.to(factor.device)
    for work in works:
        kernel = work.batch.first.plan.kernels.update
        own = factor.to(kernel.graph.float_dtype).to(kernel.device)
        column = Slices.repeating(own, len(work.batch.positions))
        work.inputs = work.inputs.with_tensors({CLIP: column})


def run_passes(works: Sequence[Work]) -> None:
    """Compute all that the rules need beside single elements, and hand it to their updates."""
    if of_matrices := [x for x in works if x.batch.first.plan.kernels.matrix]:
        _transform_matrices(of_matrices)
    works = [work for work in works if work.batch.first.plan.trace.has_small_values]
    values = [SmallValues(work.batch, work.inputs) for work in works]
    counts = [len(work.batch.first.plan.trace.passes) for work in works]
    for number in range(max(counts, default=0)):
        running = [i for i, count in enumerate(counts) if number < count]
        sums = [values[i].own_sums(number) for i in running]
        _add_over_ranks([works[i] for i in running], sums)
        for i, own in zip(running, sums, strict=True):
            values[i].take_sums(number, own)
    for work, small in zip(works, values, strict=True):
        work.inputs = small.inputs_for(work.batch.first.plan.trace.update)
        work.small_slots = small.new_slots()


def _add_over_ranks(works: Sequence[Work], sums: Sequence[list[Tensor]]) -> None:
    """Add the other shards' sums to these, in one collective for all that are cut alike.

    Ranks can batch differently, as when one of them holds no row of a tensor. So the sums travel
    in the order of their parameters.
    """
    alike: dict[Hashable, tuple[Tensor, dict[int, tuple[Tensor, ...]]]] = {}
    for work, stacks in zip(works, sums, strict=True):
        if sharding := _sharding(work):
            _, by_position = alike.setdefault(sharding, (work.found.survey.params[0], {}))
            flat = (x.view(len(x), x[0].numel()) for x in stacks)
            by_position.update(zip(work.batch.positions, zip(*flat, strict=True), strict=True))
    for param, by_position in alike.values():
        parts = [part for position in sorted(by_position) for part in by_position[position]]
        added = dtensors.sum_over_parts(torch.cat(parts), param)
        torch._foreach_copy_(parts, added.split(list(map(len, parts))))


def _sharding(work: Work) -> Hashable:
    return dtensors.sharding_key(work.found.survey.params[0])


def _matrix_of(work: Work) -> Tensor:
    """This rank's part of the matrix that a `MatrixRule` is to transform."""
    kernel, [job] = work.batch.first.plan.kernels.matrix, work.batch.jobs(work.inputs)
    assert kernel is not None
    shape, dtype = job.tensors[WEIGHT].shape, kernel.graph.float_dtype
    matrix = torch.zeros(shape, dtype=dtype, device=kernel.device)
    kernel.run([job._replace(tensors={**job.tensors, MATRIX: matrix})])
    return matrix


def _transform_matrices(works: Sequence[Work]) -> None:
    """Of one parameter, or of several that have the same `matrices.ranks_sharing`."""
    rules: list[Any] = [work.batch.first.plan.rule for work in works]
    params = [work.found.survey.params[0] for work in works]
    parts = [_matrix_of(work).to(rules[0].matrix_dtype) for work in works]

    def transform(i: int, whole: Tensor) -> Tensor:
        [scalars] = works[i].inputs.scalar_sets
        if whole.dim() == 2:
            whole = rules[i].transform(whole, scalars)
        else:
            for matrix in whole:
                matrix.copy_(rules[i].transform(matrix, scalars))
        return whole

    if ranks := matrices.ranks_sharing(params[0]):
        parts = matrices.transformed_by_owners(ranks, params, parts, transform)
    elif matrices.has_whole_matrices(params[0]):
        parts = [transform(0, parts[0])]
    else:
        parts = [dtensors.part_of(transform(0, dtensors.gather(parts[0], params[0])), params[0])]
    for work, rule, param, part in zip(works, rules, params, parts, strict=True):
        [scalars] = work.inputs.scalar_sets
        scalars = {**scalars, **rule.scalars_for_shape(*param.shape[-2:], scalars)}
        work.inputs = work.inputs._replace(scalar_sets=[scalars]).with_tensors({MATRIX: [part]})
