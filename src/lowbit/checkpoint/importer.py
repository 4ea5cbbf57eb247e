"""Turn a saved state dict, ours or another's, into live groups and state, changing nothing."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from lowbit.checkpoint import VERSION, VERSION_KEY, bitsandbytes, peers
from lowbit.sharding import dtensors
from lowbit.state import forms, live
from lowbit.state.entry import Entry
from lowbit.state.keys import BOOKKEEPING, copy_of_foreign_part, foreign_part, our_part
from lowbit.state.optimizer_view import Group, ListedParam, OptimizerView
from lowbit.state.options import FACTORED, FORMAT_OPTIONS, SAVED_OPTIONS, UNSAVED_OPTIONS, Precision
from lowbit.state.parameter_state import ParameterState
from lowbit.state.translation import Subject

#: These say how a step was run, not what was trained. torch.compile may switch the first on.
_SWITCHED_OFF = ("capturable", "differentiable")
#: torch puts these into groups, so they say nothing about which algorithm a group is for.
_NEUTRAL_KEYS = {
    *("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"),
    *("param_names", "foreach", "fused", *_SWITCHED_OFF),
}


def read_checkpoint(
    view: OptimizerView, saved: Mapping[str, Any]
) -> tuple[list[Group], dict[Any, Any]]:
    """The groups to hand to torch, and all of `optimizer.state`. Raises ValueError if unfit."""
    saved_groups, saved_state = saved.get("param_groups"), saved.get("state")
    if not isinstance(saved_groups, list | tuple) or not isinstance(saved_state, Mapping):
        raise ValueError(
            "an optimizer's state dict needs 'state' and 'param_groups'; pass what "
            "optimizer.state_dict() returned, and not the whole checkpoint"
        )
    params, from_bnb = view.params(), bitsandbytes.wrote(saved_state, saved_groups)
    groups = _read_groups(view, saved_groups, from_bnb)
    ids = [saved_id for group in groups for saved_id in group["params"]]
    state = {key: saved_state[key] for key in saved_state.keys() - set(ids)}
    for key, value in state.items():
        check_stray_entry(view, key, value)

    listed = list(map(ListedParam, params, range(len(params)), view.for_each_param(groups)))
    group_numbers = view.for_each_param(range(len(groups)))
    unexplained: dict[str, None] = {}
    for member, i, saved_id in zip(view.with_settings(listed), group_numbers, ids, strict=True):
        if saved_id in saved_state:
            ours = VERSION_KEY in saved_groups[i]
            found = _read_state(view, member, saved_state[saved_id], ours, from_bnb)
            state[member.param] = found
            # A wrapper that was there when this was saved would have put its settings here too.
            if not ours and groups[i].keys() - view.groups[i].keys() - _NEUTRAL_KEYS:
                foreign = foreign_part(found, view.algorithm.slots_for(member.group))
                unexplained |= dict.fromkeys(map(repr, foreign))
    if unexplained:
        warnings.warn(
            f"the checkpoint's state has {', '.join(unexplained)}, which {view.name} keeps "
            "but does not use. That is right for a wrapper's values, but not if another "
            "optimizer saved it",
            stacklevel=2,
        )
    _warn_of_new_formats(view.groups, groups)
    return groups, state


def _read_groups(view: OptimizerView, saved_groups: Sequence[Any], from_bnb: bool) -> list[Group]:
    if len(saved_groups) != len(view.groups):
        raise ValueError(
            f"the checkpoint has {len(saved_groups)} parameter groups, and this optimizer has "
            f"{len(view.groups)}; build it with the same groups as the one that was saved"
        )
    groups = []
    for i, (current, group) in enumerate(zip(view.groups, saved_groups, strict=True)):
        try:
            if from_bnb and isinstance(group, Mapping):
                group = bitsandbytes.read_group(view, group)
            groups.append(read_group(view, current, group))
        except ValueError as error:
            raise ValueError(f"cannot load parameter group {i}: {error}") from None
    return groups


def _read_state(
    view: OptimizerView, member: ListedParam, saved: Any, ours: bool, from_bnb: bool
) -> ParameterState:
    if isinstance(saved, Mapping) and not saved:
        return ParameterState()
    if isinstance(saved, dict) and not dtensors.is_dtensor(member.param):
        saved = {key: dtensors.plain_if_on_one_rank(x) for key, x in dict.items(saved)}
    try:
        if (translation := view.algorithm.translation) and not ours:
            subject = Subject(member.param, member.group, 0, None)
            saved = translation.from_saved(saved, subject) if isinstance(saved, Mapping) else saved
        entry, saved = _read_any(view, member, saved, from_bnb)
        if not ours:
            live.wanted_storage(member, entry)  # it raises if the shards would split a block
    except ValueError as error:
        raise ValueError(
            f"bad state for {view.describe(member.param_index)}: {error}. Nothing was loaded; "
            "check that the checkpoint is whole, and is of this model and this kind of optimizer"
        ) from None
    slots = view.algorithm.slots_for(member.group)
    state = ParameterState(copy_of_foreign_part(saved, slots, member.param.device))
    if our_part(saved, slots):
        if ours:  # copied as it is: a pending change of format then happens as it would have
            entry = live.converted(view, member, entry, entry.storage)
        else:
            entry = forms.as_wanted(view, member, entry)
        state |= live.state_of(view, entry, member.param)
    return state


def check_stray_entry(view: OptimizerView, key: Any, value: Any) -> None:
    """Other code may keep values of its own in `state`, but none that pass for a parameter's."""
    if key in range(sum(len(group["params"]) for group in view.groups)) or (
        isinstance(value, Mapping)
        and (
            isinstance(key, int) or our_part(value, view.algorithm.slots).keys() - set(BOOKKEEPING)
        )
    ):
        raise ValueError(
            f"there is state for {key!r}, which is in no group. Other values in optimizer.state "
            "need a string as their key, and must not have the names of slots"
        )


def _read_any(
    view: OptimizerView, member: ListedParam, saved: Any, from_bnb: bool
) -> tuple[Entry, Mapping[Any, Any]]:
    """The entry, and the state that it is from, which has torch's keys in place of a peer's."""
    if from_bnb:
        saved = bitsandbytes.read_state(view, saved, member.param)
    elif peers.has_torchao_tensors(saved):
        saved = peers.from_torchao(saved)
    else:
        return live.read(view, member, saved), saved
    entry = live.read(view, member, saved)
    tensors = peers.with_lost_divisors(entry.tensors, entry.storage.slots)
    return entry._replace(tensors=tensors), saved


def read_group(view: OptimizerView, current: Group, saved: Any) -> Group:
    ids = saved.get("params") if isinstance(saved, Mapping) else None
    if not isinstance(ids, list | tuple) or not all(isinstance(x, int | str) for x in ids):
        raise ValueError("it has no list of 'params'")
    if len(ids) != len(current["params"]):
        raise ValueError(
            f"it has {len(ids)} parameters, and the live one {len(current['params'])}; give the "
            "optimizer the same parameters as the one that was saved"
        )
    ours = VERSION_KEY in saved
    if ours and (type(saved[VERSION_KEY]) is not int or not 1 <= saved[VERSION_KEY] <= VERSION):
        raise ValueError(
            f"its format version is {saved[VERSION_KEY]!r}, and this lowbit reads up to "
            f"{VERSION}; if it is newer, upgrade lowbit"
        )
    required = (*view.algorithm.identifying_keys, *(SAVED_OPTIONS if ours else ()))
    if missing := [key for key in required if key not in saved]:
        name = view.name
        raise ValueError(f"it lacks {missing}; was it saved by another optimizer than {name}?")

    for key in saved.keys() & view.defaults.keys():
        if isinstance(view.defaults[key], bool) and not isinstance(saved[key], int | None):
            raise ValueError(f"{key!r} must be True or False, not a {type(saved[key]).__name__}")

    group = {key: current[key] for key in view.defaults if key in current} | dict(saved)
    group |= {key: False for key in _SWITCHED_OFF if key in group} | {VERSION_KEY: VERSION}
    if not ours:
        group |= {key: current[key] for key in (*SAVED_OPTIONS, FACTORED) if key in current}
    elif FACTORED in group:
        group[FACTORED] = saved.get(FACTORED, False)
    group |= {key: view.defaults[key] for key in UNSAVED_OPTIONS}
    view.algorithm.check_whole_group(group, resumed=True)
    return {key: value for key, value in group.items() if key not in UNSAVED_OPTIONS}


def _warn_of_new_formats(live_groups: list[Group], groups: list[Group]) -> None:
    changes = {
        f"{key}={group.get(key, False)!r} in place of {current.get(key, False)!r}": None
        for current, group in zip(live_groups, groups, strict=True)
        for key in (*FORMAT_OPTIONS * (Precision.of(current) != Precision.of(group)), FACTORED)
        if current.get(key, False) != group.get(key, False)
    }
    if changes:
        warnings.warn(
            f"the checkpoint's own format is restored: {', '.join(changes)}. "
            "To change it, set the options in param_groups after loading, or rewrite the file "
            "with `lowbit convert`.",
            stacklevel=2,
        )
