"""Parameters that share their launches, and their check at every step."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain, repeat
from operator import add, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowbit.backends.base import Kernel, Launcher
from lowbit.backends.jobs import Inputs, Job, Region
from lowbit.engine.frameworks import has_any_fsdp1
from lowbit.engine.groups import ScalarSets, StepGroups
from lowbit.engine.guards import all_pass
from lowbit.engine.noise_number import needs_mixing
from lowbit.engine.preparation import Prepared
from lowbit.engine.sharded_jobs import with_global_indices
from lowbit.engine.sums import BlockSums
from lowbit.engine.survey import Survey
from lowbit.formats.weights import WEIGHT
from lowbit.ir.layout import real_view
from lowbit.state import dtensors
from lowbit.state.options import which_are_pinned


class Found(NamedTuple):
    """A batch's tensors in one step. Each column has an entry for each of its parameters."""

    survey: Survey
    counters: Sequence[Tensor]
    steps_taken: list[int]
    tensors: dict[str, Sequence[Tensor]]  # this rank's parts, by the names of the buffers


class Batch:
    """Parameters with the same kernels. One that cannot share a launch is a batch by itself.

    It holds no tensor of theirs, since frameworks rebind weights and move state to free memory.

    Attributes:
        positions: of its parameters in the survey.
        plans: those of its parameters.
        first: what is prepared for its first parameter. All but the shapes hold for the others.
    """

    def __init__(self, members: Mapping[int, Prepared]) -> None:
        self.positions, self._members = list(members), list(members.values())
        self.first = first = self._members[0]
        self.plans = [x.plan for x in self._members]
        self._state_names = [spec.key for spec in first.plan.specs]
        self._read_state = itemgetter("number", "step", *self._state_names)
        self._guards = [x.guard for x in self._members]
        self._state_keys = [key for x in self._members for key in x.state_keys]
        self._numbers = tuple(x.noise_number for x in self._members)
        self._first_noise_keys = [x.first_noise_key for x in self._members]
        self._pins = [x.is_pinned for x in self._members]
        self._descriptions = [x.dtensor_descriptions for x in self._members]

    def read(self, everything: Survey) -> Found | None:
        """Its tensors, or None unless all is as it was when its parameters were prepared."""
        survey = everything.only(self.positions)
        try:
            if list(chain.from_iterable(survey.states)) != self._state_keys:
                return None
            numbers, counters, tensors = self._columns(survey)
            if self.first.dtensor_descriptions and not self._is_placed_as_before(survey):
                return None
        except (AttributeError, KeyError, TypeError):  # its state or gradient is of another kind
            return None
        if not (
            all_pass(self._guards, counters, *tensors.values())
            and numbers == self._numbers
            and set(map(type, numbers)) == {int}
            and which_are_pinned(survey.params) == self._pins
            and not has_any_fsdp1(survey.params)
            and self._gradients_have_memory(tensors)
        ):
            return None
        steps_taken: list[Any] = list(map(Tensor.item, counters))
        found = Found(survey, counters, steps_taken, tensors)
        draws_noise = self.first.plan.kernels.update.graph.draws_noise
        return None if draws_noise and needs_mixing(min(numbers), min(found.steps_taken)) else found

    def read_unchecked(self, everything: Survey) -> Found:
        """Its tensors, straight after its parameters have been prepared."""
        survey = everything.only(self.positions)
        _, counters, tensors = self._columns(survey)
        return Found(survey, counters, list(map(int, counters)), tensors)

    def _columns(
        self, survey: Survey
    ) -> tuple[tuple[int, ...], Sequence[Tensor], dict[str, Sequence[Tensor]]]:
        """The numbers in the noise, the step counters, and the kernels' tensors."""
        numbers, counters, *of_state = zip(*map(self._read_state, survey.states), strict=True)
        stored = self.first.plan.operands.gradient
        tensors: dict[str, Sequence[Tensor]] = {WEIGHT: survey.params}
        for buffer in stored.buffers:
            tensors[buffer.name] = (
                [gradient.tensors[buffer.name] for gradient in survey.gradients]
                if stored.encoding
                else survey.gradients
            )
        tensors.update(zip(self._state_names, of_state, strict=True))
        if self.first.dtensor_descriptions:
            tensors = {name: list(map(dtensors.local, x)) for name, x in tensors.items()}
        return numbers, counters, tensors

    def _is_placed_as_before(self, survey: Survey) -> bool:
        small = self.first.plan.storage.small_slots
        of_state = [map(itemgetter(x), survey.states) for x in self._state_names if x not in small]
        columns = (map(dtensors.description_of, x) for x in (survey.params, *of_state))
        return list(zip(*columns, strict=True)) == self._descriptions

    def _gradients_have_memory(self, tensors: Mapping[str, Sequence[Tensor]]) -> bool:
        """A framework can free a tensor's memory and leave its shape. `Program` checks weights."""
        gradients = tensors[self.first.plan.operands.gradient.buffers[0].name]
        return not self.first.plan.layout.size or have_memory(gradients)

    def inputs(self, found: Found, groups: StepGroups, scalars: ScalarSets) -> Inputs:
        """What its kernels get in this step, before the values from any earlier phase."""
        group_indices = map(groups.index_of_param.__getitem__, self.positions)
        moments = list(zip(group_indices, found.steps_taken, strict=True))
        distinct = dict.fromkeys(moments)
        is_new, needed = self.first.has_new_slot, self._needed_scalars
        sets = [scalars.get(group, taken + 1, is_new, needed) for group, taken in distinct]
        index = dict(zip(distinct, range(len(sets)), strict=True))
        keys = list(map(add, self._first_noise_keys, map(add, found.steps_taken, repeat(1))))
        tensors = found.tensors
        if self.first.plan.storage.dtype.is_complex:
            tensors = {name: list(map(real_view, column)) for name, column in tensors.items()}
        return Inputs(tensors, sets, list(map(index.__getitem__, moments)), keys)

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
        if self.first.dtensor_descriptions:
            torch.autograd.graph.increment_version(params)
        torch._foreach_add_(list(found.counters), _ONE, alpha=1)

    @cached_property
    def _needed_scalars(self) -> frozenset[str]:
        """Those that the optimizer must give. A first pass may lead to more for the update."""
        kernels = self.first.plan.kernels
        return frozenset((kernels.first_pass or kernels.update).graph.scalars)

    @cached_property
    def _launch_update(self) -> Launcher:
        return self.first.plan.kernels.update.launcher(
            [x.region for x in self._members if x.region]
        )

    @cached_property
    def gradient_squares(self) -> BlockSums:
        return self._block_sums(self.first.plan.kernels.squares)

    @cached_property
    def first_pass_sums(self) -> BlockSums:
        return self._block_sums(self.first.plan.kernels.first_pass)

    @cached_property
    def position_tensor(self) -> Tensor:
        return torch.tensor(self.positions, device=self.first.plan.kernels.update.device)

    def _block_sums(self, kernel: Kernel | None) -> BlockSums:
        assert kernel is not None
        layouts = [plan.layout for plan in self.plans]
        return BlockSums(kernel, layouts, share_launch=self.first.region is not None)


def batches_of(prepared: Mapping[int, Prepared], apart: Collection[int] = ()) -> list[Batch]:
    """In the order of their first parameters. The positions in `apart` share with no other."""
    alike: dict[Hashable, dict[int, Prepared]] = {}
    for position, member in prepared.items():
        shares = member.region is not None and position not in apart
        alike.setdefault(member.batch_key if shares else position, {})[position] = member
    return list(map(Batch, alike.values()))


def have_memory(tensors: Iterable[Tensor]) -> bool:
    return all(map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors)))


# A plain 1 would be wrapped in a new tensor for each counter.
_ONE = torch.ones((), dtype=torch.int64, device="cpu")
