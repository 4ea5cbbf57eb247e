"""Which of `Muon`'s parameters get Muon, and which get AdamW."""

import warnings
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from lowbit.frameworks import zero
from lowbit.optim.adam import check_moments
from lowbit.state import options
from lowbit.state.optimizer_view import Group

ADAMW: Group = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 1e-2}


def uses_muon(group: Group) -> bool:
    return bool(group.get("use_muon", True))


def suits_muon(param: Tensor, group: Group) -> bool:
    """A 3-D tensor may as well be a convolution, so it has to be asked for."""
    is_stack = param.dim() == 3 and "use_muon" in group
    return (param.dim() == 2 or is_stack) and not param.is_complex()


def checked_settings(adamw: Mapping[str, Any]) -> Group:
    """A plain copy of `Muon`'s argument."""
    if not isinstance(adamw, Mapping):
        raise TypeError(f"adamw must be a dict of settings, not a {type(adamw).__name__}")
    valid = (*ADAMW, *options.SAVED_OPTIONS)
    for key in adamw.keys() - set(valid):
        raise ValueError(f"adamw can have {', '.join(valid)}, not {key!r}")
    if zero.fills_in_defaults():
        raise ValueError(
            "ZeroRedundancyOptimizer needs the same groups on every rank, so Muon cannot split "
            "them; give it lowbit.param_groups(model, adamw={...})"
        )
    settings = {**options.DEFAULTS, **ADAMW, **adamw}
    options.check(settings)
    check_moments(settings)
    return {key: tuple(x) if key == "betas" else x for key, x in adamw.items()}


def split(group: Group, adamw_lr: Any) -> list[Group]:
    """The group's matrices, then its other parameters in a group for AdamW. Neither is empty."""
    given = group["params"]
    if not uses_muon(group) or isinstance(given, set):  # torch refuses a set
        return [group]
    group["params"] = entries = [given] if isinstance(given, Tensor) else list(given)

    def is_for_adamw(entry: Any) -> bool:
        param = entry[1] if isinstance(entry, tuple) else entry  # it may have a name
        return isinstance(param, Tensor) and not suits_muon(param, group)

    for_adamw = list(map(is_for_adamw, entries))
    return divided(group, for_adamw, adamw_lr) if any(for_adamw) else [group]


def divided(group: Group, for_adamw: list[bool], adamw_lr: Any) -> list[Group]:
    """The group with the parameters that stay, if any do, and then a group with those for AdamW."""
    pairs = list(zip(group["params"], for_adamw, strict=True))
    matrices, others = [x for x, moves in pairs if not moves], [x for x, moves in pairs if moves]
    # Its eps and learning rates, a scheduler's too, are of the sizes that suit Muon.
    shared = {key: x for key, x in group.items() if key != "eps" and not f"_{key}".endswith("_lr")}
    for key in group.keys() & {"lr", "initial_lr"}:
        shared[key] = adamw_lr if group[key] else 0.0  # a frozen group stays so
    parts = group | {"params": matrices}, shared | {"params": others, "use_muon": False}
    return [part for part in parts if part["params"]]


class WithTableRows(list[Tensor]):
    """A group's parameters, of which the `rows` are for AdamW with those `settings`.

    The rows are adapters of embedding tables. `param_groups` lists them among the hidden matrices,
    because its groups are part of the checkpoints of every other optimizer too.
    torch copies it into a plain list, so no optimizer keeps it.
    """

    def __init__(self, params: Iterable[Tensor], rows: Container[Tensor], settings: Group) -> None:
        super().__init__(params)
        self.rows, self.settings = rows, settings


def which_are_rows(group: Group) -> list[bool]:
    """For each of the parameters. It is empty if none is to move."""
    params = group.get("params")
    if not isinstance(params, WithTableRows) or not uses_muon(group):
        return []
    is_row = [param in params.rows for param in params]
    return is_row if any(is_row) else []


def split_off_rows(group: Group, is_row: list[bool], adamw_lr: Any) -> list[Group]:
    *matrices, rows = divided(group, is_row, adamw_lr)
    return [*matrices, rows | group["params"].settings]


def regrouped(saved: Any, live: list[Group], moved: Mapping[int, list[bool]]) -> Any:
    """A state dict in the live groups, if it is from 0.2 or before, which gave Muon the rows.

    `moved` has, by the number of each group of rows, `which_are_rows` of the group they came from.
    """
    for number, is_row in moved.items():
        origin = number if all(is_row) else number - 1
        try:
            groups, state = list(saved["param_groups"]), dict(saved["state"])
            old = groups[origin]
            if not uses_muon(old) or len(old["params"]) != len(is_row):
                continue
            *matrices, rows = divided(old, is_row, adamw_lr=None)
            rows = live[number] | {"params": rows["params"]}
            if old.get("initial_lr"):  # it is as far along the schedule as the matrices are
                rows.setdefault("initial_lr", rows["lr"])
                rows["lr"] = rows["initial_lr"] * old["lr"] / old["initial_lr"]
            state = {key: x for key, x in state.items() if key not in rows["params"]}
        except (TypeError, LookupError, AttributeError):
            break  # loading says what is wrong with it
        groups[origin : origin + 1] = [*matrices, rows]
        saved = saved | {"param_groups": groups, "state": state}
        warnings.warn(
            "this checkpoint gave Muon the adapters of an embedding. They now get AdamW, with "
            f"fresh state, in group {number}. After loading a scheduler of your own, set its "
            "base_lrs to the groups' 'initial_lr'",
            stacklevel=3,
        )
    return saved


def is_cycled(group: Group) -> bool:
    """OneCycleLR and CyclicLR leave this key in the groups whose momentum they cycle."""
    return "max_momentum" in group and not uses_muon(group)


def with_cycled_beta1(group: Group) -> Group:
    """A scheduler writes "momentum" to every group, since `Muon.defaults` has no "betas"."""
    if not is_cycled(group):
        return group
    return group | {"betas": (group["momentum"], *group["betas"][1:])}


def overruled_beta1s(groups: Sequence[Group]) -> dict[int, Any]:
    """By the group's number, each `betas[0]` that differs from the cycled one."""
    cycled = {i: group for i, group in enumerate(groups) if is_cycled(group)}
    return {i: x["betas"][0] for i, x in cycled.items() if x["betas"][0] != x["momentum"]}


def warn_of_filled_in_defaults(group: Group, defaults: Group) -> None:
    for key in group.keys() & ADAMW.keys() if zero.fills_in_defaults() else ():
        if group[key] == defaults.get(key) != ADAMW[key]:
            warnings.warn(
                f"ZeroRedundancyOptimizer gives Muon's {key} to the groups for AdamW too; "
                f"set theirs with param_groups(model, adamw={{{key!r}: ...}})",
                stacklevel=3,
            )


def warn_of_doubtful_split(groups: Sequence[Group], is_split_by_shape: bool) -> None:
    if is_split_by_shape and any("use_muon" not in group for group in groups):
        warnings.warn(
            "Muon takes every matrix, since bare tensors do not show which are embeddings and "
            "output layers. Those train better with AdamW: give Muon lowbit.param_groups(model), "
            "or under Trainer use lowbit.integrations.transformers.attach",
            stacklevel=3,
        )
    left_out = [x for group in groups if not uses_muon(group) for x in group["params"]]
    taken = [x for group in groups if uses_muon(group) for x in group["params"]]
    stacked = sum(param.numel() for param in left_out if param.dim() == 3)
    total = sum(param.numel() for param in (*left_out, *taken))
    if 2 * stacked > total:
        warnings.warn(
            f"{stacked / total:.0%} of the parameters are 3-D, and get AdamW and not Muon. If they "
            "are stacked experts, use lowbit.param_groups(model, experts=True)",
            stacklevel=3,
        )
