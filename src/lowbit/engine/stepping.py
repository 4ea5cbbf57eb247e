"""One step: check and batch every parameter, clip, and run the kernels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias

import torch

from lowbit.backends.atomic import interrupt_held_back
from lowbit.engine.modes.accumulator import Accumulator
from lowbit.engine.plan import numbered_in_whole
from lowbit.engine.preparation import Preparation, Update, count_step
from lowbit.engine.reductions import with_first_pass
from lowbit.engine.rule import TwoPassRule
from lowbit.state import live
from lowbit.state.dtensors import is_dtensor

if TYPE_CHECKING:
    from lowbit.optim.base import Optimizer

#: A parameter, after its number among all parameters and its group's number.
Listing: TypeAlias = tuple[int, int, torch.Tensor]


class Watcher(Protocol):
    """Reads a launch's tensors just before and just after it."""

    def before(self, optimizer: Optimizer, updates: Sequence[Update]) -> None: ...

    def after(self, updates: Sequence[Update]) -> None: ...


def take_step(
    optimizer: Optimizer,
    listings: Iterable[Listing],
    accumulators: Mapping[torch.Tensor, Accumulator] | None = None,
) -> tuple[Preparation, list[Update]]:
    """Step those that have a gradient: in `accumulators` if that is given, else in `.grad`."""
    preparation, done = Preparation(optimizer), []
    for round_ in _rounds(listings):
        updates = []
        for number, i, param in round_:
            grad = param.grad if accumulators is None else accumulators.get(param)
            if grad is not None:
                updates.append(preparation.update_for(number, i, param, grad))
        preparation.clip((x.plan.kernels.squares, x.job, x.param) for x in updates)
        launches: dict[object, list[Update]] = {}
        for update in updates:
            kernels = update.plan.kernels
            # What needs scratch memory goes alone, so that a failure falls between tensors.
            shares = not kernels.first_pass and kernels.step.takes_at_once(update.job)
            launches.setdefault(kernels.step if shares else id(update), []).append(update)
        for launch in launches.values():
            _run(optimizer, launch)
        done += updates
    return preparation, done


def _rounds(listings: Iterable[Listing]) -> Iterator[Iterable[Listing]]:
    """A parameter that is listed twice steps twice, as in torch: the second time, later."""
    waiting = list(listings)
    while waiting:
        first: dict[int, Listing] = {}
        waiting = [x for x in waiting if first.setdefault(id(x[2]), x) is not x]
        yield first.values()


def _run(optimizer: Optimizer, updates: list[Update]) -> None:
    """Updates that share their kernels."""
    rule, (step, first_pass, _) = updates[0].plan.rule, updates[0].plan.kernels
    if first_pass and isinstance(rule, TwoPassRule):
        updates = [
            x._replace(job=with_first_pass(rule, first_pass, step.graph, x.job, x.param))
            for x in updates
        ]
    if watcher := optimizer._watcher:
        watcher.before(optimizer, updates)
    jobs = [job for x in updates for job in numbered_in_whole(x.job, x.param)]
    with interrupt_held_back():
        step.run(jobs)
        count_step([x.counter for x in updates])
        for update in updates:
            if update.new_state:
                live.put(optimizer, update.param, update.group, update.new_state)
        torch.autograd.graph.increment_version([x.param for x in updates if is_dtensor(x.param)])
    if watcher:
        watcher.after(updates)
