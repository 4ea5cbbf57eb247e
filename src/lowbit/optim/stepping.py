"""One step: check and batch every parameter, clip, and run the kernels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import torch

from lowbit.backends.atomic import interrupt_held_back
from lowbit.backends.base import Job, Scalars
from lowbit.checkpoint import live
from lowbit.dtensors import is_dtensor, local
from lowbit.layout import real_view
from lowbit.noise import key_for
from lowbit.optim import engines
from lowbit.optim.accumulator import Accumulator
from lowbit.optim.hyperparameters import Group
from lowbit.optim.passes import gradient_norm, with_first_pass
from lowbit.optim.plan import (
    Kernels,
    Plan,
    Planner,
    check_parameter,
    numbered_in_whole,
    planner_for,
    usable_gradient,
)
from lowbit.options import Precision, clip_limit
from lowbit.rule import IS_NEW, TwoPassRule
from lowbit.step import CLIP
from lowbit.weight import residual_for

if TYPE_CHECKING:
    from lowbit.optim.base import Optimizer

#: A parameter, after its number among all parameters and its group's number.
Listing: TypeAlias = tuple[int, int, torch.Tensor]


class Update(NamedTuple):
    """One parameter's step, checked and ready to run."""

    param: torch.Tensor
    group: Group
    plan: Plan
    job: Job  # on this rank's part
    counter: torch.Tensor
    new_state: dict[str, Any] | None  # if a slot starts now


class Watcher(Protocol):
    """Reads a launch's tensors just before and just after it."""

    def before(self, optimizer: Optimizer, updates: Sequence[Update]) -> None: ...

    def after(self, updates: Sequence[Update]) -> None: ...


def take_step(
    optimizer: Optimizer,
    listings: Iterable[Listing],
    accumulators: Mapping[torch.Tensor, Accumulator] | None = None,
) -> None:
    """Step those that have a gradient: in `accumulators` if that is given, else in `.grad`."""
    limit, scale = clip_limit(optimizer.defaults), None
    if limit is not None:
        engines.check_clipping()
    for round_ in _rounds(listings):
        preparation, updates = _Preparation(optimizer, clip=limit is not None), []
        for number, i, param in round_:
            grad = param.grad if accumulators is None else accumulators.get(param)
            if grad is not None:
                updates.append(preparation.update_for(number, i, param, grad))
        if limit is not None and updates:
            if scale is None:
                norm = gradient_norm((x.plan.kernels.squares, x.job, x.param) for x in updates)
                optimizer.grad_norm, scale = norm, (limit / (norm + 1e-6)).clamp(max=1)
            for scalars in preparation.scalars.values():
                scalars[CLIP] = scale
        launches: dict[object, list[Update]] = {}
        for update in updates:
            kernels = update.plan.kernels
            # What needs scratch memory goes alone, so that a failure falls between tensors.
            shares = not kernels.first_pass and kernels.step.takes_at_once(update.job)
            launches.setdefault(kernels.step if shares else id(update), []).append(update)
        for launch in launches.values():
            _run(optimizer, launch)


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
        torch._foreach_add_([x.counter for x in updates], 1)
        optimizer.state.update({x.param: x.new_state for x in updates if x.new_state})
        torch.autograd.graph.increment_version([x.param for x in updates if is_dtensor(x.param)])
    if watcher:
        watcher.after(updates)


class _Preparation:
    """Everything that can go wrong with a parameter does so here, before any weight changes."""

    def __init__(self, optimizer: Optimizer, clip: bool) -> None:
        self._optimizer, self._clip = optimizer, clip
        self._planners: dict[int, tuple[Group, Planner]] = {}  # by the id of the group it holds
        self.scalars: dict[tuple[int, int, bool], dict[str, float | torch.Tensor]] = {}

    def update_for(
        self, number: int, i: int, param: torch.Tensor, grad: torch.Tensor | Accumulator
    ) -> Update:
        optimizer = self._optimizer
        group = optimizer._settings_for(param, optimizer.param_groups[i])
        _, planner = self._planners.get(id(group)) or self._planner(group)
        try:
            check_parameter(param)
            optimizer._check_parameter(param, group)
            if isinstance(grad, Accumulator):
                kind, grads = grad.for_step(param, planner.precision)
            else:
                grad = usable_gradient(param, grad, optimizer._takes_sparse_gradients)
                kind, grads = grad.dtype, [grad]
            plan = planner.plan_for(param, kind)
        except ValueError as error:
            raise RuntimeError(f"cannot step {optimizer._describe(number)}: {error}") from None

        state, fresh = optimizer.state.get(param, {}), False
        held = plan.state_tensors(state, param)
        if held is None or "number" not in state or not _is_counter(state.get("step")):
            state, fresh = _state_for(optimizer, plan, param, number, group)
            held = [local(state[spec.key]) for spec in plan.specs]
            if fresh:  # slots must not look started unless the step really happens
                optimizer.state.setdefault(param, {})  # its place in the order
            else:  # at once, so that only one parameter is held in two formats
                optimizer.state[param] = state
        step = state["step"].item() + 1
        scalars = self.scalars.get((id(group), step, fresh)) or self._scalars(
            group, step, fresh, plan.kernels
        )
        tensors = [local(param), *held, *grads]
        if plan.storage.dtype.is_complex:
            tensors = list(map(real_view, tensors))
        job = Job(tensors, plan.layout, scalars, key_for(group["seed"], state["number"], step))
        return Update(param, group, plan, job, state["step"], state if fresh else None)

    def _planner(self, group: Group) -> tuple[Group, Planner]:
        optimizer = self._optimizer
        optimizer._make_plain(group)
        rule, machine = optimizer.rule(group), map(optimizer.defaults.get, ("backend", "offload"))
        engines.check_rule(rule, type(optimizer).__name__)
        if strays := [slot for slot in rule.slots if slot not in optimizer.slots]:
            raise TypeError(f"{type(optimizer).__name__}.slots lacks its rule's {strays[0]}")
        switches = bool(group.get("maximize")), self._clip
        planner = planner_for(rule, Precision.of(group), *machine, *switches)
        return self._planners.setdefault(id(group), (group, planner))

    def _scalars(self, group: Group, step: int, fresh: bool, kernels: Kernels) -> Scalars:
        own = self._optimizer.scalars(group, step)
        scalars = self.scalars[id(group), step, fresh] = {**own, IS_NEW: float(fresh), CLIP: 1.0}
        needed = (kernels.first_pass or kernels.step).graph.scalars
        if missing := [name for name in needed if name not in scalars]:
            raise TypeError(f"{type(self._optimizer).__name__}.scalars gives no {missing[0]!r}")
        return scalars


def _state_for(
    optimizer: Optimizer, plan: Plan, param: torch.Tensor, number: int, group: Group
) -> tuple[dict[str, Any], bool]:
    """State that fits the plan, made from what there is, and whether a slot is new in it."""
    entry = live.entry_for(optimizer, param, number, group)
    old = entry.storage.slots
    if entry.tensors or entry.residual:
        entry = live.converted(optimizer, entry, replace(plan.storage, slots=old), param, group)
    slots = tuple(slot for slot in optimizer.slots if slot in old or slot in plan.storage.slots)
    added = replace(plan.storage, slots=tuple(slot for slot in slots if slot not in old))
    entry = entry._replace(
        storage=replace(plan.storage, slots=slots),
        tensors={**entry.tensors, **added.zeros(plan.shard, plan.home)},
        residual=residual_for(plan.shard.shape, plan.home, plan.residual, entry.residual),
    )
    return live.state_of(optimizer, entry, param), bool(added.slots)


def _is_counter(step: Any) -> bool:
    return type(step) is torch.Tensor and step.dtype is torch.int64 and step.is_cpu
