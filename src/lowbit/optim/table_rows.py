"""The adapters of embedding tables, which `Muon` takes out of their group and gives to AdamW.

`param_groups` lists them among the hidden matrices, because its groups are part of the
checkpoints of every other optimizer too.
"""

import warnings
from collections.abc import Container, Iterable, Mapping
from typing import Any

from torch import Tensor

from lowbit.optim.muon_groups import divided, uses_muon
from lowbit.state.optimizer_view import Group


class WithTableRows(list[Tensor]):
    """A group's parameters, of which the `rows` are for AdamW with those `settings`.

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


def split(group: Group, is_row: list[bool], adamw_lr: Any) -> list[Group]:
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
