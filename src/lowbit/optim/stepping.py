"""One step: check and batch every parameter, clip, and run the kernels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import torch

from lowbit.backends.base import Job, Kernel, Scalars
from lowbit.dtensors import is_dtensor, local
from lowbit.layout import real_view
from lowbit.noise import key_for
from lowbit.optim import engines
from lowbit.optim.accumulator import Accumulator
from lowbit.optim.passes import gradient_norm, with_first_pass
from lowbit.optim.plan import (
    Kernels,
    Planner,
    check_parameter,
    numbered_in_whole,
    planner_for,
    usable_gradient,
)
from lowbit.options import Precision, clip_limit
from lowbit.rule import IS_NEW, Rule, TwoPassRule
from lowbit.step import CLIP

if TYPE_CHECKING:
    from lowbit.optim.base import Optimizer

#: A parameter, after its number among all parameters and its group's number.
Listing: TypeAlias = tuple[int, int, torch.Tensor]


class _Batch(NamedTuple):
    """One launch's share of a step, checked and ready to run."""

    rule: Rule
    kernels: Kernels
    jobs: list[Job]
    params: list[torch.Tensor]  # one for each job
    counters: list[torch.Tensor]
    new_state: dict[torch.Tensor, dict[str, Any]]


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
        plan = _Preparation(optimizer, clip=limit is not None)
        for number, i, param in round_:
            grad = param.grad if accumulators is None else accumulators.get(param)
            if grad is not None:
                plan.add(number, i, param, grad)
        batches = plan.batches.values()
        if limit is not None and batches:
            if scale is None:
                norm = gradient_norm(plan.gradients)
                optimizer.grad_norm, scale = norm, (limit / (norm + 1e-6)).clamp(max=1)
            for scalars in plan.scalars.values():
                scalars[CLIP] = scale
        for batch in batches:
            _run(batch)
            torch._foreach_add_(batch.counters, 1)
            optimizer.state.update(batch.new_state)


def _rounds(listings: Iterable[Listing]) -> Iterator[Iterable[Listing]]:
    """A parameter that is listed twice steps twice, as in torch: the second time, later."""
    waiting = list(listings)
    while waiting:
        first: dict[int, Listing] = {}
        waiting = [x for x in waiting if first.setdefault(id(x[2]), x) is not x]
        yield first.values()


def _run(batch: _Batch) -> None:
    step, first_pass, _ = batch.kernels
    jobs = []
    for job, param in zip(batch.jobs, batch.params, strict=True):
        if first_pass and isinstance(batch.rule, TwoPassRule):
            job = with_first_pass(batch.rule, first_pass, step.graph, job, param)
        jobs += numbered_in_whole(job, param)
    step.run(jobs)
    torch.autograd.graph.increment_version(list(filter(is_dtensor, batch.params)))


class _Preparation:
    """Everything that can go wrong with a parameter does so here, before any weight changes."""

    def __init__(self, optimizer: Optimizer, clip: bool) -> None:
        self._optimizer, self._clip = optimizer, clip
        self._planners: dict[int, Planner] = {}
        self.scalars: dict[tuple[int, int, bool], dict[str, float | torch.Tensor]] = {}
        self.batches: dict[object, _Batch] = {}
        self.gradients: list[tuple[Kernel, Job, torch.Tensor]] = []  # to take the norm of

    def add(
        self, number: int, i: int, param: torch.Tensor, grad: torch.Tensor | Accumulator
    ) -> None:
        optimizer, group = self._optimizer, self._optimizer.param_groups[i]
        planner = self._planners.get(i) or self._planner(i)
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
        # Scratch memory is for one tensor at a time.
        launch = number if plan.kernels.first_pass else plan.kernels
        if (batch := self.batches.get(launch)) is None:
            batch = self.batches[launch] = _Batch(planner.rule, plan.kernels, [], [], [], {})

        state, fresh = optimizer.state.get(param, {}), False
        held = plan.state_tensors(state, param)
        if held is None or "number" not in state or not _is_counter(state.get("step")):
            state, fresh = optimizer._state_for(plan, param, number, group)
            held = [local(state[spec.key]) for spec in plan.specs]
            if fresh:  # slots must not look started unless the step really happens
                optimizer.state.setdefault(param, {})  # its place in the order
                batch.new_state[param] = state
            else:  # at once, so that only one parameter is held in two formats
                optimizer.state[param] = state
        step = state["step"].item() + 1
        scalars = self.scalars.get((i, step, fresh)) or self._scalars(i, step, fresh, plan.kernels)
        tensors = [local(param), *held, *grads]
        if plan.storage.dtype.is_complex:
            tensors = list(map(real_view, tensors))
        key = key_for(group["seed"], state["number"], step)
        batch.jobs.append(job := Job(tensors, plan.layout, scalars, key))
        batch.params.append(param)
        if plan.kernels.squares:
            self.gradients.append((plan.kernels.squares, job, param))
        batch.counters.append(state["step"])

    def _planner(self, i: int) -> Planner:
        optimizer, group = self._optimizer, self._optimizer.param_groups[i]
        optimizer._make_plain(group)
        rule, machine = optimizer.rule(group), map(optimizer.defaults.get, ("backend", "offload"))
        engines.check_rule(rule, type(optimizer).__name__)
        if strays := [slot for slot in rule.slots if slot not in optimizer.slots]:
            raise TypeError(f"{type(optimizer).__name__}.slots lacks its rule's {strays[0]}")
        switches = bool(group.get("maximize")), self._clip
        self._planners[i] = planner_for(rule, Precision.of(group), *machine, *switches)
        return self._planners[i]

    def _scalars(self, i: int, step: int, fresh: bool, kernels: Kernels) -> Scalars:
        own = self._optimizer.scalars(self._optimizer.param_groups[i], step)
        scalars = self.scalars[i, step, fresh] = {**own, IS_NEW: float(fresh), CLIP: 1.0}
        needed = (kernels.first_pass or kernels.step).graph.scalars
        if missing := [name for name in needed if name not in scalars]:
            raise TypeError(f"{type(self._optimizer).__name__}.scalars gives no {missing[0]!r}")
        return scalars


def _is_counter(step: Any) -> bool:
    return type(step) is torch.Tensor and step.dtype is torch.int64 and step.is_cpu
