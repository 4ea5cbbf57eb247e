"""Entries of a live optimizer's state: reading one, converting it, and making it state again.

Other code writes into `optimizer.state`, so live state is read with a little more give than a
checkpoint is: a value that is assigned to a slot's own name replaces that slot.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from lowbit.backends.signals import signals_held_back
from lowbit.backends.tensors import plain_tensor
from lowbit.formats.base import Per, Slot, WeightCopySlot
from lowbit.sharding.dtensors import shard_of
from lowbit.state.entry import Entry, read_entry, saved_shape, shape_tensor
from lowbit.state.keys import RESIDUAL_KEYS, is_of_slots, is_quantized_key, our_part
from lowbit.state.offload import state_device
from lowbit.state.optimizer_view import ListedParam, OptimizerView
from lowbit.state.options import Precision
from lowbit.state.parameter_state import ParameterState
from lowbit.state.recode import recode
from lowbit.state.storage import EPS, Storage
from lowbit.state.translation import Translation


def entry_for(view: OptimizerView, member: ListedParam) -> Entry:
    """The parameter's live state, checked. It has no slots if there is none yet.

    Nothing is changed. If a slot has been assigned, the entry has all slots unquantized.
    """
    state = view.state.get(member.param, {})
    try:
        if not isinstance(state, dict):
            raise ValueError("its state is not a dictionary")
        if assigned := assigned_slots(state, view.algorithm.slots_for(member.group)):
            state = _with_assignments(view, member, state, assigned)
        return _read_live(view, member, state)
    except ValueError as error:
        raise ValueError(f"bad state for {view.describe(member.param_index)}: {error}") from None


def assigned_slots(state: Mapping[Any, Any], slots: tuple[Slot, ...]) -> dict[str, Any]:
    """What other code has assigned over our slots: None, or values beside quantized ones."""
    names = [slot.name for slot in slots if slot.per is Per.ELEMENT]
    found, quantized = {}, False
    for key, value in state.items():
        # A dict keeps its order, so a name that follows the codes was written after them.
        quantized = quantized or is_quantized_key(key)
        if key in names and (quantized or value is None):
            found[key] = value
    return found if "slots" in state else {}


def _with_assignments(
    view: OptimizerView, member: ListedParam, state: dict[Any, Any], assigned: dict[str, Any]
) -> dict[Any, Any]:
    """The same state with every slot under its own name. A slot that is None starts again."""
    state = {key: value for key, value in state.items() if key not in assigned}
    quantized = [key for key in state if is_quantized_key(key)]
    values = {}
    if {key.partition(":")[0] for key in quantized} - assigned.keys():
        # A slot may be stored relative to another, so it is decoded with that one's old value.
        old = _read_live(view, member, state)
        values = decoded(view, old, member.param).placed_like(member.param)
    elif "shape" in state and saved_shape(state) != member.param.shape:
        quantized += RESIDUAL_KEYS  # all else has been replaced, for a weight of a new shape
    state = {key: value for key, value in state.items() if key not in quantized}
    state |= values | assigned
    return state | {"slots": _count_slots(state, view.algorithm.slots_for(member.group))}


def _count_slots(state: Mapping[Any, Any], slots: tuple[Slot, ...]) -> int:
    held = {key.partition(":")[0] for key, x in our_part(state, slots).items() if x is not None}
    return len(held & {"residual", *(slot.name for slot in slots)})


def _read_live(view: OptimizerView, member: ListedParam, state: dict[Any, Any]) -> Entry:
    """Live state belongs to its parameter even after a reshape, and may have gained a slot."""
    if "shape" not in state or type(state.get("slots")) is not int:
        return read(view, member, state)
    count = max(state["slots"], _count_slots(state, view.algorithm.slots_for(member.group)))
    current = state | {"shape": shape_tensor(member.param, torch.device("cpu")), "slots": count}
    shape = saved_shape(state)
    try:
        return read(view, member, current)
    except ValueError as error:
        # Code that zeroes all of the state zeroes the shape too.
        if shape == member.param.shape or not any(shape):
            raise
        raise ValueError(
            f"its state is for shape {shape} ({error}). Change a parameter's size inside "
            "`with optimizer.dense_state():`, and give its state the new size there too"
        ) from None


def read(view: OptimizerView, member: ListedParam, state: Any) -> Entry:
    """Any state, checked as that of this parameter."""
    algorithm, (param, number, group) = view.algorithm, member
    known, needed = algorithm.slots_for(group), rule_for(view, member).slots
    if (translation := algorithm.translation) and isinstance(state, Mapping):
        needed = _in_form_held(translation, needed, state)
    return read_entry(state, param, number, known, needed, algorithm.dense_state_has_step(group))


def rule_for(view: OptimizerView, member: ListedParam) -> Any:
    is_quantized = Precision.of(member.group).encoding_for(member.param) is not None
    return view.algorithm.rule(member.group).for_parameter(member.param, is_quantized)


def _in_form_held(
    translation: Translation, slots: tuple[Slot, ...], state: Mapping[Any, Any]
) -> tuple[Slot, ...]:
    """These slots, or their other form if the state has that."""
    other = translation.other_form(slots)
    if not (keys := [key for key in state if is_of_slots(key, other)]):
        return slots
    replaced = translation.other_form(other)
    if rivals := [key for key in state if is_of_slots(key, replaced)]:
        raise ValueError(
            f"it has {keys[0]!r} beside {rivals[0]!r}, which stands for the same values. Remove "
            "what was added, and edit the state inside `with optimizer.dense_state():`"
        )
    return (*(slot for slot in slots if slot not in replaced), *other)


def converted(view: OptimizerView, member: ListedParam, entry: Entry, target: Storage) -> Entry:
    """A copy of the entry in another storage, where the parameter's state is kept."""
    param, shard = member.param, shard_of(member.param)
    eps = view.algorithm.scalars(member.group, entry.step + 1).get(EPS, 0.0)
    kept_on = state_device(param.device, view.offload)
    # Converting on the parameter's device gives the same result with and without offload.
    device = kept_on if entry.storage.buffers == target.buffers else param.device
    tensors = recode(entry.tensors, entry.storage, target, shard, device, view.backend, eps)
    residual = {key: plain_tensor(x, x.dtype, kept_on, True) for key, x in entry.residual.items()}
    copy = entry._replace(storage=target, tensors=tensors, residual=residual)
    return copy.on_state_device(param, view.offload)


def state_of(view: OptimizerView, entry: Entry, param: torch.Tensor) -> dict[str, Any]:
    return entry.on_state_device(param, view.offload).to_state(param, view.offload)


def decoded(view: OptimizerView, entry: Entry, param: torch.Tensor) -> Entry:
    """A copy of the slots in full precision, on the parameter's device, with no residual."""
    dense, where = replace(entry.storage, encoding=None), (shard_of(param), param.device)
    tensors = recode(entry.tensors, entry.storage, dense, *where, view.backend)
    return entry._replace(storage=dense, tensors=tensors, residual={})


def wanted_storage(member: ListedParam, entry: Entry) -> Storage:
    """The entry's slots in the group's format. Raises ValueError if shards would split a block."""
    encoding = Precision.of(member.group).encoding_for(member.param)
    if any(isinstance(slot, WeightCopySlot) for slot in entry.storage.slots):
        encoding = None  # until the next step makes an offset of it
    storage = replace(entry.storage, encoding=encoding)
    storage.check_fits(shard_of(member.param))
    return storage


def put(view: OptimizerView, member: ListedParam, new: Mapping[Any, Any]) -> None:
    """Replace our part of the state. The dict stays, since a wrapper may be holding on to it."""
    state = view.state.setdefault(member.param, ParameterState())
    with signals_held_back():
        for key in our_part(state, view.algorithm.slots_for(member.group)):
            del state[key]
        state.update(new)
