"""A step as a program: built once, checked in bulk, and run many times."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lowbit.backends.jobs import addresses
from lowbit.backends.tensors import overlapping_spans
from lowbit.engine.batch import Batch, batches_of
from lowbit.engine.params_to_step import ParamsToStep
from lowbit.engine.phases import phases_of
from lowbit.engine.plan import Settings
from lowbit.engine.preparation import Prepared, prepare
from lowbit.engine.rule import MatrixRule
from lowbit.engine.work import Work
from lowbit.formats.weights import WEIGHT
from lowbit.sharding import dtensors, matrices
from lowbit.state.weight import tensors_of


class Program:
    """The step of some prepared parameters. It holds no tensor of theirs.

    Attributes:
        global_phases: those that need all the parameters, and so come first.
        stages: for each, its phases and the positions of its batches, which are then updated.
            All batches are in the first, except a parameter that steps alone, or that shares
            memory with another and so has to take turns. Sharded matrices have a stage for as
            many of them as there are ranks.
    """

    def __init__(
        self, todo: ParamsToStep, settings: list[Settings], prepared: Sequence[Prepared]
    ) -> None:
        self._is_for, self._settings = (todo.indices, todo.group_indices), settings
        self._outline: tuple[Any, ...] = ()  # with which the settings were last found to hold
        self._weight_bytes = [x.weight_bytes for x in prepared]
        self._tied = set(self._tied_positions(todo))
        self._weight_addresses: list[Sequence[int]] = []  # by batch, when last found to be apart
        self._batches = batches_of(dict(enumerate(prepared)), apart=self._tied)
        self.global_phases = phases_of(self._batches, is_global=True)
        self.stages = [
            (phases_of([self._batches[i] for i in stage], is_global=False), stage)
            for stage in _stages_of(self._batches, todo, self._tied)
        ]

    def bind(self, todo: ParamsToStep) -> list[Work] | None:
        """Each batch's work, or None unless this is still the right program."""
        # Tied parameters might now be one that is listed twice, which only building finds out.
        if self._tied or (todo.indices, todo.group_indices) != self._is_for:
            return None
        if todo.outline() != self._outline:
            if Settings.of_each_group(todo) != self._settings:
                return None
            self._outline = todo.outline()
        if (works := self.works(todo)) is None:
            return None
        weights: list[Sequence[int]] = [addresses(x.tensors[WEIGHT]) for x in works]
        if weights != self._weight_addresses:
            if self._tied_positions(todo):
                return None
            self._weight_addresses = weights
        return works

    def works(self, todo: ParamsToStep, is_checked: bool = False) -> list[Work] | None:
        """None if a tensor has changed. With `is_checked`, the caller has just seen to that."""
        works = []
        for batch in self._batches:
            own = todo.only(batch.positions)
            if (found := batch.read(own, is_checked)) is None:
                return None
            works.append(Work(batch, own, *found))
        return works

    def _tied_positions(self, todo: ParamsToStep) -> list[int]:
        weights = todo.params
        if not dtensors.ORDINARY_TYPES.issuperset(map(type, weights)):
            weights = [tensors_of(param)[WEIGHT] for param in weights]
        return overlapping_spans(addresses(weights), self._weight_bytes)


def build_program(todo: ParamsToStep, kept: dict[int, Prepared]) -> tuple[Program, list[Work]]:
    """A new program, and its work. A parameter stays prepared unless one in its batch has changed.

    Args:
        todo: no parameter is in it twice.
        kept: what has been prepared, by the parameter's index. It is kept up to date.
    """
    settings = Settings.of_each_group(todo)
    todo.view.algorithm.check_wrapper(todo.groups, todo.limit)
    of_each = list(zip(todo.indices, map(settings.__getitem__, todo.group_indices), strict=True))
    known = {
        position: prepared
        for position, (index, own) in enumerate(of_each)
        if (prepared := kept.get(index)) and prepared.settings == own
    }
    if len(known) == len(of_each):  # perhaps all that is new is which ones have gradients
        program = Program(todo, settings, list(known.values()))
        if works := program.works(todo):
            return program, works
    for batch in batches_of(known):
        if batch.read(todo.only(batch.positions)) is None:
            for position in batch.positions:
                del known[position]
    for position, (index, own) in enumerate(of_each):
        if position not in known:
            kept.pop(index, None)
            known[position] = prepare(todo, position, own)
            if known[position].kinds:
                kept[index] = known[position]
    program = Program(todo, settings, [known[position] for position in range(len(known))])
    return program, program.works(todo, is_checked=True) or []


def _stages_of(batches: Sequence[Batch], todo: ParamsToStep, tied: set[int]) -> list[list[int]]:
    """The positions of each stage's batches. Stages hold collectives, so all ranks must agree."""
    first, alone = [], []
    sharded: dict[tuple[matrices.Ranks, type], list[int]] = {}
    params = [todo.params[batch.positions[0]] for batch in batches]
    for i, (batch, param) in enumerate(zip(batches, params, strict=True)):
        plan = batch.plan
        # Ranks need not agree on whether their shards overlap.
        takes_turns = batch.positions[0] in tied and not dtensors.is_dtensor(param)
        if isinstance(plan.rule, MatrixRule) and (ranks := matrices.ranks_sharing(param)):
            sharded.setdefault((ranks, type(plan.rule)), []).append(i)
        elif plan.steps_alone or takes_turns:
            alone.append([i])
        else:
            first.append(i)
    shared_out = []
    for (ranks, _), alike in sharded.items():
        alike.sort(key=lambda i: params[i].numel())  # so that no rank waits long for another
        shared_out += [alike[i : i + ranks.size] for i in range(0, len(alike), ranks.size)]
    return [first, *alone, *shared_out]
