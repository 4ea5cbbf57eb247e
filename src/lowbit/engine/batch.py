"""Parameters that share their launches."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import cached_property
from itertools import repeat
from operator import add, sub

import torch
from torch import Tensor

from lowbit.backends.base import Kernel, Launcher
from lowbit.backends.jobs import Inputs, Job, Region, Scalars
from lowbit.backends.tensors import ints_on
from lowbit.engine import feedback_scalars
from lowbit.engine.groups import Distinct, ScalarSets, StepGroups
from lowbit.engine.preparation import Prepared
from lowbit.engine.reader import Found, Reader
from lowbit.engine.sharded_jobs import with_global_indices
from lowbit.engine.sums import BlockSums, MatrixSums, widest_float
from lowbit.engine.survey import Survey
from lowbit.formats.weights import WEIGHT
from lowbit.ir.layout import real_view


class Batch:
    """Parameters with the same kernels. One that cannot share a launch is a batch by itself.

    Attributes:
        positions: of its parameters in the survey.
        plans: those of its parameters.
        first: what is prepared for its first parameter. All but the shapes hold for the others.
    """

    def __init__(self, members: Mapping[int, Prepared], groups: StepGroups) -> None:
        self.positions, self._members = list(members), list(members.values())
        self.first = self._members[0]
        self.plans = [x.plan for x in self._members]
        self._reader = Reader(self._members)
        self._group_indices = list(map(groups.index_of_param.__getitem__, self.positions))
        self._first_noise_keys = [x.first_noise_key for x in self._members]
        self._by_step_differences: tuple[list[int], Distinct] = [], Distinct.of([])

    @property
    def can_skip(self) -> bool:
        """Never for DTensors: a rank that skips on the host would miss the others' collectives."""
        first = self.first
        shares_launch = first.region is not None and not first.dtensor_descriptions
        is_all_in_kernel = not first.plan.trace.small_slots and not first.plan.trace.feedback
        return shares_launch and is_all_in_kernel and first.plan.kernels.update.can_skip

    def read(self, everything: Survey) -> Found | None:
        """Its tensors, or None unless all is as it was when its parameters were prepared."""
        return self._reader.read(everything.only(self.positions))

    def read_unchecked(self, everything: Survey) -> Found:
        """Its tensors, straight after its parameters have been prepared."""
        return self._reader.read_unchecked(everything.only(self.positions))

    def inputs(self, found: Found, scalars: ScalarSets, skip: Tensor | None) -> Inputs:
        """What its kernels get in this step, before the values from any earlier phase."""
        steps, groups, tensors = found.steps, self._group_indices, found.tensors
        job_of_set, set_of_job = self._scalar_sharing(steps)
        is_new, needed = self.first.has_new_slot, self._needed_scalars
        sets = [scalars.get(groups[i], steps[i], is_new, needed) for i in job_of_set]
        if self.first.plan.storage.dtype.is_complex:
            tensors = {name: list(map(real_view, column)) for name, column in tensors.items()}
        noise_keys = list(map(add, self._first_noise_keys, steps))
        inputs = Inputs(tensors, sets, set_of_job, noise_keys, skip)
        if momentum := self.first.plan.trace.feedback:
            return feedback_scalars.with_feedback(inputs, momentum, steps, found.survey.states)
        return inputs

    def _scalar_sharing(self, steps: list[int]) -> Distinct:
        """Parameters share their scalars if they have the same group and the same step number."""
        differences = list(map(sub, steps, repeat(steps[0])))
        if differences != self._by_step_differences[0]:
            pairs = list(zip(self._group_indices, steps, strict=True))
            self._by_step_differences = differences, Distinct.of(pairs)
        return self._by_step_differences[1]

    def with_scalars(self, inputs: Inputs, of_groups: Sequence[Scalars]) -> Inputs:
        """The same inputs, in which each group's scalars have these added."""
        examples = self._by_step_differences[1].positions
        more = (of_groups[self._group_indices[i]] for i in examples)
        sets = [{**old, **new} for old, new in zip(inputs.scalar_sets, more, strict=True)]
        return inputs._replace(scalar_sets=sets)

    def jobs(self, inputs: Inputs) -> list[Job]:
        """One for each parameter, on all of this rank's part."""
        return inputs.jobs([Region(plan.layout) for plan in self.plans])

    def update(self, found: Found, inputs: Inputs) -> None:
        """Write the weights and the state, and count the step."""
        params = found.survey.params
        if self.first.region:
            self._launch_update(inputs)
            # Autograd cannot see a write through a raw pointer unless it is told.
            torch.autograd.graph.increment_version(found.tensors[WEIGHT])
        else:
            kernel, [job] = self.first.plan.kernels.update, self.jobs(inputs)
            kernel.run(with_global_indices(kernel.graph, job, params[0]))
        if self.first.dtensor_descriptions or self.first.plan.operands.weight.is_int8:
            torch.autograd.graph.increment_version(params)
        if momentum := self.first.plan.trace.feedback:
            feedback_scalars.record_debts(inputs, momentum, found.survey.states)
        found.counters.write(found.steps)

    @cached_property
    def _needed_scalars(self) -> frozenset[str]:
        """Those that the optimizer must give. A `MatrixRule` adds its own for the update."""
        plan = self.first.plan
        matrix = plan.kernels.matrix
        if matrix:
            return frozenset(matrix.graph.scalars)
        return plan.trace.scalars.difference(feedback_scalars.NAMES)

    @cached_property
    def _launch_update(self) -> Launcher:
        return self.first.plan.kernels.update.launcher(
            [x.region for x in self._members if x.region]
        )

    @cached_property
    def gradient_squares(self) -> BlockSums:
        return self._block_sums(self.first.plan.kernels.squares)

    @cached_property
    def totals(self) -> BlockSums:
        return self._block_sums(self.first.plan.kernels.totals)

    @cached_property
    def pass_sums(self) -> Sequence[BlockSums | MatrixSums]:
        plan, shares = self.first.plan, self.first.region is not None
        if not plan.trace.uses_rows_or_columns:
            return list(map(self._block_sums, plan.kernels.passes))
        found = []
        for kernel, (_, means) in zip(plan.kernels.passes, plan.trace.passes, strict=True):
            pers = {buffer: node.detail.per for buffer, node in means.items()}
            found.append(MatrixSums(kernel, pers, plan.shard, len(self.plans), shares))
        return found

    @cached_property
    def element_counts(self) -> Tensor:
        """Of each whole parameter, and at least 1. A complex number counts twice."""
        device = self.first.plan.kernels.update.device
        counts = [max(x.shard.size * (1 + x.storage.dtype.is_complex), 1) for x in self.plans]
        return ints_on(device, counts).to(widest_float(device))

    def _block_sums(self, kernel: Kernel | None) -> BlockSums:
        assert kernel is not None
        layouts = [plan.layout for plan in self.plans]
        return BlockSums(kernel, layouts, share_launch=self.first.region is not None)


def batches_of(
    prepared: Mapping[int, Prepared], groups: StepGroups, apart: Collection[int] = ()
) -> list[Batch]:
    """In the order of their first parameters. The positions in `apart` share with no other."""
    alike: dict[Hashable, dict[int, Prepared]] = {}
    for position, member in prepared.items():
        shares = member.region is not None and position not in apart
        alike.setdefault(member.batch_key if shares else position, {})[position] = member
    return [Batch(members, groups) for members in alike.values()]
