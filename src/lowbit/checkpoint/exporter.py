"""Saving: our own state dict, and the one that the optimizer's torch namesake would have."""

import warnings
from dataclasses import replace
from typing import Any

import torch

from lowbit.checkpoint import VERSION_KEY
from lowbit.checkpoint.importer import check_stray_entry, read_group
from lowbit.state import forms, live
from lowbit.state.debt import Debt, warn_of_unguarded_debt
from lowbit.state.entry import Entry, saved_shape
from lowbit.state.keys import copy_of_foreign_part
from lowbit.state.optimizer_view import Group, ListedParam, OptimizerView
from lowbit.state.options import (
    CODEBOOKS,
    DEFAULTS,
    FACTORED,
    SAVED_OPTIONS,
    UNSAVED_OPTIONS,
    keep_codebook_of,
    make_plain,
)
from lowbit.state.translation import Subject

_OURS = (*SAVED_OPTIONS, FACTORED, CODEBOOKS, VERSION_KEY)


def make_fit_to_save(view: OptimizerView) -> None:
    """Let assigned slots take effect, and raise ValueError for all that loading would refuse."""
    params = view.params()
    # The options of this machine are not saved, so a bad one must not stand in the way.
    machine: dict[str, Any] = {key: x for key, x in DEFAULTS.items() if key in UNSAVED_OPTIONS}
    anywhere = view._replace(defaults=view.defaults | machine)
    for i, group in enumerate(view.groups):
        try:
            make_plain(group, view.defaults)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # they were given when the group was made
                read_group(anywhere, group, group | {"params": [0] * len(group["params"])})
        except ValueError as error:
            raise ValueError(f"cannot save parameter group {i}: {error}") from None
    _check_stray_entries(view, params)
    for member, listed in zip(view.members(), view.listed(), strict=True):
        # On "meta", state has no values to check.
        if member.param in view.state and not member.param.is_meta:
            keep_codebook_of(_settled(view, member).storage.encoding, listed.group)


def _settled(view: OptimizerView, member: ListedParam) -> Entry:
    """Check a parameter's state, and write it again if loading would read it differently."""
    entry, state = live.entry_for(view, member), view.state[member.param]
    if live.assigned_slots(state, view.algorithm.slots_for(member.group)):
        entry = forms.as_wanted(view, member, entry)
    elif "slots" not in state or (
        saved_shape(state) == member.param.shape and state["slots"] == entry.slot_count
    ):
        return entry
    live.put(view, member, live.state_of(view, entry, member.param))
    return entry


def _check_stray_entries(view: OptimizerView, params: list[torch.Tensor]) -> None:
    """Check the entries of `optimizer.state` that are under no parameter's key."""
    listed = set(map(id, params))
    for key, value in list(view.state.items()):
        if not isinstance(key, torch.Tensor):
            check_stray_entry(view, key, value)
        elif id(key) not in listed:
            if not isinstance(value, dict) or value:
                raise ValueError(
                    f"cannot save: optimizer.state has an entry for a tensor of shape "
                    f"{tuple(key.shape)} that is in no group; delete it, or put the tensor back"
                )
            del view.state[key]  # merely looking a tensor up has made it


def dense_state_dict(view: OptimizerView, saved_groups: list[Group]) -> dict[str, Any]:
    """`saved_groups` are those of our own state dict, which number the parameters."""
    groups = [{key: x for key, x in group.items() if key not in _OURS} for group in saved_groups]
    ids = [saved_id for group in groups for saved_id in group["params"]]
    state = {key: x for key, x in view.state.items() if not isinstance(key, torch.Tensor)}
    for member, saved_id in zip(view.listed(), ids, strict=True):
        if view.state.get(member.param) and (values := _dense_values(view, member)):
            state[saved_id] = values
    return {"state": state, "param_groups": groups}


def _dense_values(view: OptimizerView, member: ListedParam) -> dict[Any, Any]:
    param, algorithm = member.param, view.algorithm
    entry, translation = live.entry_for(view, member), algorithm.translation
    if translation:
        entry = forms.in_form_of(view, member, entry, translation.reference)
    entry = entry._replace(residual={})
    entry = live.converted(view, member, entry, replace(entry.storage, encoding=None))
    values: dict[Any, Any] = entry.placed_like(param)
    if values and translation:
        values = translation.to_saved(values, Subject(param, member.group, entry.step, None))
    if values and algorithm.dense_state_has_step(member.group):
        values = {"step": torch.tensor(entry.step, dtype=torch.float32, device="cpu")} | values
    warn_of_unguarded_debt(Debt.of(view.state[param]), param)
    slots = algorithm.slots_for(member.group)
    return values | copy_of_foreign_part(view.state[param], slots, param.device)
