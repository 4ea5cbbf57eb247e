"""Saving: our own state dict, and the one that the optimizer's torch namesake would have."""

import warnings
from dataclasses import replace
from typing import Any

import torch

from lowbit.checkpoint import VERSION_KEY
from lowbit.checkpoint.importer import check_stray_entry, read_group
from lowbit.state import forms, live
from lowbit.state.contents import Contents, Group, Member
from lowbit.state.debt import Debt, warn_of_unguarded_debt
from lowbit.state.entry import Entry, saved_shape
from lowbit.state.keys import copy_of_foreign_part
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


def make_fit_to_save(contents: Contents) -> None:
    """Let assigned slots take effect, and raise ValueError for all that loading would refuse."""
    params = contents.params()
    # The options of this machine are not saved, so a bad one must not stand in the way.
    machine: dict[str, Any] = {key: x for key, x in DEFAULTS.items() if key in UNSAVED_OPTIONS}
    anywhere = contents._replace(defaults=contents.defaults | machine)
    for i, group in enumerate(contents.groups):
        try:
            make_plain(group, contents.defaults)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # they were given when the group was made
                read_group(anywhere, group, group | {"params": [0] * len(group["params"])})
        except ValueError as error:
            raise ValueError(f"cannot save parameter group {i}: {error}") from None
    _check_stray_entries(contents, params)
    for member, listed in zip(contents.members(), contents.listed(), strict=True):
        # On "meta", state has no values to check.
        if member.param in contents.state and not member.param.is_meta:
            keep_codebook_of(_settled(contents, member).storage.encoding, listed.group)


def _settled(contents: Contents, member: Member) -> Entry:
    """Check a parameter's state, and write it again if loading would read it differently."""
    entry, state = live.entry_for(contents, member), contents.state[member.param]
    if live.assigned_slots(state, contents.algorithm.slots_for(member.group)):
        entry = forms.as_wanted(contents, member, entry)
    elif "slots" not in state or (
        saved_shape(state) == member.param.shape and state["slots"] == entry.slot_count
    ):
        return entry
    live.put(contents, member, live.state_of(contents, entry, member.param))
    return entry


def _check_stray_entries(contents: Contents, params: list[torch.Tensor]) -> None:
    """Check the entries of `optimizer.state` that are under no parameter's key."""
    listed = set(map(id, params))
    for key, value in list(contents.state.items()):
        if not isinstance(key, torch.Tensor):
            check_stray_entry(contents, key, value)
        elif id(key) not in listed:
            if not isinstance(value, dict) or value:
                raise ValueError(
                    f"cannot save: optimizer.state has an entry for a tensor of shape "
                    f"{tuple(key.shape)} that is in no group; delete it, or put the tensor back"
                )
            del contents.state[key]  # merely looking a tensor up has made it


def dense_state_dict(contents: Contents, saved_groups: list[Group]) -> dict[str, Any]:
    """`saved_groups` are those of our own state dict, which number the parameters."""
    groups = [{key: x for key, x in group.items() if key not in _OURS} for group in saved_groups]
    ids = [saved_id for group in groups for saved_id in group["params"]]
    state = {key: x for key, x in contents.state.items() if not isinstance(key, torch.Tensor)}
    for member, saved_id in zip(contents.listed(), ids, strict=True):
        if contents.state.get(member.param) and (values := _dense_values(contents, member)):
            state[saved_id] = values
    return {"state": state, "param_groups": groups}


def _dense_values(contents: Contents, member: Member) -> dict[Any, Any]:
    param, algorithm = member.param, contents.algorithm
    entry, translation = live.entry_for(contents, member), algorithm.translation
    if translation:
        entry = forms.in_form_of(contents, member, entry, translation.reference)
    entry = entry._replace(residual={})
    entry = live.converted(contents, member, entry, replace(entry.storage, encoding=None))
    values: dict[Any, Any] = entry.placed_like(param)
    if values and translation:
        values = translation.to_saved(values, Subject(param, member.group, entry.step, None))
    if values and algorithm.dense_state_has_step(member.group):
        values = {"step": torch.tensor(entry.step, dtype=torch.float32, device="cpu")} | values
    warn_of_unguarded_debt(Debt.of(contents.state[param]), param)
    slots = algorithm.slots_for(member.group)
    return values | copy_of_foreign_part(contents.state[param], slots, param.device)
