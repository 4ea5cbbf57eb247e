"""The step, and all that an optimizer keeps between steps beside its groups and its state."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from lowbit.backends.signals import signals_held_back
from lowbit.engine.params_to_step import ParamsToStep
from lowbit.engine.phases import Phase, Results
from lowbit.engine.preparation import Prepared
from lowbit.engine.program import Program, build_program
from lowbit.engine.watches import EpsWatch, ReplayWatch
from lowbit.engine.work import Watcher, Work
from lowbit.state.optimizer_view import OptimizerView


class Engine:
    """Steps an optimizer's parameters. It is not saved, and a copy of the optimizer gets a new one.

    Attributes:
        watcher: a `Monitor`'s, which sees every update.
        dense_params: the parameters inside `dense_state`.
    """

    def __init__(self) -> None:
        self.watcher: Watcher | None = None
        self.dense_params: set[torch.Tensor] = set()
        self._programs: dict[Hashable, Program] = {}  # by `ParamsToStep.key`
        self._prepared: dict[int, Prepared] = {}  # by the parameter's index in the optimizer
        self._eps_watch, self._replay_watch = EpsWatch(), ReplayWatch()

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, ()

    def step(self, todo: ParamsToStep) -> Results:
        """Step these parameters. Returns the gradients' norm and a rule's totals, if it has any."""
        self._check(todo)
        with signals_held_back():
            program = self._programs.get(todo.key)
            if program and (works := program.bind(todo)):  # None if any tensor has changed
                return self._run(program, works, {})
        results: Results = {}
        for round_ in todo.rounds():  # one, unless a parameter is listed twice
            program, works = build_program(round_, self._prepared)  # every error is raised here
            self._programs[todo.key] = program
            with signals_held_back():  # not while building, which may compile for seconds
                results = self._run(program, works, results)
        return results

    def _run(self, program: Program, works: list[Work], results: Results) -> Results:
        for phase in program.global_phases:  # the norm, Prodigy's totals
            results[phase.name] = phase.run(works, results.get(phase.name))
        for phases, positions in program.stages:
            self._run_stage(phases, [works[i] for i in positions])
        return results

    def _run_stage(self, phases: Sequence[Phase], works: list[Work]) -> None:
        for phase in phases:  # Muon's matrices, means over rows and columns
            phase.run(works)
        for work in works:
            work.add_small_values()
        for work in works:
            work.update(self.watcher)

    def _check(self, todo: ParamsToStep) -> None:
        todo.view.refuse_inside_dense_state("a step")
        todo.view.algorithm.check_can_step()
        if todo.key is None:
            self._eps_watch.check(todo.view)

    def note_loaded_state(self, view: OptimizerView) -> None:
        """Call this after a state dict has been loaded."""
        self._eps_watch.restart(view)
        self._replay_watch.check(view)

    def note_unpickled_state(self, view: OptimizerView) -> None:
        self._eps_watch.restart(view)
