"""Slots that an optimizer keeps in place of its reference's, and the way from one to the other."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from lowbit.formats.base import Slot, WeightCopySlot


class Subject(NamedTuple):
    """The parameter whose slots are being translated."""

    param: Tensor
    group: Mapping[str, Any]
    step: int
    weight: Tensor | None  # this rank's part in full precision, if the translation `needs_weight`


class Translation:
    """A parameter's state has either the `own` slots or those of the `reference`, never both.

    Checkpoints of other libraries and `dense_state` have the reference's. Both directions take
    and give this rank's part of unquantized values, by the slots' names. Where only the saved
    shapes differ, both lists are empty.
    """

    own: tuple[Slot, ...] = ()
    reference: tuple[Slot, ...] = ()

    def to_reference(self, values: Mapping[str, Tensor], subject: Subject) -> dict[str, Tensor]:
        raise NotImplementedError

    def to_own(self, values: Mapping[str, Tensor], subject: Subject) -> dict[str, Tensor]:
        raise NotImplementedError

    def from_saved(self, state: Mapping[Any, Any], subject: Subject) -> Mapping[Any, Any]:
        """State that the reference has saved, with its tensors in the shapes of our slots."""
        return state

    def to_saved(self, state: dict[Any, Any], subject: Subject) -> dict[Any, Any]:
        """The other way."""
        return state

    @property
    def needs_weight(self) -> bool:
        return any(isinstance(slot, WeightCopySlot) for slot in self.reference)

    def other_form(self, slots: Collection[Slot]) -> tuple[Slot, ...]:
        """The slots that state cannot have beside these."""
        if any(slot in slots for slot in self.own[:1]):
            return self.reference
        return self.own if any(slot in slots for slot in self.reference[:1]) else ()
