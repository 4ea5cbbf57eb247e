"""`Optimizer.dense_state`: state as torch.optim keeps it, for the length of a `with` block."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch

from lowbit.backends.tensors import is_plain
from lowbit.sharding import dtensors
from lowbit.state import forms, live
from lowbit.state.entry import Entry
from lowbit.state.keys import our_part
from lowbit.state.optimizer_view import ListedParam, OptimizerView


class _Opened(NamedTuple):
    """A parameter and its state as they were before the block."""

    kind: tuple[Any, ...]
    entry: Entry
    state: dict[Any, Any]


@contextmanager
def dense_state(
    current: Callable[[], OptimizerView], params: Sequence[torch.Tensor]
) -> Iterator[None]:
    """It asks for the `current` view again at the end, since the block may replace them."""
    view = current()
    members = {member.param: member for member in view.members()}
    for param in params:
        if not isinstance(param, torch.Tensor):
            found = type(param).__name__
            raise TypeError(f"dense_state takes parameters one by one, as *params, not a {found}")
        if param not in members:
            raise ValueError("that tensor is not one of this optimizer's parameters")
    chosen = {p: members[p] for p in params or members if p not in view.dense_params}
    opened = _open(view, chosen)
    view.dense_params.update(opened)
    try:
        yield
    except BaseException:
        with suppress(ValueError):  # the block's own error says more
            _close(current(), opened, set(members), interrupted=True)
        raise
    else:
        _close(current(), opened, set(members), interrupted=False)
    finally:
        view.dense_params.difference_update(opened)


def _kind(param: torch.Tensor) -> tuple[Any, ...]:
    return param.shape, param.dtype, param.device


def _open(
    view: OptimizerView, members: dict[torch.Tensor, ListedParam]
) -> dict[torch.Tensor, _Opened]:
    """Everything is checked and allocated before any state changes."""
    opened, views = {}, {}
    for param, member in members.items():
        entry = live.entry_for(view, member)
        opened[param] = _Opened(_kind(param), entry, dict(view.state.get(param, {})))
        views[param] = _dense_view(view, member, entry)
    for param, shown in views.items():
        if opened[param].state:
            live.put(view, members[param], shown)
    return opened


@torch.inference_mode(False)
def _dense_view(view: OptimizerView, member: ListedParam, entry: Entry) -> dict[str, Any]:
    if not entry.step and not entry.tensors:
        return {}
    step = torch.tensor(entry.step, dtype=torch.int64, device="cpu")
    return {"step": step, **forms.as_reference(view, member, entry).placed_like(member.param)}


def _close(
    view: OptimizerView,
    opened: dict[torch.Tensor, _Opened],
    listed_before: set[torch.Tensor],
    interrupted: bool,
) -> None:
    """Quantize what was opened, and the state of parameters that the block has brought in."""
    members = {member.param: member for member in view.members()}
    kept = {p for p in opened if p in members and _kind(p) == opened[p].kind}
    closing = [p for p in members if p in opened or p not in listed_before]
    edited, errors = {}, []
    for param in closing:
        old = opened[param] if param in kept else None
        try:
            edited[param] = _edited_entry(view, members[param], old)
        except ValueError as error:
            errors.append(error)

    if (errors or interrupted) and len(kept) == len(opened) == len(closing):
        for param, before in opened.items():
            view.state.get(param, {}).clear()
            if before.state:
                live.put(view, members[param], before.state)
        outcome = "the state is as it was before dense_state()"
    else:
        while edited:  # each fp32 copy is freed as soon as it has been quantized
            param, entry = edited.popitem()
            _store(view, members[param], entry, opened.get(param))
        outcome = (
            "parameters were swapped or resized, so the old state cannot come back: this one's "
            "stays as dense_state() left it, to be put right before the next step"
        )
    if errors:
        raise ValueError(f"{errors[0]} ({outcome})")


def _edited_entry(view: OptimizerView, member: ListedParam, old: _Opened | None) -> Entry | None:
    """None if the block has only read it. Quantizing it again would then add a little error."""
    slots = view.algorithm.slots_for(member.group)
    ours = our_part(view.state.get(member.param, {}), slots)
    if old and _are_equal(ours, _dense_view(view, member, old.entry)):
        return None
    entry = live.entry_for(view, member)
    live.wanted_storage(member, entry)  # it raises now, while nothing is stored
    if old is None:
        return entry
    # Steps that are counted a second time must not draw the same noise a second time.
    number = old.entry.number if entry.step >= old.entry.step else member.param_index
    return entry._replace(number=number, residual=old.entry.residual)


def _are_equal(found: dict[str, Any], shown: dict[str, Any]) -> bool:
    def is_same(a: Any, b: torch.Tensor) -> bool:
        a, b = dtensors.local(a), dtensors.local(b)
        plain = isinstance(a, torch.Tensor) and is_plain(a)
        alike = plain and (a.layout, a.device) == (b.layout, b.device)
        return alike and (a.is_meta or torch.equal(a, b))

    return found.keys() == shown.keys() and all(is_same(found[key], x) for key, x in shown.items())


def _store(
    view: OptimizerView, member: ListedParam, entry: Entry | None, old: _Opened | None
) -> None:
    state: dict[str, Any] = {}
    if entry is None:
        assert old is not None
        state = our_part(old.state, view.algorithm.slots_for(member.group))
    elif entry.step or entry.slot_count:
        state = live.state_of(view, forms.as_wanted(view, member, entry), member.param)
    if state or member.param in view.state:
        live.put(view, member, state)
