"""Entries of a live optimizer's state: reading one, converting it, and making it state again.

Other code writes into `optimizer.state`, so live state is read with a little more give than a
checkpoint is: a value that is assigned to a slot's own name replaces that slot.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from lowbit.backends.tensors import plain_tensor
from lowbit.formats.base import Slot
from lowbit.state.dtensors import shard_of
from lowbit.state.entry import Entry, read_entry, saved_shape, shape_tensor
from lowbit.state.keys import RESIDUAL_KEYS, is_quantized_key, our_part
from lowbit.state.offload import home_of
from lowbit.state.options import Precision
from lowbit.state.parameter_state import ParameterState
from lowbit.state.recode import recode
from lowbit.state.storage import EPS, Storage

if TYPE_CHECKING:
    from lowbit.optim.base import Optimizer
    from lowbit.optim.hyperparameters import Group


def entry_for(optimizer: Optimizer, param: torch.Tensor, number: int, group: Group) -> Entry:
    """The parameter's live state, checked. It has no slots if there is none yet.

    Nothing is changed. If a slot has been assigned, the entry has all slots unquantized.
    """
    state = optimizer.state.get(param, {})
    try:
        if not isinstance(state, dict):
            raise ValueError("its state is not a dictionary")
        if assigned := assigned_slots(state, optimizer._slots_for(group)):
            state = _with_assignments(optimizer, state, assigned, param, number, group)
        return _read_live(optimizer, state, param, number, group)
    except ValueError as error:
        raise ValueError(f"bad state for {optimizer._describe(number)}: {error}") from None


def assigned_slots(state: Mapping[Any, Any], slots: tuple[Slot, ...]) -> dict[str, Any]:
    """What other code has assigned over our slots: None, or values beside quantized ones."""
    names, found, quantized = [slot.name for slot in slots], {}, False
    for key, value in state.items():
        # A dict keeps its order, so a name that follows the codes was written after them.
        quantized = quantized or is_quantized_key(key)
        if key in names and (quantized or value is None):
            found[key] = value
    return found if "slots" in state else {}


def _with_assignments(
    optimizer: Optimizer,
    state: dict[Any, Any],
    assigned: dict[str, Any],
    param: torch.Tensor,
    number: int,
    group: Group,
) -> dict[Any, Any]:
    """The same state with every slot under its own name. A slot that is None starts again."""
    state = {key: value for key, value in state.items() if key not in assigned}
    quantized = [key for key in state if is_quantized_key(key)]
    values = {}
    if {key.partition(":")[0] for key in quantized} - assigned.keys():
        # A slot may be stored relative to another, so it is decoded with that one's old value.
        old = _read_live(optimizer, state, param, number, group)
        values = decoded(optimizer, old, param).placed_like(param)
    elif "shape" in state and saved_shape(state) != param.shape:
        quantized += RESIDUAL_KEYS  # all else has been replaced, for a weight of a new shape
    state = {key: value for key, value in state.items() if key not in quantized}
    state |= values | assigned
    return state | {"slots": _count_slots(state, optimizer._slots_for(group))}


def _count_slots(state: Mapping[Any, Any], slots: tuple[Slot, ...]) -> int:
    held = {key.partition(":")[0] for key, x in our_part(state, slots).items() if x is not None}
    return len(held & {"residual", *(slot.name for slot in slots)})


def _read_live(
    optimizer: Optimizer, state: dict[Any, Any], param: torch.Tensor, number: int, group: Group
) -> Entry:
    """Live state belongs to its parameter even after a reshape, and may have gained a slot."""
    if "shape" not in state or type(state.get("slots")) is not int:
        return read(optimizer, state, param, number, group)
    count = max(state["slots"], _count_slots(state, optimizer._slots_for(group)))
    current = state | {"shape": shape_tensor(param, torch.device("cpu")), "slots": count}
    shape = saved_shape(state)
    try:
        return read(optimizer, current, param, number, group)
    except ValueError as error:
        if shape == param.shape or not any(shape):  # code that zeroes all state zeroes this too
            raise
        raise ValueError(
            f"its state is for shape {shape} ({error}). Change a parameter's size inside "
            "`with optimizer.dense_state():`, and give its state the new size there too"
        ) from None


def read(optimizer: Optimizer, state: Any, param: torch.Tensor, number: int, group: Group) -> Entry:
    needed, counts = optimizer.rule(group).slots, optimizer._torch_counts_steps(group)
    return read_entry(state, param, number, optimizer._slots_for(group), needed, counts)


def converted(
    optimizer: Optimizer, entry: Entry, target: Storage, param: torch.Tensor, group: Group
) -> Entry:
    """A copy of the entry in another storage, where the parameter's state is kept."""
    eps = optimizer.scalars(group, entry.step + 1).get(EPS, 0.0)
    backend, offload = optimizer.defaults["backend"], optimizer.defaults["offload"]
    home = home_of(param.device, offload)
    # Converting on the parameter's device gives the same result with and without offload.
    device = home if entry.storage.buffers == target.buffers else param.device
    tensors = recode(entry.tensors, entry.storage, target, shard_of(param), device, backend, eps)
    residual = {key: plain_tensor(x, x.dtype, home, True) for key, x in entry.residual.items()}
    return entry._replace(storage=target, tensors=tensors, residual=residual).at_home(
        param, offload
    )


def state_of(optimizer: Optimizer, entry: Entry, param: torch.Tensor) -> dict[str, Any]:
    offload = optimizer.defaults["offload"]
    return entry.at_home(param, offload).to_state(param, offload)


def decoded(optimizer: Optimizer, entry: Entry, param: torch.Tensor) -> Entry:
    """A copy of the slots in full precision, on the parameter's device, with no residual."""
    dense, where = replace(entry.storage, encoding=None), (shard_of(param), param.device)
    tensors = recode(entry.tensors, entry.storage, dense, *where, optimizer.defaults["backend"])
    return entry._replace(storage=dense, tensors=tensors, residual={})


def wanted_storage(entry: Entry, param: torch.Tensor, group: Group) -> Storage:
    """The entry's slots in the group's format. Raises ValueError if shards would split a block."""
    storage = replace(entry.storage, encoding=Precision.of(group).encoding_for(param))
    storage.check_fits(shard_of(param))
    return storage


def put(optimizer: Optimizer, param: torch.Tensor, group: Group, new: Mapping[Any, Any]) -> None:
    """Replace our part of the state. The dict stays, since a wrapper may be holding on to it."""
    state = optimizer.state.setdefault(param, ParameterState())
    for key in our_part(state, optimizer._slots_for(group)):
        del state[key]
    state.update(new)
