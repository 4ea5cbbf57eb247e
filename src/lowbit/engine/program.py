"""A step as a program: built once, checked in bulk, and run many times."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lowbit.backends.jobs import Job, addresses
from lowbit.backends.tensors import overlapping_spans
from lowbit.engine import matrices, phases
from lowbit.engine.batch import Batch, batches_of
from lowbit.engine.groups import ScalarSets, StepGroups
from lowbit.engine.phases import Work
from lowbit.engine.plan import Plan
from lowbit.engine.preparation import Prepared
from lowbit.engine.reader import Found
from lowbit.engine.rule import MatrixRule
from lowbit.engine.survey import Survey
from lowbit.formats.weights import WEIGHT
from lowbit.state import dtensors, live
from lowbit.state.contents import Contents, Group
from lowbit.state.options import clip_limit
from lowbit.state.weight import tensors_of


class Update(NamedTuple):
    """One parameter's update, as a `Watcher` sees it."""

    param: Tensor
    group: Group
    plan: Plan
    job: Job  # on this rank's part
    counter: Tensor


class Watcher(Protocol):
    """Reads a batch's tensors just before and just after its update."""

    def before(self, contents: Contents, updates: Sequence[Update]) -> None: ...

    def after(self, updates: Sequence[Update]) -> None: ...


class Program:
    """The step of some prepared parameters. It holds no tensor of theirs.

    Its batches run in *stages*: a stage's passes, then its updates. All are in the first,
    except a parameter that steps alone, or shares memory with another and so has to take turns.
    Sharded matrices have a stage for as many of them as there are ranks.
    """

    def __init__(self, survey: Survey, groups: StepGroups, prepared: Sequence[Prepared]) -> None:
        self._is_for = (survey.numbers, groups.index_of_param, groups.plans)
        self._weight_bytes = [member.weight_bytes for member in prepared]
        self._has_int8_weights = any(member.plan.operands.weight.is_int8 for member in prepared)
        self._tied = self._tied_positions(survey)
        self._weight_addresses: list[Sequence[int]] | None = None  # by batch, at the last read
        tied = set(self._tied)
        self._batches = batches_of(dict(enumerate(prepared)), groups, apart=tied)
        self._stages = _stages_of(self._batches, survey, tied)
        #: Can a value on the device call off all that it writes?
        self.can_skip = all(batch.can_skip for batch in self._batches)

    def read_if_current(self, survey: Survey, groups: StepGroups) -> list[Found] | None:
        """Each batch's tensors, or None unless this is still the right program for the survey."""
        # Tied parameters might now be one that is listed twice, which only building finds out.
        if self._tied or (survey.numbers, groups.index_of_param, groups.plans) != self._is_for:
            return None
        if (found := self.read(survey)) is None:
            return None
        weights: list[Sequence[int]] = [addresses(x.tensors[WEIGHT]) for x in found]
        if weights != self._weight_addresses:
            if self._tied_positions(survey):
                return None
            self._weight_addresses = weights
        return found

    def read(self, survey: Survey) -> list[Found] | None:
        """The same, for the survey that the program has just been built from."""
        found = []
        for batch in self._batches:
            if (tensors := batch.read(survey)) is None:
                return None
            found.append(tensors)
        return found

    def read_unchecked(self, survey: Survey) -> list[Found]:
        """The same, if all its parameters have just been prepared or checked too."""
        return [batch.read_unchecked(survey) for batch in self._batches]

    def _tied_positions(self, survey: Survey) -> list[int]:
        weights = survey.params
        if self._has_int8_weights or dtensors.has_any(weights):
            weights = [tensors_of(param)[WEIGHT] for param in weights]
        return overlapping_spans(addresses(weights), self._weight_bytes)

    def works(
        self,
        contents: Contents,
        groups: StepGroups,
        found: Sequence[Found],
        skip: Tensor | None = None,
    ) -> list[Work]:
        scalars = ScalarSets(contents, groups)
        return [
            Work(batch, tensors, batch.inputs(tensors, scalars, skip))
            for batch, tensors in zip(self._batches, found, strict=True)
        ]

    def run(
        self,
        contents: Contents,
        groups: StepGroups,
        found: Sequence[Found],
        watcher: Watcher | None,
        norm: Tensor | None = None,
        skip: Tensor | None = None,
    ) -> Tensor | None:
        """Take the step. If it clips, return the gradients' norm, which may also be given.

        For `skip`, see `Inputs`. The step is counted whatever its value.
        """
        works = self.works(contents, groups, found, skip)
        if (limit := clip_limit(contents.defaults)) is not None:
            scale = contents.gradient_scale
            norm = phases.gradient_norm(works, scale) if norm is None else norm
            phases.clip(works, norm, limit, scale)
        if self._batches[0].first.plan.kernels.totals:
            _hand_out_totals(contents, groups, works)
        for stage in self._stages:
            phases.run_passes([works[i] for i in stage])
            for i in stage:
                _update(contents, works[i], watcher)
                works[i].inputs = works[i].inputs._replace(tensors={})  # free its scratch
        return norm


def _hand_out_totals(contents: Contents, groups: StepGroups, works: Sequence[Work]) -> None:
    if not contents.totals:  # a parameter that is listed twice steps again with the same ones
        contents.totals.update(phases.totals(works))
    scalars = [contents.algorithm.scalars_from_totals(x, contents.totals) for x in groups.groups]
    for work in works:
        work.inputs = work.batch.with_scalars(work.inputs, scalars)


def _stages_of(batches: Sequence[Batch], survey: Survey, tied: set[int]) -> list[list[int]]:
    """The indices of each stage's batches. Stages hold collectives, so all ranks must agree."""
    first, alone = [], []
    sharded: dict[tuple[matrices.Ranks, type], list[int]] = {}
    params = [survey.params[batch.positions[0]] for batch in batches]
    for i, (batch, param) in enumerate(zip(batches, params, strict=True)):
        plan = batch.first.plan
        # Ranks need not agree on whether their shards overlap.
        takes_turns = batch.positions[0] in tied and not dtensors.is_dtensor(param)
        if isinstance(plan.rule, MatrixRule) and (ranks := matrices.ranks_sharing(param)):
            sharded.setdefault((ranks, type(plan.rule)), []).append(i)
        elif plan.steps_alone or takes_turns:
            alone.append([i])
        else:
            first.append(i)
    rounds = []
    for (ranks, _), indices in sharded.items():
        indices.sort(key=lambda i: params[i].numel())  # so that no rank waits long for another
        rounds += [indices[i : i + ranks.size] for i in range(0, len(indices), ranks.size)]
    return [first, *alone, *rounds]


def _update(contents: Contents, work: Work, watcher: Watcher | None) -> None:
    batch, found, survey = work.batch, work.found, work.found.survey
    updates = []
    if watcher:
        counters = [state["step"] for state in survey.states]
        columns = survey.params, survey.groups, batch.plans, batch.jobs(work.inputs), counters
        watcher.before(contents, updates := list(map(Update, *columns)))
    batch.update(found, work.inputs)
    for name, values in work.small_slots.items():
        torch._foreach_copy_(list(found.tensors[name]), values.unbind())
    if batch.first.has_pending_state:
        for position, state in enumerate(survey.states):
            live.put(contents, survey.member(position), state)
    if watcher:
        watcher.after(updates)
