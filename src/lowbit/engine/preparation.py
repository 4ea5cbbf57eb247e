"""Getting one parameter ready to step.

Everything that can go wrong with a parameter does so here, before any weight changes. This is
slow, so the result is kept for as long as `Batch.read` finds that nothing about it has changed.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowbit.backends.fingerprints import fingerprints
from lowbit.backends.jobs import Job, Region
from lowbit.backends.tensors import bytes_spanned, has_memory
from lowbit.engine.checks import check_parameter, usable_gradient
from lowbit.engine.feedback import drop_debt_record, warn_without_feedback
from lowbit.engine.noise_id import may_stand_still, mixed_noise_id, needs_mixing
from lowbit.engine.params_to_step import ParamsToStep, QuantizedGradient
from lowbit.engine.plan import Plan, Settings, plan_for
from lowbit.engine.tracing import GRADIENT, dense_gradient
from lowbit.formats.weights import WEIGHT
from lowbit.ir.layout import real_view
from lowbit.ir.noise import key_for
from lowbit.sharding import dtensors
from lowbit.sharding.sharded_jobs import with_global_indices
from lowbit.state import forms, live
from lowbit.state.keys import RESIDUAL_KEYS, is_of_slots
from lowbit.state.optimizer_view import ListedParam, OptimizerView
from lowbit.state.options import is_pinned
from lowbit.state.parameter_state import ParameterState
from lowbit.state.weight import residual_for, tensors_of


class Prepared(NamedTuple):
    """All that is known about a parameter that is fit to step. It holds no tensor."""

    plan: Plan
    settings: Settings
    #: Equal for parameters that can share their launches.
    batch_key: Hashable
    #: Its job's shape in a shared launch. None if it needs launches of its own.
    region: Region | None
    weight_bytes: int  # see `bytes_spanned`
    noise_id: int
    first_noise_key: int  # that of step 0
    has_new_slot: bool
    #: If its state is put in place only once the step has happened, as it is at a first step.
    has_pending_state: bool

    # The rest is what a later step compares, to see whether this still holds.
    #: Of the counter, the weight, the gradient's parts and the state's. None if it is used once.
    kinds: Sequence[int] | None
    state_keys: tuple[Any, ...]  # in order
    is_pinned: bool
    dtensor_descriptions: tuple[Any, ...]


def prepare(todo: ParamsToStep, position: int, settings: Settings) -> Prepared:
    """This also puts the gradient and the state that the kernels are to use into `todo`."""
    view, member, given = todo.view, todo.listed(position), todo.gradients[position]
    param = member.param
    plan, gradient = _checked(view, member, given, settings)
    if plan.has_int8_weight:
        warn_without_feedback(view, member.group, plan.rule, plan.storage)
    if not plan.has_int8_weight or (plan.rule.momentum and not plan.trace.feedback):
        drop_debt_record(view, member)
    state, has_new_slot = _fitting_state(view, member, plan)
    parts = gradient.tensors if isinstance(gradient, QuantizedGradient) else {GRADIENT: gradient}
    of_state = {spec.key: dtensors.local(state[spec.key]) for spec in plan.specs}
    tensors = {**tensors_of(param), **parts, **of_state}
    job = Job({name: real_view(tensor) for name, tensor in tensors.items()}, plan.layout)

    is_pending = has_new_slot
    if plan.update_kernel.graph.draws_noise and needs_mixing(state["number"], int(state["step"])):
        state, is_pending = {**state, "number": _new_noise_id(view, member, plan, state, job)}, True
    todo.gradients[position], todo.states[position] = gradient, state

    is_for_once = is_pending or gradient is not given
    seen = None if is_for_once else fingerprints([state["step"], *tensors.values()])
    state_keys = tuple(dict.keys(state))
    sharded = [x for x in (param, *(state[key] for key in of_state)) if dtensors.is_dtensor(x)]
    kind = (dtensors.is_dtensor(param), dtensors.sharding_key(param), param.is_complex())
    shape = plan.shard if plan.trace.uses_rows_or_columns else None  # see `SmallValues`
    kernels = plan.update_kernel, *plan.phase_kernels.values()
    return Prepared(
        plan=plan,
        settings=settings,
        batch_key=_token_for((kernels, *kind, shape, has_new_slot, is_pending, state_keys)),
        region=_shared_region(plan, job, param),
        weight_bytes=bytes_spanned(tensors[WEIGHT]),
        noise_id=state["number"],
        first_noise_key=key_for(settings.seed, state["number"], 0),
        has_new_slot=has_new_slot,
        has_pending_state=is_pending,
        kinds=seen.kinds if seen else None,
        state_keys=state_keys,
        is_pinned=is_pinned(param),
        dtensor_descriptions=tuple(map(dtensors.description_of, sharded)),
    )


@lru_cache(maxsize=1024)
def _token_for(key: Hashable) -> object:
    """An object that stands for the key, and is quicker to hash."""
    return object()


def _checked(
    view: OptimizerView,
    member: ListedParam,
    gradient: Tensor | QuantizedGradient,
    settings: Settings,
) -> tuple[Plan, Tensor | QuantizedGradient]:
    """The parameter's plan, and its gradient in a form that a kernel can read."""
    param, algorithm = member.param, view.algorithm
    try:
        check_parameter(param)
        algorithm.check_parameter_suits(param, member.group)
        if isinstance(gradient, QuantizedGradient):
            return plan_for(settings, param, gradient.encoding), gradient
        gradient = usable_gradient(param, gradient, algorithm.takes_sparse_gradients)
        return plan_for(settings, param, gradient.dtype), gradient
    except ValueError as error:
        raise RuntimeError(f"cannot step {view.describe(member.param_index)}: {error}") from None


def _fitting_state(
    view: OptimizerView, member: ListedParam, plan: Plan
) -> tuple[dict[str, Any], bool]:
    """State that fits the plan, and whether a slot is new in it.

    With a new slot it is not yet in the optimizer, because a slot must not look started unless
    its first step really happens.
    """
    state = view.state.get(member.param)
    if isinstance(state, dict) and _fits(view, dict(state), plan, member.param):
        return state, False
    entry = forms.in_form_of(view, member, live.entry_for(view, member), plan.storage.slots)
    old = entry.storage.slots
    if entry.tensors or entry.residual:
        entry = live.converted(view, member, entry, replace(plan.storage, slots=old))
    slots = tuple(x for x in view.algorithm.slots if x in old or x in plan.storage.slots)
    added = replace(plan.storage, slots=tuple(slot for slot in slots if slot not in old))
    residual = plan.operands.weight.residual
    entry = entry._replace(
        storage=replace(plan.storage, slots=slots),
        tensors={**entry.tensors, **added.zeros(plan.shard, plan.state_device)},
        residual=residual_for(plan.shard.shape, plan.state_device, residual, entry.residual),
    )
    state = live.state_of(view, entry, member.param)
    if added.slots:
        view.state.setdefault(member.param, ParameterState())  # its place in the order
        return state, True
    live.put(view, member, state)  # at once, so that only one parameter is in two formats
    return view.state[member.param], False


def _fits(view: OptimizerView, state: Mapping[Any, Any], plan: Plan, param: Tensor) -> bool:
    """Is the state exactly what the kernels expect? Frameworks write straight into it."""
    step = state.get("step")
    if type(step) is not Tensor or (step.dtype, step.dim(), step.is_cpu) != (torch.int64, 0, True):
        return False
    if not has_memory(step):
        return False
    small = plan.storage.small_slots
    for key, dtype, shape in plan.specs:
        tensor = state.get(key)
        if dtensors.is_dtensor(param) and key not in small:
            tensor = dtensors.local(tensor) if dtensors.is_placed_like(tensor, param) else None
        if (
            type(tensor) is not Tensor
            or (tensor.dtype, tensor.shape, tensor.device) != (dtype, shape, plan.state_device)
            or tensor.layout is not torch.strided
            or not (tensor.is_contiguous() and has_memory(tensor))
            or tensor.is_conj()
            or tensor.is_neg()
        ):
            return False
    # A slot may have been assigned beside its codes, and an unused residual would go stale.
    slots, translation = plan.storage.slots, view.algorithm.translation
    slots += translation.other_form(slots) if translation else ()
    held = sum(key in RESIDUAL_KEYS or is_of_slots(key, slots) for key in state)
    return held == len(plan.specs) and type(state.get("number")) is int


def _new_noise_id(
    view: OptimizerView, member: ListedParam, plan: Plan, state: Mapping[str, Any], job: Job
) -> int:
    """The noise id, with the weight's checksum mixed in."""
    param, (weight, stored, *_), gradient = member.param, plan.operands, None
    if may_stand_still(param, weight):
        gradient = dense_gradient(stored, job.tensors, plan.shard, param.device, view.backend)
    return mixed_noise_id(state["number"], param, weight, job.tensors, gradient, view.backend)


def _shared_region(plan: Plan, job: Job, param: Tensor) -> Region | None:
    """Whatever needs scratch memory goes alone, so that a failure falls between two tensors."""
    kernel = plan.update_kernel
    if plan.steps_alone or not plan.layout.size or not kernel.can_share_launch(job):
        return None
    first, *others = with_global_indices(kernel.graph, job, plan.shard, param.is_complex())
    return first.region if first.tensors is job.tensors and not others else None
