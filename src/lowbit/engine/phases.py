"""The phases of a step, which only read, and hand values to later kernels.

Every rank runs the same collectives, because those follow from the order of the sharded
parameters alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from lowbit.engine.batch import Batch
from lowbit.engine.plan import NORM, TOTALS, PhaseName
from lowbit.engine.rule import MATRIX
from lowbit.engine.scalars import updated
from lowbit.engine.work import Work
from lowbit.formats.weights import WEIGHT
from lowbit.sharding import dtensors, matrices

#: What the global phases have found, by their names.
Results: TypeAlias = dict[PhaseName, Any]


class Phase(NamedTuple):
    """A kernel that only reads, and what becomes of its results.

    Attributes:
        name: of its kernel in `Plan.phase_kernels`.
        compute: runs that kernel, and combines its outputs over tensors and ranks.
        hand_on: adds the result to the inputs of later kernels.
    """

    name: PhaseName
    compute: Callable[[Sequence[Work]], Any]
    hand_on: Callable[[Sequence[Work], Any], None]

    def run(self, works: Sequence[Work], known_result: Any = None) -> Any:
        """Run it for those of the works that have its kernel, and return its result."""
        works = [work for work in works if self.name in work.plan.phase_kernels]
        result = self.compute(works) if known_result is None else known_result
        self.hand_on(works, result)
        return result


def phases_of(batches: Sequence[Batch], is_global: bool) -> list[Phase]:
    """In order, the phases that any of them has: those over all parameters, or else the others."""
    names = {name for batch in batches for name in batch.plan.phase_kernels}
    if is_global:
        phases = [Phase(NORM, _norm, _clip), Phase(TOTALS, _totals, _add_scalars_from_totals)]
    else:
        phases = [Phase(MATRIX, _transformed_matrices, _add_matrices)]
        for i in sorted(name for name in names if isinstance(name, int)):
            phases.append(Phase(i, partial(_sums_of_pass, i), partial(_add_means, i)))
    return [phase for phase in phases if phase.name in names]


def _norm(works: Sequence[Work]) -> Tensor:
    """The L2 norm of all the gradients, over all ranks."""
    squares = []
    for work in works:
        own = work.batch.sums_for(NORM).per_tensor(work.inputs)[0][None]
        squares.append(own if work.factors is None else own * work.factors.to(own).square())
    return _over_all(works, squares)[0].sqrt()


def _clip(works: Sequence[Work], norm: Tensor) -> None:
    limit = works[0].todo.limit
    assert limit is not None
    # With no finite limit only the norm is wanted, and one NaN must not spread through it.
    factor = torch.ones_like(norm) if limit == math.inf else (limit / (norm + 1e-6)).clamp(max=1)
    for work in works:
        work.scale_gradients(factor)


def _totals(works: Sequence[Work]) -> dict[str, float]:
    """Those of a `TotalsRule`, over all ranks. This waits for the device, once."""
    sums = _over_all(works, [x.batch.sums_for(TOTALS).per_tensor(x.inputs) for x in works])
    return dict(zip(works[0].plan.phase_kernels[TOTALS].graph.written, sums.tolist(), strict=True))


def _add_scalars_from_totals(works: Sequence[Work], totals: Mapping[str, float]) -> None:
    algorithm, groups = works[0].todo.view.algorithm, works[0].todo.groups
    more = [algorithm.scalars_from_totals(group, totals) for group in groups]
    for work in works:
        inputs, needed = work.inputs, work.plan.needed_scalars
        group_of_set = dict(zip(inputs.scalar_set_of_job, work.todo.group_indices, strict=True))
        sets = [updated(x, more[group_of_set[i]], needed) for i, x in enumerate(inputs.scalar_sets)]
        work.inputs = inputs._replace(scalar_sets=sets)


def _over_all(works: Sequence[Work], per_tensor: Sequence[Any]) -> Tensor:
    """Add up each row of `BlockSums.per_tensor`, over all parameters and ranks."""
    by_sharding: dict[Hashable, tuple[Tensor, list[Tensor]]] = {}
    for work, sums in zip(works, per_tensor, strict=True):
        param = work.todo.params[0]
        by_sharding.setdefault(dtensors.sharding_key(param), (param, []))[1].append(sums.sum(1))
    added = [dtensors.sum_over_parts(_added(sums), param) for param, sums in by_sharding.values()]
    return _added(added)


def _added(values: Sequence[Tensor]) -> Tensor:
    """They may be on several devices."""
    return torch.stack([x.to(values[0]) for x in values]).sum(0) if values[1:] else values[0]


def _sums_of_pass(pass_index: int, works: Sequence[Work]) -> list[list[Tensor]]:
    """For each work, the sums behind that pass's means. All that are cut alike share a collective.

    Ranks can batch differently, as when one of them holds no row of a tensor. So the sums travel
    in the order of their parameters.
    """
    sums = []
    alike: dict[Hashable, tuple[Tensor, dict[int, tuple[Tensor, ...]]]] = {}
    for work in works:
        inputs = work.inputs_for(work.plan.trace.passes[pass_index].graph)
        sums.append(stacks := list(work.batch.sums_for(pass_index).per_tensor(inputs)))
        if sharding := dtensors.sharding_key(param := work.todo.params[0]):
            _, by_position = alike.setdefault(sharding, (param, {}))
            flat = (x.view(len(x), x[0].numel()) for x in stacks)
            by_position.update(zip(work.batch.positions, zip(*flat, strict=True), strict=True))
    for param, by_position in alike.values():
        parts = [part for position in sorted(by_position) for part in by_position[position]]
        added = dtensors.sum_over_parts(torch.cat(parts), param)
        torch._foreach_copy_(parts, added.split(list(map(len, parts))))
    return sums


def _add_means(pass_index: int, works: Sequence[Work], sums: list[list[Tensor]]) -> None:
    for work, own in zip(works, sums, strict=True):
        work.batch.small_values.take_sums(work.known_values, pass_index, own)


def _transformed_matrices(works: Sequence[Work]) -> list[Tensor]:
    """This rank's parts. It is for one parameter, or several with the same `ranks_sharing`."""
    rules: list[Any] = [work.plan.rule for work in works]
    parts = [_matrix_of(work).to(rules[0].matrix_dtype) for work in works]

    def transform(i: int, whole: Tensor) -> Tensor:
        [scalars] = works[i].inputs.scalar_sets
        if whole.dim() == 2:
            whole = rules[i].transform(whole, scalars)
        else:
            for matrix in whole:
                matrix.copy_(rules[i].transform(matrix, scalars))
        return whole

    return matrices.transformed([work.todo.params[0] for work in works], parts, transform)


def _matrix_of(work: Work) -> Tensor:
    """This rank's part of the matrix that a `MatrixRule` is to transform."""
    kernel, [job] = work.plan.phase_kernels[MATRIX], work.jobs()
    shape, dtype = job.tensors[WEIGHT].shape, kernel.graph.float_dtype
    matrix = torch.zeros(shape, dtype=dtype, device=kernel.device)
    kernel.run([job._replace(tensors={**job.tensors, MATRIX: matrix})])
    return matrix


def _add_matrices(works: Sequence[Work], parts: Sequence[Tensor]) -> None:
    for work, part in zip(works, parts, strict=True):
        rule: Any = work.plan.rule
        [scalars] = work.inputs.scalar_sets
        more = rule.scalars_for_shape(*work.plan.shard.whole[-2:], scalars)
        scalars = updated(scalars, more, work.plan.trace.scalars)
        work.inputs = work.inputs._replace(scalar_sets=[scalars]).with_tensors({MATRIX: [part]})
