"""Getting one parameter ready to step."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from lowbit.backends.base import Job, Kernel, Scalars
from lowbit.engine import frameworks
from lowbit.engine.checks import check_parameter, usable_gradient
from lowbit.engine.modes.accumulator import Accumulator
from lowbit.engine.noise_number import may_stand_still, mixed_number, needs_mixing
from lowbit.engine.plan import Kernels, Plan, Planner, planner_for
from lowbit.engine.reductions import gradient_norm
from lowbit.engine.rule import IS_NEW
from lowbit.engine.tracing import CLIP
from lowbit.ir.layout import real_view
from lowbit.ir.noise import key_for
from lowbit.optim.hyperparameters import Group
from lowbit.state import live
from lowbit.state.dtensors import local
from lowbit.state.options import Precision, clip_limit
from lowbit.state.parameter_state import ParameterState
from lowbit.state.weight import residual_for

if TYPE_CHECKING:
    from lowbit.optim.base import Optimizer

_ONE = torch.ones((), dtype=torch.int64, device="cpu")


class Update(NamedTuple):
    """One parameter's step, checked and ready to run."""

    param: torch.Tensor
    group: Group
    plan: Plan
    job: Job  # on this rank's part
    counter: torch.Tensor
    new_state: dict[str, Any] | None  # if a slot starts now, or the number changes


class Preparation:
    """Everything that can go wrong with a parameter does so here, before any weight changes."""

    def __init__(self, optimizer: Optimizer) -> None:
        optimizer._refuse_inside_dense_state("a step")
        self._optimizer, self._limit = optimizer, clip_limit(optimizer.defaults)
        if self._limit is not None:
            frameworks.check_clipping()
        self._factor: torch.Tensor | None = None
        self._planners: dict[int, tuple[Group, Planner]] = {}  # by the id of the group it holds
        self.scalars: dict[tuple[int, int, bool], dict[str, float | torch.Tensor]] = {}

    def update_for(
        self, number: int, i: int, param: torch.Tensor, grad: torch.Tensor | Accumulator
    ) -> Update:
        optimizer = self._optimizer
        group = optimizer._settings_for(param, optimizer.param_groups[i])
        planner = self.planner_of(group)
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
        held = plan.state_tensors(state, param) if _has_counters(state) else None
        if held is None:
            state, fresh = _state_for(optimizer, plan, param, number, group)
            held = [local(state[spec.key]) for spec in plan.specs]
            if fresh:  # slots must not look started unless the step really happens
                optimizer.state.setdefault(param, ParameterState())  # its place in the order
            else:  # at once, so that only one parameter is held in two formats
                live.put(optimizer, param, group, state)
        step = state["step"].item() + 1
        scalars = self.scalars_of(group, step, fresh, plan.kernels)
        tensors = [local(param), *held, *grads]
        if plan.storage.dtype.is_complex:
            tensors = list(map(real_view, tensors))
        new_state = state if fresh else None
        if plan.kernels.step.graph.draws_noise and needs_mixing(state["number"], step - 1):
            weight, dense_grad = plan.operands.weight, None
            if may_stand_still(param, weight):
                dense_grad = grad.dense() if isinstance(grad, Accumulator) else grad
            stored, backend = tensors[: len(weight.buffers)], optimizer.defaults["backend"]
            mixed = mixed_number(state["number"], param, weight, stored, dense_grad, backend)
            state = new_state = {**state, "number": mixed}
        job = Job(tensors, plan.layout, scalars, key_for(group["seed"], state["number"], step))
        return Update(param, group, plan, job, state["step"], new_state)

    def clip(self, gradients: Iterable[tuple[Kernel | None, Job, torch.Tensor]]) -> None:
        """Put the factor that clips them into the scalars. The first call's holds for the step."""
        if self._limit is not None and self.scalars:
            if self._factor is None:
                norm = self._optimizer.grad_norm = gradient_norm(gradients)
                self._factor = (self._limit / (norm + 1e-6)).clamp(max=1)
            for scalars in self.scalars.values():
                scalars[CLIP] = self._factor

    def planner_of(self, group: Group) -> Planner:
        if known := self._planners.get(id(group)):
            return known[1]
        optimizer = self._optimizer
        optimizer._make_plain(group)
        rule, machine = optimizer.rule(group), map(optimizer.defaults.get, ("backend", "offload"))
        frameworks.check_rule(rule, type(optimizer).__name__)
        if strays := [slot for slot in rule.slots if slot not in optimizer.slots]:
            raise TypeError(f"{type(optimizer).__name__}.slots lacks its rule's {strays[0]}")
        switches = bool(group.get("maximize")), self._limit is not None
        planner = planner_for(rule, Precision.of(group), *machine, *switches)
        self._planners[id(group)] = group, planner
        return planner

    def scalars_of(self, group: Group, step: int, fresh: bool, kernels: Kernels) -> Scalars:
        if known := self.scalars.get((id(group), step, fresh)):
            return known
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
        residual=residual_for(
            plan.shard.shape, plan.home, plan.operands.weight.residual, entry.residual
        ),
    )
    return live.state_of(optimizer, entry, param), bool(added.slots)


def count_step(counters: list[torch.Tensor]) -> None:
    """A plain 1 would be wrapped in a tensor for each of them."""
    torch._foreach_add_(counters, _ONE, alpha=1)


def _has_counters(state: Any) -> bool:
    if not isinstance(state, dict) or type(state.get("number")) is not int:
        return False
    step = state.get("step")
    return type(step) is torch.Tensor and step.dtype is torch.int64 and step.is_cpu
