"""The one way in which parameters step: keep the program if it is current, and run it."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from lowbit.backends.signals import signals_held_back
from lowbit.engine import frameworks, phases
from lowbit.engine.batch import batches_of
from lowbit.engine.grad_scaler import UnsettledStep
from lowbit.engine.groups import GroupReader, StepGroups
from lowbit.engine.preparation import Prepared, prepare
from lowbit.engine.program import Program, Watcher
from lowbit.engine.reader import Found
from lowbit.engine.survey import Survey
from lowbit.state.contents import Contents


class Stepper:
    """Steps the parameters of a survey. It is quick while those stay much the same."""

    def __init__(self) -> None:
        self._groups = GroupReader()
        self._program: Program | None = None
        self._prepared: dict[int, Prepared] = {}  # by the parameter's number
        self._unsettled: UnsettledStep | None = None

    @property
    def can_skip_on_device(self) -> bool:
        """Could the last step have been skipped without waiting for the device?"""
        return self._program is not None and self._program.can_skip

    def settle(self, state: Mapping[Any, Any]) -> None:
        """Make the step counters right, if the last step was given `skip`."""
        if self._unsettled:
            self._unsettled.settle(state)
            self._unsettled = None

    def step(
        self,
        contents: Contents,
        survey: Survey,
        watcher: Watcher | None,
        skip: Tensor | None = None,
    ) -> Tensor | None:
        """Step, unless `skip` holds other than 0. Returns the gradients' norm, if it clips."""
        contents.refuse_inside_dense_state("a step")
        contents.algorithm.check_can_step()
        if not survey.params:
            return None
        groups = self._groups.read(contents, survey.groups)
        with signals_held_back():
            found = self._program.read_if_current(survey, groups) if self._program else None
            if skip is not None and found and self.can_skip_on_device and not watcher:
                self._unsettled = UnsettledStep(skip, found)
            elif skip is not None:
                if skip.item():
                    return None
                skip = None
            if self._program and found:
                return self._program.run(contents, groups, found, watcher, skip=skip)
        norm, self._program = None, None
        for round_ in survey.rounds(contents):
            groups = groups if round_ is survey else self._groups.read(contents, round_.groups)
            self._program, found = self._build(contents, round_, groups)
            with signals_held_back():  # not while building, which may compile for seconds
                norm = self._program.run(contents, groups, found, watcher, norm)
        return norm

    def gradient_norm(self, contents: Contents, survey: Survey) -> Tensor:
        """The norm that the step will find. The contents must have a `max_grad_norm`."""
        survey = next(survey.rounds(contents))
        groups = self._groups.read(contents, survey.groups)
        found = self._program.read_if_current(survey, groups) if self._program else None
        if not self._program or not found:
            self._program, found = self._build(contents, survey, groups)
        return phases.gradient_norm(self._program.works(contents, groups, found))

    def _build(
        self, contents: Contents, survey: Survey, groups: StepGroups
    ) -> tuple[Program, list[Found]]:
        """Parameters that have been prepared stay so, unless one in their batch has changed."""
        frameworks.check_step(contents, groups.groups)
        plans = [groups.plans[i] for i in groups.index_of_param]
        known = {
            position: member
            for position, (number, plan) in enumerate(zip(survey.numbers, plans, strict=True))
            if (member := self._prepared.get(number)) and member.group_plan == plan
        }
        if len(known) == len(plans):  # perhaps all that is new is which ones have gradients
            program = Program(survey, groups, list(known.values()))
            if found := program.read(survey):
                return program, found
        for position in list(_changed(survey, groups, known)):
            del known[position]
        prepared = []
        for position, (number, plan) in enumerate(zip(survey.numbers, plans, strict=True)):
            member = known.get(position)
            if member is None:
                self._prepared.pop(number, None)
                member = prepare(contents, survey, position, plan)
                if member.kinds:
                    self._prepared[number] = member
            prepared.append(member)
        program = Program(survey, groups, prepared)
        return program, program.read_unchecked(survey)


def _changed(survey: Survey, groups: StepGroups, known: dict[int, Prepared]) -> Iterable[int]:
    """The positions of every batch in which something is not as it was."""
    for batch in batches_of(known, groups):
        if batch.read(survey) is None:
            yield from batch.positions
