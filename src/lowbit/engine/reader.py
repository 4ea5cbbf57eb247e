"""Finding a batch's tensors at every step, and checking that they are as they were prepared.

Like `survey`, it works on whole columns. It keeps no tensor from step to step, since frameworks
rebind weights and move state in order to free memory.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, repeat
from operator import add, attrgetter, itemgetter
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from lowbit.backends.fingerprints import fingerprints
from lowbit.backends.jobs import Located, addresses
from lowbit.engine.counters import Counters
from lowbit.engine.frameworks import has_any_fsdp1
from lowbit.engine.noise_number import needs_mixing
from lowbit.engine.preparation import Prepared
from lowbit.engine.survey import Survey
from lowbit.engine.tracing import GRADIENT
from lowbit.formats.weights import WEIGHT
from lowbit.state import dtensors
from lowbit.state.options import which_are_pinned

#: By name, this rank's part of one tensor of each parameter.
Columns: TypeAlias = dict[str, Sequence[Tensor]]


class Found(NamedTuple):
    """What a batch has to work on in one step."""

    survey: Survey
    tensors: Columns  # by the names of the buffers
    counters: Counters
    steps: list[int]  # for each parameter the number of this step, 1 more than its counter


class Reader:
    """Reads the tensors of parameters that have the same `Prepared.batch_key`."""

    def __init__(self, members: Sequence[Prepared]) -> None:
        self._members, self._first = members, members[0]
        self._state_names = [spec.key for spec in self._first.plan.specs]
        self._draws_noise = self._first.plan.kernels.update.graph.draws_noise
        self._counters = Counters(array("Q"))
        self._addresses_with_memory: dict[str, array[int]] = {}

    def read(self, survey: Survey) -> Found | None:
        """Returns None unless all is as it was when the parameters were prepared."""
        expected = self._expected
        try:
            if list(chain.from_iterable(map(dict.keys, survey.states))) != expected.state_keys:
                return None
            numbers, columns = self._columns(survey)
            if self._first.dtensor_descriptions and not self._is_placed_as_before(survey):
                return None
        except (AttributeError, KeyError, TypeError):  # its state or gradient is of another kind
            return None
        seen = fingerprints(list(chain.from_iterable(columns.values())))
        if not (
            seen
            and seen.kinds == expected.kinds
            and set(map(type, numbers)) == {int}
            and numbers == expected.numbers
            and which_are_pinned(survey.params) == expected.pins
            and not has_any_fsdp1(survey.params)
            and not self._has_lazy_view(columns)
        ):
            return None
        count = len(numbers)
        for i, (name, column) in enumerate(columns.items()):
            columns[name] = column = Located(column, seen.addresses[i * count : (i + 1) * count])
            if column.addresses != self._addresses_with_memory.get(name):
                if not _have_memory(column):
                    return None
                self._addresses_with_memory[name] = column.addresses
        found = self._found(survey, columns)
        is_unmixed = self._draws_noise and needs_mixing(numbers[0], min(found.steps) - 1)
        return None if is_unmixed else found

    def read_unchecked(self, survey: Survey) -> Found:
        """For use straight after the parameters have been prepared."""
        return self._found(survey, self._columns(survey)[1])

    def _columns(self, survey: Survey) -> tuple[list[int], Columns]:
        """The numbers in the noise, and the tensors in the order of `Prepared.kinds`."""
        keys = self._first.state_keys
        values = list(chain.from_iterable(map(dict.values, survey.states)))

        def of_state(key: str) -> list[Any]:
            return values[keys.index(key) :: len(keys)]

        weight, stored, *_ = self._first.plan.operands
        columns: Columns = {"step": of_state("step"), WEIGHT: survey.params}
        if weight.is_int8:
            parts = list(map(attrgetter("parts"), survey.params))
            columns |= {x.name: list(map(itemgetter(x.name), parts)) for x in weight.buffers}
        for buffer in stored.buffers:
            columns[buffer.name] = (
                [gradient.tensors[buffer.name] for gradient in survey.gradients]
                if stored.encoding
                else survey.gradients
            )
        columns.update(zip(self._state_names, map(of_state, self._state_names), strict=True))
        if self._first.dtensor_descriptions:
            columns = {name: list(map(dtensors.local, x)) for name, x in columns.items()}
        return of_state("number"), columns

    def _found(self, survey: Survey, columns: Columns) -> Found:
        if (where := addresses(columns.pop("step"))) != self._counters.addresses:
            self._counters = Counters(where)
        steps = list(map(add, self._counters.read(), repeat(1)))
        return Found(survey, columns, self._counters, steps)

    def _is_placed_as_before(self, survey: Survey) -> bool:
        small = self._first.plan.storage.small_slots
        of_state = [map(itemgetter(x), survey.states) for x in self._state_names if x not in small]
        columns = (map(dtensors.description_of, x) for x in (survey.params, *of_state))
        return list(zip(*columns, strict=True)) == self._expected.dtensor_descriptions

    def _has_lazy_view(self, columns: Columns) -> bool:
        """A fingerprint does not show that values are yet to be conjugated or negated."""
        if self._first.plan.storage.dtype.is_complex:
            return any(x.is_conj() or x.is_neg() for x in chain.from_iterable(columns.values()))
        return any(map(Tensor.is_neg, chain(columns[WEIGHT], columns.get(GRADIENT, ()))))

    @cached_property
    def _expected(self) -> _Expected:
        members = self._members
        kinds = [x.kinds for x in members if x.kinds]  # with any left out, no check can pass
        return _Expected(
            state_keys=[*self._first.state_keys] * len(members),
            kinds=array("q", list(chain.from_iterable(zip(*kinds, strict=True)))),
            numbers=[x.noise_number for x in members],
            pins=[x.is_pinned for x in members],
            dtensor_descriptions=[x.dtensor_descriptions for x in members],
        )


class _Expected(NamedTuple):
    """What the members' preparation found, in the form in which `read` compares it."""

    state_keys: list[Any]
    kinds: array[int]
    numbers: list[int]
    pins: list[bool]
    dtensor_descriptions: list[tuple[Any, ...]]


def _have_memory(column: Located) -> bool:
    """Without memory, a tensor has its offset as its address.

    That is so once a framework has freed it, and for autograd's stand-in for zeros.
    """
    if 0 not in column.addresses and not any(map(Tensor.storage_offset, column)):
        return True
    pairs = zip(column, column.addresses, strict=True)
    return all(address != x.storage_offset() * x.itemsize or not x.numel() for x, address in pairs)
