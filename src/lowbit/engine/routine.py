"""A shortcut for the usual step, in which every tensor is of the same kind as in the last one.

Checking a parameter in Python takes as long as stepping 40,000 elements. So after a step that
had nothing unusual in it, torch.compile's guards remember the type, dtype, device, shape and
strides of each tensor, and check them all in one call. No tensor and no pointer is kept.
At any difference the step takes the long way, which decides what the difference means.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from lowbit.backends.atomic import interrupt_held_back
from lowbit.backends.base import Inputs
from lowbit.backends.tensors import overlapping
from lowbit.engine.frameworks import is_fsdp1
from lowbit.engine.noise_number import needs_mixing
from lowbit.engine.plan import Kernels
from lowbit.engine.preparation import Preparation, Update, count_step
from lowbit.ir.noise import key_for
from lowbit.optim.hyperparameters import Group
from lowbit.state.options import is_pinned

if TYPE_CHECKING:
    from lowbit.optim.base import Optimizer

_Guards = getattr(torch._C._dynamo.guards, "TensorGuards", None)


class _View(NamedTuple):
    """The parameters that have a gradient, as they are now."""

    params: list[Tensor]
    grads: list[Any]
    states: list[Any]
    outline: list[Any]  # all else about them that a step goes by

    @staticmethod
    def of(optimizer: Optimizer, preparation: Preparation) -> _View:
        params: list[Tensor] = []
        outline: list[Any] = []
        for group in optimizer.param_groups:
            active = [param for param in group["params"] if param.grad is not None]
            outline += [len(active), active and preparation.planner_of(group)]
            params += active
        states = [optimizer.state.get(param, ()) for param in params]
        outline += [[*map(tuple, states)], [*map(is_pinned, params)], any(map(is_fsdp1, params))]
        return _View(params, [param.grad for param in params], states, outline)


class _Launch:
    """The parameters that share their kernels, by their positions in a `_View`."""

    def __init__(self, view: _View, updates: dict[int, Update], groups: list[int]) -> None:
        plans = [update.plan for update in updates.values()]
        self.kernels, self.layouts = plans[0].kernels, [plan.layout for plan in plans]
        self.run = self.kernels.step.launcher(self.layouts)
        self._positions, self._groups = list(updates), [groups[i] for i in updates]
        self._read = itemgetter("number", "step", *(spec.key for spec in plans[0].specs))
        _, counters, tensors = self._found_in(view)
        assert _Guards
        self._guards = _Guards(
            *counters, *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )

    def ready(
        self, view: _View, groups: list[Group], preparation: Preparation
    ) -> tuple[Inputs, list[Tensor]] | None:
        """With the counters, if every tensor passes its guard."""
        try:
            numbers, counters, tensors = self._found_in(view)
        except KeyError:
            return None
        if not self._guards.check(*counters, *tensors):
            return None
        moments: list[tuple[int, Any]] = list(
            zip(self._groups, map(Tensor.item, counters), strict=True)
        )
        steps_taken = min(done for _, done in moments)
        if self.kernels.step.graph.draws_noise and needs_mixing(min(numbers), steps_taken):
            return None
        shared = {
            (i, done): preparation.scalars_of(groups[i], done + 1, False, self.kernels)
            for i, done in set(moments)
        }
        keys = [
            key_for(groups[i]["seed"], number, done + 1)
            for (i, done), number in zip(moments, numbers, strict=True)
        ]
        return Inputs(tensors, [shared[moment] for moment in moments], keys), counters

    def _found_in(self, view: _View) -> tuple[Sequence[int], list[Tensor], list[Tensor]]:
        params, grads, states = ([column[i] for i in self._positions] for column in view[:3])
        numbers, counters, *slots = zip(*map(self._read, states), strict=True)
        tensors = chain.from_iterable(zip(params, *slots, grads, strict=True))
        return numbers, list(counters), list(tensors)


class Routine:
    @staticmethod
    def after(
        optimizer: Optimizer, preparation: Preparation, updates: Sequence[Update]
    ) -> Routine | None:
        """None unless each parameter's own tensors went straight into a shared launch."""
        for x in updates:
            kernels, (first, *_, last) = x.plan.kernels, x.job.tensors
            direct = first is x.param and last is x.param.grad and x.plan.layout.size
            if not direct or kernels.first_pass or not kernels.step.takes_at_once(x.job):
                return None
        if not (updates and _Guards and _is_usual(optimizer)):
            return None
        shared = overlapping([x.param for x in updates])
        return Routine(optimizer, preparation, updates) if shared is None else None

    def __init__(
        self, optimizer: Optimizer, preparation: Preparation, updates: Sequence[Update]
    ) -> None:
        view = _View.of(optimizer, preparation)  # with the rules of that step, not of the next
        numbers = {id(group): i for i, group in enumerate(optimizer.param_groups)}
        groups = [numbers[id(update.group)] for update in updates]
        alike: dict[Kernels, dict[int, Update]] = {}
        for position, update in enumerate(updates):
            alike.setdefault(update.plan.kernels, {})[position] = update
        self._outline = view.outline
        self._launches = [_Launch(view, shared, groups) for shared in alike.values()]

    def step(self, optimizer: Optimizer) -> bool:
        """False, with nothing changed, if anything is not as it was."""
        if not _is_usual(optimizer):
            return False
        view = _View.of(optimizer, preparation := Preparation(optimizer))
        if view.outline != self._outline:
            return False
        ready = []
        for launch in self._launches:
            if not (found := launch.ready(view, optimizer.param_groups, preparation)):
                return False
            ready.append((launch, *found))
        stores = map(Tensor.untyped_storage, chain(view.params, view.grads))
        if (
            not all(map(torch.UntypedStorage.nbytes, stores))
            or overlapping(view.params) is not None
        ):
            return False
        preparation.clip(
            (launch.kernels.squares, job, job.tensors[0])
            for launch, inputs, _ in ready
            for job in inputs.jobs(launch.layouts)
        )
        for launch, inputs, counters in ready:
            with interrupt_held_back():
                launch.run(inputs)
                launch.kernels.step.mark_written(inputs.tensors)
                count_step(counters)
        return True


def _is_usual(optimizer: Optimizer) -> bool:
    return not optimizer._watcher and optimizer._goes_by_groups()
