"""`Optimizer.dense_state`: state as torch.optim keeps it, for the length of a `with` block."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from lowbit.backends.tensors import is_plain
from lowbit.state import dtensors, live
from lowbit.state.entry import Entry
from lowbit.state.keys import our_part

if TYPE_CHECKING:
    from lowbit.optim.base import Optimizer
    from lowbit.optim.hyperparameters import Group


class _Place(NamedTuple):
    """Where a parameter is listed, and what it is like."""

    number: int
    group: Group
    kind: tuple[torch.Size, torch.dtype, torch.device]


class _Opened(NamedTuple):
    """A parameter's state as it was before the block."""

    entry: Entry
    contents: dict[Any, Any]


@contextmanager
def dense_state(optimizer: Optimizer, params: Sequence[torch.Tensor]) -> Iterator[None]:
    places, outer = _places(optimizer), optimizer._dense_params
    for param in params:
        if not isinstance(param, torch.Tensor):
            found = type(param).__name__
            raise TypeError(f"dense_state takes parameters one by one, as *params, not a {found}")
        if param not in places:
            raise ValueError("that tensor is not one of this optimizer's parameters")
    opened = _open(optimizer, {p: places[p] for p in params or places if p not in outer})
    optimizer._dense_params = outer.union(opened)
    try:
        yield
    except BaseException:
        with suppress(ValueError):  # the block's own error says more
            _close(optimizer, opened, places, interrupted=True)
        raise
    else:
        _close(optimizer, opened, places, interrupted=False)
    finally:
        optimizer._dense_params = outer


def _places(optimizer: Optimizer) -> dict[torch.Tensor, _Place]:
    optimizer._complete_groups()
    return {
        param: _Place(
            number,
            optimizer._settings_for(param, optimizer.param_groups[i]),
            (param.shape, param.dtype, param.device),
        )
        for number, i, param in optimizer._numbered()
    }


def _open(optimizer: Optimizer, places: dict[torch.Tensor, _Place]) -> dict[torch.Tensor, _Opened]:
    """Everything is checked and allocated before any state changes."""
    opened, views = {}, {}
    for param, (number, group, _) in places.items():
        entry = live.entry_for(optimizer, param, number, group)
        opened[param] = _Opened(entry, dict(optimizer.state.get(param, {})))
        views[param] = _dense_view(optimizer, entry, param)
    for param, view in views.items():
        if opened[param].contents:
            live.put(optimizer, param, places[param].group, view)
    return opened


@torch.inference_mode(False)
def _dense_view(optimizer: Optimizer, entry: Entry, param: torch.Tensor) -> dict[str, Any]:
    if not entry.step and not entry.tensors:
        return {}
    step = torch.tensor(entry.step, dtype=torch.int64, device="cpu")
    return {"step": step, **live.decoded(optimizer, entry, param).placed_like(param)}


def _close(
    optimizer: Optimizer,
    opened: dict[torch.Tensor, _Opened],
    before: dict[torch.Tensor, _Place],
    interrupted: bool,
) -> None:
    """Quantize what was opened, and the state of parameters that the block has brought in."""
    places = _places(optimizer)
    kept = {p for p in opened if p in places and places[p].kind == before[p].kind}
    closing = [p for p in places if p in opened or p not in before]
    edited, errors = {}, []
    for param in closing:
        old = opened[param] if param in kept else None
        try:
            edited[param] = _edited_entry(optimizer, param, places[param], old)
        except ValueError as error:
            errors.append(error)

    if (errors or interrupted) and len(kept) == len(opened) == len(closing):
        for param, (_, contents) in opened.items():
            optimizer.state.get(param, {}).clear()
            if contents:
                live.put(optimizer, param, places[param].group, contents)
        outcome = "the state is as it was before dense_state()"
    else:
        while edited:  # each fp32 copy is freed as soon as it has been quantized
            param, entry = edited.popitem()
            _store(optimizer, param, places[param].group, entry, opened.get(param))
        outcome = (
            "parameters were swapped or resized, so the old state cannot come back: this one's "
            "stays as dense_state() left it, to be put right before the next step"
        )
    if errors:
        raise ValueError(f"{errors[0]} ({outcome})")


def _edited_entry(
    optimizer: Optimizer, param: torch.Tensor, place: _Place, old: _Opened | None
) -> Entry | None:
    """None if the block has only read it. Quantizing it again would then add a little error."""
    ours = our_part(optimizer.state.get(param, {}), optimizer._slots_for(place.group))
    if old and _are_equal(ours, _dense_view(optimizer, old.entry, param)):
        return None
    entry = live.entry_for(optimizer, param, place.number, place.group)
    live.wanted_storage(entry, param, place.group)  # it raises now, while nothing is stored
    if old is None:
        return entry
    # Steps that are counted a second time must not draw the same noise a second time.
    number = old.entry.number if entry.step >= old.entry.step else place.number
    return entry._replace(number=number, residual=old.entry.residual)


def _are_equal(found: dict[str, Any], view: dict[str, Any]) -> bool:
    def is_same(a: Any, b: torch.Tensor) -> bool:
        a, b = dtensors.local(a), dtensors.local(b)
        plain = isinstance(a, torch.Tensor) and is_plain(a)
        alike = plain and (a.layout, a.device) == (b.layout, b.device)
        return alike and (a.is_meta or torch.equal(a, b))

    return found.keys() == view.keys() and all(is_same(found[key], x) for key, x in view.items())


def _store(
    optimizer: Optimizer,
    param: torch.Tensor,
    group: Group,
    entry: Entry | None,
    old: _Opened | None,
) -> None:
    state: dict[str, Any] = {}
    if entry is None:
        assert old is not None
        state = our_part(old.contents, optimizer._slots_for(group))
    elif entry.step or entry.slot_count:
        target = live.wanted_storage(entry, param, group)
        entry = live.converted(optimizer, entry, target, param, group)
        state = live.state_of(optimizer, entry, param)
    if state or param in optimizer.state:
        live.put(optimizer, param, group, state)
