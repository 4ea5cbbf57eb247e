"""Turn a saved state dict, ours or another's, into live groups and state, changing nothing."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from lowbit.checkpoint import VERSION, VERSION_KEY, bitsandbytes, peers
from lowbit.state import live
from lowbit.state.entry import Entry
from lowbit.state.keys import BOOKKEEPING, copy_of_foreign_part, our_part
from lowbit.state.options import FORMAT_OPTIONS, SAVED_OPTIONS, UNSAVED_OPTIONS, Precision
from lowbit.state.parameter_state import ParameterState

if TYPE_CHECKING:
    from lowbit.optim.base import Optimizer
    from lowbit.optim.hyperparameters import Group

#: These say how a step was run, not what was trained. torch.compile may switch the first on.
_SWITCHED_OFF = ("capturable", "differentiable")
#: torch puts these into groups, so they say nothing about which algorithm a group is for.
_NEUTRAL_KEYS = {
    *("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"),
    *("param_names", "foreach", "fused", *_SWITCHED_OFF),
}


def read_checkpoint(
    optimizer: Optimizer, saved: Mapping[str, Any]
) -> tuple[list[Group], dict[Any, Any]]:
    """The groups to hand to torch, and all of `optimizer.state`. Raises ValueError if unfit."""
    saved_groups, saved_state = saved.get("param_groups"), saved.get("state")
    if not isinstance(saved_groups, list | tuple) or not isinstance(saved_state, Mapping):
        raise ValueError("an optimizer's state dict needs 'state' and 'param_groups'")
    live_groups = optimizer.param_groups
    if len(saved_groups) != len(live_groups):
        raise ValueError(
            f"the checkpoint has {len(saved_groups)} parameter groups, "
            f"and this optimizer has {len(live_groups)}"
        )
    groups, from_bnb = [], bitsandbytes.wrote(saved_state, saved_groups)
    for i, (current, group) in enumerate(zip(live_groups, saved_groups, strict=True)):
        try:
            if from_bnb and isinstance(group, Mapping):
                group = bitsandbytes.read_group(optimizer, group)
            groups.append(read_group(optimizer, current, group))
        except ValueError as error:
            raise ValueError(f"cannot load parameter group {i}: {error}") from None

    ids = [saved_id for group in groups for saved_id in group["params"]]
    state = {key: saved_state[key] for key in saved_state.keys() - set(ids)}
    for key, value in state.items():
        check_stray_entry(optimizer, key, value)
    unexplained: dict[str, None] = {}
    for (number, i, param), saved_id in zip(optimizer._numbered(), ids, strict=True):
        if saved_id not in saved_state:
            continue
        if isinstance(found := saved_state[saved_id], Mapping) and not found:
            state[param] = ParameterState()
            continue
        ours = VERSION_KEY in saved_groups[i]
        try:
            group = optimizer._settings_for(param, groups[i])
            entry, found = _read_any(optimizer, found, param, number, group, from_bnb)
            # Ours is copied as it is: a pending change of format then happens as it would have.
            target = entry.storage if ours else live.wanted_storage(entry, param, group)
        except ValueError as error:
            raise ValueError(f"bad state for {optimizer._describe(number)}: {error}") from None
        slots = optimizer._slots_for(group)
        state[param] = ParameterState(copy_of_foreign_part(found, slots, param.device))
        # A wrapper that was there when this was saved would have put its settings here too.
        if not ours and groups[i].keys() - live_groups[i].keys() - _NEUTRAL_KEYS:
            unexplained |= dict.fromkeys(map(repr, state[param]))
        if our_part(found, slots):
            entry = live.converted(optimizer, entry, target, param, group)
            state[param] |= live.state_of(optimizer, entry, param)
    if unexplained:
        warnings.warn(
            f"the checkpoint's state has {', '.join(unexplained)}, which "
            f"{type(optimizer).__name__} keeps but does not use. That is right for a wrapper's "
            "values, but not if another optimizer saved it",
            stacklevel=2,
        )
    _warn_of_new_formats(live_groups, groups)
    return groups, state


def check_stray_entry(optimizer: Optimizer, key: Any, value: Any) -> None:
    """Other code may keep values of its own in `state`, but none that pass for a parameter's."""
    if key in range(sum(len(group["params"]) for group in optimizer.param_groups)) or (
        isinstance(value, Mapping)
        and (isinstance(key, int) or our_part(value, optimizer.slots).keys() - set(BOOKKEEPING))
    ):
        raise ValueError(
            f"there is state for {key!r}, which is in no group. Other values in optimizer.state "
            "need a string as their key, and must not have the names of slots"
        )


def _read_any(
    optimizer: Optimizer, saved: Any, param: torch.Tensor, number: int, group: Group, from_bnb: bool
) -> tuple[Entry, Mapping[Any, Any]]:
    """The entry, and the state that it is from, which has torch's keys in place of a peer's."""
    if from_bnb:
        saved = bitsandbytes.read_state(optimizer, saved, param)
    elif peers.has_torchao_tensors(saved):
        saved = peers.from_torchao(saved)
    else:
        return live.read(optimizer, saved, param, number, group), saved
    entry = live.read(optimizer, saved, param, number, group)
    tensors = peers.with_lost_divisors(entry.tensors, entry.storage.slots)
    return entry._replace(tensors=tensors), saved


def read_group(optimizer: Optimizer, current: Group, saved: Any) -> Group:
    ids = saved.get("params") if isinstance(saved, Mapping) else None
    if not isinstance(ids, list | tuple) or not all(isinstance(x, int | str) for x in ids):
        raise ValueError("it has no list of 'params'")
    if len(ids) != len(current["params"]):
        raise ValueError(f"it has {len(ids)} parameters, and the live one {len(current['params'])}")
    ours = VERSION_KEY in saved
    if ours and (type(saved[VERSION_KEY]) is not int or not 1 <= saved[VERSION_KEY] <= VERSION):
        raise ValueError(
            f"its format version is {saved[VERSION_KEY]!r}, and this lowbit reads up to "
            f"{VERSION}; if it is newer, upgrade lowbit"
        )
    required = (*optimizer._signature_keys, *(SAVED_OPTIONS if ours else ()))
    if missing := [key for key in required if key not in saved]:
        name = type(optimizer).__name__
        raise ValueError(f"it lacks {missing}; was it saved by another optimizer than {name}?")

    for key in saved.keys() & optimizer.defaults.keys():
        if isinstance(optimizer.defaults[key], bool) and not isinstance(saved[key], int | None):
            raise ValueError(f"{key!r} must be True or False, not a {type(saved[key]).__name__}")

    group = {key: current[key] for key in optimizer.defaults if key in current} | dict(saved)
    group |= {key: False for key in _SWITCHED_OFF if key in group} | {VERSION_KEY: VERSION}
    if not ours:
        group |= {key: current[key] for key in SAVED_OPTIONS}
    group |= {key: optimizer.defaults[key] for key in UNSAVED_OPTIONS}
    optimizer._check_group(group, resumed=True)
    return {key: value for key, value in group.items() if key not in UNSAVED_OPTIONS}


def _warn_of_new_formats(live_groups: list[Group], groups: list[Group]) -> None:
    changes = {
        f"{key}={group[key]!r} in place of {current[key]!r}": None
        for current, group in zip(live_groups, groups, strict=True)
        if Precision.of(current) != Precision.of(group)
        for key in FORMAT_OPTIONS
        if current[key] != group[key]
    }
    if changes:
        warnings.warn(
            f"the checkpoint's own format is restored: {', '.join(changes)}. "
            "To convert the state, set the options in param_groups after loading.",
            stacklevel=2,
        )
