"""Moving an entry between an optimizer's own slots and its reference's: see `translation`."""

from dataclasses import replace

import torch

from lowbit.formats.base import Slot
from lowbit.state import live, master
from lowbit.state.entry import Entry
from lowbit.state.optimizer_view import ListedParam, OptimizerView
from lowbit.state.translation import Subject


def as_reference(view: OptimizerView, member: ListedParam, entry: Entry) -> Entry:
    """A copy of the slots as the reference has them, on the parameter's device."""
    if translation := view.algorithm.translation:
        entry = in_form_of(view, member, entry, translation.reference)
    return live.decoded(view, entry, member.param)


def as_wanted(view: OptimizerView, member: ListedParam, entry: Entry) -> Entry:
    """A copy in the group's format.

    A slot that is stored relative to the weight waits for the next step, because a program may
    load its weights after its optimizer.
    """
    translation = view.algorithm.translation
    if translation and not translation.needs_weight:
        entry = in_form_of(view, member, entry, live.rule_for(view, member).slots)
    return live.converted(view, member, entry, live.wanted_storage(member, entry))


@torch.inference_mode(False)
@torch.no_grad()
def in_form_of(
    view: OptimizerView, member: ListedParam, entry: Entry, slots: tuple[Slot, ...]
) -> Entry:
    """The entry itself, unless it has the other form than these slots. Then it is unquantized."""
    translation = view.algorithm.translation
    old = translation.other_form(slots) if translation else ()
    if not translation or not old or old[0] not in entry.storage.slots:
        return entry
    weight = master.own_part(view, member.param, entry) if translation.needs_weight else None
    dense = live.decoded(view, entry, member.param)
    translate = translation.to_reference if old is translation.own else translation.to_own
    new = translate(dense.tensors, Subject(member.param, member.group, entry.step, weight))
    held = {*entry.storage.slots, *translation.other_form(old)} - set(old)
    kept = tuple(slot for slot in view.algorithm.slots if slot in held)
    tensors = {slot.name: {**dense.tensors, **new}[slot.name] for slot in kept}
    return entry._replace(storage=replace(dense.storage, slots=kept), tensors=tensors)
