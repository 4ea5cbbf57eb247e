"""Saving: our own state dict, and the one that the optimizer's torch namesake would have."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from lowbit.checkpoint import VERSION_KEY
from lowbit.checkpoint.importer import check_stray_entry, read_group
from lowbit.state import live
from lowbit.state.entry import Entry, saved_shape
from lowbit.state.keys import copy_of_foreign_part
from lowbit.state.options import CODEBOOKS, SAVED_OPTIONS, keep_codebook_of

if TYPE_CHECKING:
    from lowbit.optim.base import Optimizer
    from lowbit.optim.hyperparameters import Group

_OURS = (*SAVED_OPTIONS, CODEBOOKS, VERSION_KEY)


def make_fit_to_save(optimizer: Optimizer) -> None:
    """Let assigned slots take effect, and raise ValueError for all that loading would refuse."""
    optimizer._complete_groups()
    for i, group in enumerate(optimizer.param_groups):
        try:
            optimizer._make_plain(group)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # they were given when the group was made
                read_group(optimizer, group, group | {"params": [0] * len(group["params"])})
        except ValueError as error:
            raise ValueError(f"cannot save parameter group {i}: {error}") from None
    listings = list(optimizer._numbered())
    _check_stray_entries(optimizer, [param for _, _, param in listings])
    for number, i, param in listings:
        if param in optimizer.state and not param.is_meta:  # there, state has no values to check
            group = optimizer._settings_for(param, optimizer.param_groups[i])
            entry = _settled(optimizer, param, number, group)
            keep_codebook_of(entry.storage.encoding, optimizer.param_groups[i])


def _settled(optimizer: Optimizer, param: torch.Tensor, number: int, group: Group) -> Entry:
    """Check a parameter's state, and write it again if loading would read it differently."""
    entry, state = live.entry_for(optimizer, param, number, group), optimizer.state[param]
    if live.assigned_slots(state, optimizer._slots_for(group)):
        target = live.wanted_storage(entry, param, group)
        entry = live.converted(optimizer, entry, target, param, group)
    elif "slots" not in state or (
        saved_shape(state) == param.shape and state["slots"] == entry.slot_count
    ):
        return entry
    live.put(optimizer, param, group, live.state_of(optimizer, entry, param))
    return entry


def _check_stray_entries(optimizer: Optimizer, params: list[torch.Tensor]) -> None:
    """Those of `optimizer.state` that are under no parameter's key."""
    listed = set(map(id, params))
    for key, value in list(optimizer.state.items()):
        if not isinstance(key, torch.Tensor):
            check_stray_entry(optimizer, key, value)
        elif id(key) not in listed:
            if not isinstance(value, dict) or value:
                raise ValueError(
                    f"cannot save: optimizer.state has an entry for a tensor of shape "
                    f"{tuple(key.shape)} that is in no group; delete it, or put the tensor back"
                )
            del optimizer.state[key]  # merely looking a tensor up has made it


def dense_state_dict(optimizer: Optimizer) -> dict[str, Any]:
    groups = [
        {key: value for key, value in group.items() if key not in _OURS}
        for group in optimizer.state_dict()["param_groups"]
    ]
    ids = [saved_id for group in groups for saved_id in group["params"]]
    state = {key: x for key, x in optimizer.state.items() if not isinstance(key, torch.Tensor)}
    for (number, i, param), saved_id in zip(optimizer._numbered(), ids, strict=True):
        if not optimizer.state.get(param):
            continue
        group = optimizer.param_groups[i]
        entry = live.entry_for(optimizer, param, number, group)
        entry = entry._replace(residual={})
        entry = live.converted(
            optimizer, entry, replace(entry.storage, encoding=None), param, group
        )
        values: dict[Any, Any] = entry.placed_like(param)
        if values and optimizer._torch_counts_steps(group):
            values = {"step": torch.tensor(entry.step, dtype=torch.float32, device="cpu")} | values
        slots = optimizer._slots_for(group)
        if values := values | copy_of_foreign_part(optimizer.state[param], slots, param.device):
            state[saved_id] = values
    return {"state": state, "param_groups": groups}
