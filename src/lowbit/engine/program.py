"""A step as a program: built once, checked in bulk, and run many times."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from lowbit.backends.atomic import interrupt_held_back
from lowbit.backends.jobs import Job, addresses
from lowbit.backends.tensors import overlapping_spans
from lowbit.engine import phases
from lowbit.engine.batch import batches_of
from lowbit.engine.groups import ScalarSets, StepGroups
from lowbit.engine.phases import Work
from lowbit.engine.plan import Plan
from lowbit.engine.preparation import Prepared
from lowbit.engine.reader import Found
from lowbit.engine.survey import Survey
from lowbit.formats.weights import WEIGHT
from lowbit.state import dtensors, live
from lowbit.state.contents import Contents, Group
from lowbit.state.options import clip_limit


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

    Its batches run in *stages*: a stage's first passes, then its updates. All are in the first,
    except a parameter that steps alone, or shares memory with another and so has to take turns.
    """

    def __init__(self, survey: Survey, groups: StepGroups, prepared: Sequence[Prepared]) -> None:
        self._is_for = (survey.numbers, groups.index_of_param, groups.plans)
        self._weight_bytes = [member.weight_bytes for member in prepared]
        self._tied = self._tied_positions(survey)
        self._weight_addresses: list[Sequence[int]] | None = None  # by batch, at the last read
        tied = set(self._tied)
        self._batches = batches_of(dict(enumerate(prepared)), groups, apart=tied)
        late = [x.first.plan.steps_alone or x.positions[0] in tied for x in self._batches]
        first_stage = [i for i, is_late in enumerate(late) if not is_late]
        self._stages = [first_stage, *([i] for i, is_late in enumerate(late) if is_late)]

    def read(self, survey: Survey, groups: StepGroups) -> list[Found] | None:
        """Each batch's tensors, or None unless this is still the right program for the survey."""
        # Tied parameters might now be one that is listed twice, which only building finds out.
        if self._tied or (survey.numbers, groups.index_of_param, groups.plans) != self._is_for:
            return None
        found = []
        for batch in self._batches:
            if (tensors := batch.read(survey)) is None:
                return None
            found.append(tensors)
        weights: list[Sequence[int]] = [addresses(x.tensors[WEIGHT]) for x in found]
        if weights != self._weight_addresses:
            if self._tied_positions(survey):
                return None
            self._weight_addresses = weights
        return found

    def _tied_positions(self, survey: Survey) -> list[int]:
        params = survey.params
        weights = list(map(dtensors.local, params)) if dtensors.has_any(params) else params
        return overlapping_spans(addresses(weights), self._weight_bytes)

    def read_unchecked(self, survey: Survey) -> list[Found]:
        """The same, straight after the program has been built from that survey."""
        return [batch.read_unchecked(survey) for batch in self._batches]

    def run(
        self,
        contents: Contents,
        groups: StepGroups,
        found: Sequence[Found],
        watcher: Watcher | None,
        norm: Tensor | None = None,
    ) -> Tensor | None:
        """Take the step. If it clips, return the gradients' norm, which may also be given."""
        scalars, count = ScalarSets(contents, groups), len(self._weight_bytes)
        works = [
            Work(batch, tensors, batch.inputs(tensors, scalars))
            for batch, tensors in zip(self._batches, found, strict=True)
        ]
        if (limit := clip_limit(contents.defaults)) is not None:
            norm = phases.gradient_norm(works, count) if norm is None else norm
            phases.clip(works, norm, limit)
        for stage in self._stages:
            phases.first_passes([works[i] for i in stage], count)
            for i in stage:
                _update(contents, works[i], watcher)
                works[i].inputs = works[i].inputs._replace(tensors={})  # free its scratch memory
        return norm


def _update(contents: Contents, work: Work, watcher: Watcher | None) -> None:
    batch, found, survey = work.batch, work.found, work.found.survey
    updates = []
    if watcher:
        counters = [state["step"] for state in survey.states]
        columns = survey.params, survey.groups, batch.plans, batch.jobs(work.inputs), counters
        watcher.before(contents, updates := list(map(Update, *columns)))
    with interrupt_held_back():  # until each weight, its state and its counter belong together
        batch.update(found, work.inputs)
        for name, values in work.small_slots.items():
            found.tensors[name][0].copy_(values)
        if batch.first.has_pending_state:
            for position, state in enumerate(survey.states):
                live.put(contents, survey.member(position), state)
    if watcher:
        watcher.after(updates)
