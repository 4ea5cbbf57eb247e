"""The phases that only read, and give the update its values: clipping, and rules' first passes.

Every rank runs the same collectives, because those follow from the order of the sharded
parameters alone.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lowbit.backends.jobs import Column, Inputs, Scalars, Slices
from lowbit.engine import matrices
from lowbit.engine.batch import Batch
from lowbit.engine.reader import Found
from lowbit.engine.rule import MATRIX, MatrixRule, TwoPassRule
from lowbit.engine.sums import widest_float
from lowbit.engine.tracing import CLIP, sums_of
from lowbit.formats.base import Per
from lowbit.formats.weights import WEIGHT
from lowbit.ir.expr import Level
from lowbit.state import dtensors


@dataclass
class Work:
    """One batch in one step. Each phase adds to its inputs."""

    batch: Batch
    found: Found
    inputs: Inputs
    #: The new values of slots per row, column or tensor, to be stored with the update.
    small_slots: dict[str, Tensor] = field(default_factory=dict)


def gradient_norm(works: Sequence[Work]) -> Tensor:
    """The L2 norm of all the gradients, over all ranks."""
    squares = [work.batch.gradient_squares.per_tensor(work.inputs) for work in works]
    totals = [own.sum() for work, own in zip(works, squares, strict=True) if not _sharding(work)]
    totals += [sums.sum() for _, _, sums in _over_ranks(works, squares)]
    return torch.stack([total.to(totals[0]) for total in totals]).sum().sqrt()


def clip(works: Sequence[Work], norm: Tensor, limit: float) -> None:
    """Give every update the factor that brings that norm down to the limit."""
    factor = (limit / (norm + 1e-6)).clamp(max=1)
    if limit == math.inf:  # only the norm is wanted, and one NaN must not spread through it
        factor = torch.ones_like(factor)
    for work in works:
        kernel = work.batch.first.plan.kernels.update
        own = factor.to(kernel.graph.float_dtype).to(kernel.device)
        column = Slices.repeating(own, len(work.batch.positions))
        work.inputs = work.inputs.with_tensors({CLIP: column})


def first_passes(works: Sequence[Work]) -> None:
    """Run those of the two-pass rules, and hand what each makes of its sums to its update."""
    works = [work for work in works if work.batch.first.plan.kernels.first_pass]
    if of_matrices := [x for x in works if isinstance(x.batch.first.plan.rule, MatrixRule)]:
        _transform_matrices(of_matrices)
    for work in works:
        plan = work.batch.first.plan
        if plan.steps_alone and not isinstance(plan.rule, MatrixRule):
            _between(work, _sums_of_one(work))
    shared = [work for work in works if not work.batch.first.plan.steps_alone]
    of_batch = [work.batch.first_pass_sums.per_tensor(work.inputs) for work in shared]
    for indices, order, added in _over_ranks(shared, of_batch):
        in_batch_order = torch.empty_like(added).index_copy_(1, order, added)
        parts = in_batch_order.split([len(shared[i].batch.positions) for i in indices], 1)
        for i, part in zip(indices, parts, strict=True):
            of_batch[i] = part.to(of_batch[i])
    for work, sums in zip(shared, of_batch, strict=True):
        kernel = work.batch.first.plan.kernels.first_pass
        assert kernel is not None
        _between(work, dict(zip(kernel.graph.written, sums.unbind(), strict=True)))


def _over_ranks(
    works: Sequence[Work], own: Sequence[Tensor]
) -> Iterator[tuple[list[int], Tensor, Tensor]]:
    """Add up the sums per tensor over all shards, in one collective for all that are cut alike.

    Ranks can batch differently, as when one of them holds no row of a tensor. So the sums travel
    in the order of their parameters.

    Yields:
        The indices of some works, where each result belongs among their sums, and the results.
    """
    alike: dict[Hashable, list[int]] = {}
    for i, work in enumerate(works):
        if sharding := _sharding(work):
            alike.setdefault((sharding, len(own[i])), []).append(i)
    for indices in alike.values():
        sums = torch.cat([own[i].to(own[indices[0]]) for i in indices], 1)
        positions = [works[i].batch.position_tensor.to(sums.device) for i in indices]
        order, param = torch.cat(positions).argsort(), works[indices[0]].found.survey.params[0]
        yield indices, order, dtensors.sum_over_parts(sums[:, order], param)


def _sharding(work: Work) -> Hashable:
    return dtensors.sharding_key(work.found.survey.params[0])


def _first_pass_of_one(work: Work) -> dict[str, Tensor]:
    """This rank's scratch memory, from the first pass of a parameter that steps alone."""
    kernel, [job] = work.batch.first.plan.kernels.first_pass, work.batch.jobs(work.inputs)
    assert kernel is not None
    graph, scratch = kernel.graph, {}
    for buffer in graph.stores:
        per_block = job.layout.shape_of(buffer.span(graph.block_size))
        shape = job.tensors[WEIGHT].shape if buffer.level == Level.ELEMENT else per_block
        scratch[buffer.name] = torch.zeros(shape, dtype=buffer.dtype, device=kernel.device)
    kernel.run([job._replace(tensors={**job.tensors, **scratch})])
    return scratch


def _sums_of_one(work: Work) -> dict[str, Tensor]:
    """The sums of a parameter that steps alone, and its small slots, all whole."""
    plan, [param] = work.batch.first.plan, work.found.survey.params
    assert isinstance(plan.rule, TwoPassRule)
    scratch, small = _first_pass_of_one(work), plan.storage.small_slots
    values = {x: work.found.tensors[x][0].to(plan.kernels.update.device, copy=True) for x in small}
    for name, (_, per) in sums_of(plan.rule, plan.operands).items():
        values[name] = _summed(scratch.pop(name), per, param)
    return values


def _transform_matrices(works: Sequence[Work]) -> None:
    """Of one parameter, or of several that have the same `matrices.ranks_sharing`."""
    rules: list[Any] = [work.batch.first.plan.rule for work in works]
    params = [work.found.survey.params[0] for work in works]
    parts = [_first_pass_of_one(work)[MATRIX].to(rules[0].matrix_dtype) for work in works]

    def transform(i: int, whole: Tensor) -> Tensor:
        result: Tensor = rules[i].between({MATRIX: whole}, works[i].inputs.scalar_sets[0])[MATRIX]
        return result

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


def _summed(scratch: Tensor, per: Per, param: Tensor) -> Tensor:
    """From this rank's values per element, or for a sum per tensor from those per block."""
    if per is Per.ELEMENT:
        return dtensors.gather(scratch, param)
    wide = widest_float(scratch.device)
    if per is Per.TENSOR:
        return dtensors.sum_over_parts(scratch.sum(dtype=wide).reshape(1), param)
    dims = per.summed_dims(param.dim())
    own = scratch.sum(dims, keepdim=True, dtype=wide) if dims else scratch.to(wide)
    return dtensors.sum_over_parts(dtensors.shard_of(param).in_zeros(own, dims), param)


def _between(work: Work, values: dict[str, Tensor]) -> None:
    plan, inputs, param = work.batch.first.plan, work.inputs, work.found.survey.params[0]
    kernel, rule = plan.kernels.update, plan.rule
    assert isinstance(rule, TwoPassRule)
    sets = inputs.scalar_sets
    results = rule.between(values, sets[0] if len(sets) == 1 else _ScalarsOfEach(inputs, param))

    def tensor(name: str) -> Tensor:
        if not isinstance(found := results.get(name), Tensor):
            raise TypeError(f"{type(rule).__name__}.between must give {name!r} as a tensor")
        return found

    columns: dict[str, Column] = {}
    for buffer in kernel.graph.buffers:
        if buffer.name in plan.storage.small_slots or buffer.name not in inputs.tensors:
            found = tensor(buffer.name).to(buffer.dtype)
            if buffer.level == Level.TENSOR:
                for_each = found.expand(len(work.batch.positions)).contiguous()
                columns[buffer.name] = Slices.of_each_value(for_each)
            else:
                columns[buffer.name] = [dtensors.part_of(found.expand(param.shape), param)]
    for name in plan.storage.small_slots:
        stored = inputs.tensors[name][0]
        work.small_slots[name] = tensor(name).expand(stored.shape).to(stored)
    if numbers := {name: results[name] for name in kernel.graph.scalars if name in results}:
        inputs = inputs._replace(scalar_sets=[{**scalars, **numbers} for scalars in sets])
    work.inputs = inputs.with_tensors(columns)


class _ScalarsOfEach(Mapping[str, Tensor]):
    """Scalars that differ within a batch, each as a vector with an entry for every parameter."""

    def __init__(self, inputs: Inputs, like: Tensor) -> None:
        self._sets: Sequence[Scalars] = inputs.scalar_sets
        self._set_of_job, self._device = inputs.scalar_set_of_job, like.device

    def __getitem__(self, name: str) -> Tensor:
        dtype, device = widest_float(self._device), self._device
        zero = torch.zeros((), dtype=dtype, device=device)  # copying a float there would wait
        values = [zero + scalars[name] for scalars in self._sets]
        return torch.stack([values[i].reshape(()) for i in self._set_of_job])

    def __iter__(self) -> Iterator[str]:
        return iter(self._sets[0])

    def __len__(self) -> int:
        return len(self._sets[0])
