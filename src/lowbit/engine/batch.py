"""Parameters that share their launches, and the check that their tensors are as they were.

A batch keeps no tensor from step to step, since frameworks rebind weights and move state in order
to free memory. It finds them all again at every step, a whole column at a time.
"""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import cached_property
from itertools import chain, repeat
from operator import add, attrgetter, itemgetter, sub
from typing import Any, TypeAlias

from torch import Tensor

from lowbit.backends.base import Launcher
from lowbit.backends.fingerprints import fingerprints
from lowbit.backends.jobs import Located, addresses
from lowbit.engine.params_to_step import ParamsToStep, distinct
from lowbit.engine.plan import PhaseName
from lowbit.engine.preparation import Prepared
from lowbit.engine.small_values import SmallValues
from lowbit.engine.sums import BlockSums, MatrixSums
from lowbit.engine.tracing import GRADIENT
from lowbit.formats.weights import WEIGHT
from lowbit.sharding import dtensors
from lowbit.sharding.fsdp1 import FSDP1_MARK
from lowbit.state.options import PIN_MARK
from lowbit.state.weight import tensors_of

#: By the names of the buffers, this rank's part of one tensor of each parameter.
Columns: TypeAlias = dict[str, Sequence[Tensor]]

_value_of = attrgetter("value")


class Batch:
    """Parameters with the same kernels. One that cannot share a launch is a batch by itself.

    Attributes:
        positions: of its parameters in the `ParamsToStep`.
        prepared: what has been prepared for each.
        first: the first of those. All but its shapes holds for the others too.
        plan: that one's plan.
    """

    def __init__(self, prepared: Mapping[int, Prepared]) -> None:
        self.positions, self.prepared = list(prepared), list(prepared.values())
        self.first, self.plan = self.prepared[0], self.prepared[0].plan
        self.first_noise_keys = [x.first_noise_key for x in self.prepared]
        self._state_names = [spec.key for spec in self.plan.specs]
        self._addresses_with_memory: dict[str, array[int]] = {}
        self._sums: dict[PhaseName, BlockSums | MatrixSums] = {}
        # Each of these is stored in one tuple with what it follows from. Ctrl-C cannot part them.
        self._counters: tuple[Sequence[int], list[ctypes.c_int64]] = (), []
        self._sharing: tuple[list[int], list[tuple[int, int]], list[int]] = [], [], []

    def read(
        self, todo: ParamsToStep, is_checked: bool = False
    ) -> tuple[Columns, list[int]] | None:
        """Its tensors, and the number of each parameter's coming step.

        Unless `is_checked`, it gives None if anything is not as it was when it was prepared.
        """
        columns = self._columns(todo)[1] if is_checked else self._checked_columns(todo)
        if columns is None:
            return None
        # This goes straight to the counters' memory, since torch takes a microsecond for each.
        if (where := addresses(columns.pop("step"))) != self._counters[0]:
            self._counters = where, list(map(ctypes.c_int64.from_address, where))
        steps = list(map(add, map(_value_of, self._counters[1]), repeat(1)))
        # Other code has then set a counter back to zero, which calls for a new noise id.
        needs_new_noise = self.plan.update_kernel.graph.draws_noise and 1 in steps
        return None if needs_new_noise and not is_checked else (columns, steps)

    def count(self, steps: Sequence[int]) -> None:
        """Write to the counters that the last `read` has found."""
        list(map(setattr, self._counters[1], repeat("value"), steps))

    def _checked_columns(self, todo: ParamsToStep) -> Columns | None:
        try:
            keys = list(chain.from_iterable(map(dict.keys, todo.states)))
            if keys != self._expected_keys:
                return None
            noise_ids, columns = self._columns(todo)
            if self.first.dtensor_descriptions and not self._is_placed_as_before(todo):
                return None
        except (AttributeError, KeyError, TypeError):  # its state or gradient is of another kind
            return None
        seen = fingerprints(list(chain.from_iterable(columns.values())))
        pins = list(map(hasattr, todo.params, repeat(PIN_MARK)))
        if (
            not seen
            or set(map(type, noise_ids)) != {int}
            or (seen.kinds, noise_ids, pins) != self._expected
            or any(map(hasattr, todo.params, repeat(FSDP1_MARK)))
            or self._has_lazy_view(columns)
        ):
            return None
        count = len(noise_ids)
        for i, (name, column) in enumerate(columns.items()):
            columns[name] = column = Located(column, seen.addresses[i * count : (i + 1) * count])
            if column.addresses != self._addresses_with_memory.get(name):
                if not _have_memory(column):
                    return None
                self._addresses_with_memory[name] = column.addresses
        return columns

    @cached_property
    def _expected_keys(self) -> list[Any]:
        return [*self.first.state_keys] * len(self.prepared)

    @cached_property
    def _expected(self) -> tuple[array[int], list[int], list[bool]]:
        """The kinds of its tensors, its noise ids and its pins, as preparation found them."""
        kinds = [x.kinds for x in self.prepared if x.kinds]  # with any left out, no check can pass
        by_column = array("q", list(chain.from_iterable(zip(*kinds, strict=True))))
        return by_column, [x.noise_id for x in self.prepared], [x.is_pinned for x in self.prepared]

    def _columns(self, todo: ParamsToStep) -> tuple[list[int], Columns]:
        """The noise ids, and the tensors in the order of `Prepared.kinds`."""
        keys = self.first.state_keys
        values = list(chain.from_iterable(map(dict.values, todo.states)))

        def of_state(key: str) -> list[Any]:
            return values[keys.index(key) :: len(keys)]

        weight, stored, *_ = self.plan.operands
        columns: Columns = {"step": of_state("step"), WEIGHT: todo.params}
        if self.plan.has_int8_weight:
            parts = list(map(tensors_of, todo.params))
            columns |= {x.name: list(map(itemgetter(x.name), parts)) for x in weight.buffers}
        for buffer in stored.buffers:
            columns[buffer.name] = (
                [gradient.tensors[buffer.name] for gradient in todo.gradients]
                if stored.encoding
                else todo.gradients
            )
        columns.update(zip(self._state_names, map(of_state, self._state_names), strict=True))
        if self.first.dtensor_descriptions:
            columns = {name: list(map(dtensors.local, x)) for name, x in columns.items()}
        return of_state("number"), columns

    def _is_placed_as_before(self, todo: ParamsToStep) -> bool:
        small = self.plan.storage.small_slots
        of_state = [map(itemgetter(x), todo.states) for x in self._state_names if x not in small]
        columns = (map(dtensors.description_of, x) for x in (todo.params, *of_state))
        return list(zip(*columns, strict=True)) == [x.dtensor_descriptions for x in self.prepared]

    def _has_lazy_view(self, columns: Columns) -> bool:
        """A fingerprint does not show that values are yet to be conjugated or negated."""
        if self.plan.storage.dtype.is_complex:
            return any(x.is_conj() or x.is_neg() for x in chain.from_iterable(columns.values()))
        return any(map(Tensor.is_neg, chain(columns[WEIGHT], columns.get(GRADIENT, ()))))

    def scalar_sharing(
        self, group_indices: list[int], steps: list[int]
    ) -> tuple[list[tuple[int, int]], list[int]]:
        """The distinct pairs of a group and a step number, and which one each parameter has."""
        leads = list(map(sub, steps, repeat(steps[0])))
        if leads != self._sharing[0]:
            self._sharing = leads, *distinct(list(zip(group_indices, leads, strict=True)))
        return [(group, steps[0] + lead) for group, lead in self._sharing[1]], self._sharing[2]

    @cached_property
    def launch_update(self) -> Launcher:
        """Only for parameters that share a launch."""
        return self.plan.update_kernel.launcher([x.region for x in self.prepared if x.region])

    def sums_for(self, phase: PhaseName) -> BlockSums | MatrixSums:
        """What runs that phase's kernel on its parameters, and adds up the results."""
        if phase not in self._sums:
            plan, shares = self.plan, self.first.region is not None
            kernel, layouts = plan.phase_kernels[phase], [x.plan.layout for x in self.prepared]
            if isinstance(phase, int) and plan.trace.uses_rows_or_columns:
                pers = {x: node.detail.per for x, node in plan.trace.passes[phase].means.items()}
                self._sums[phase] = MatrixSums(kernel, pers, plan.shard, len(layouts), shares)
            else:
                self._sums[phase] = BlockSums(kernel, layouts, shares)
        return self._sums[phase]

    @cached_property
    def small_values(self) -> SmallValues:
        return SmallValues([x.plan for x in self.prepared], self.first.settings.backend)


def batches_of(prepared: Mapping[int, Prepared], apart: Collection[int] = ()) -> list[Batch]:
    """In the order of their first parameters. The positions in `apart` share with no other."""
    alike: dict[Hashable, dict[int, Prepared]] = {}
    for position, member in prepared.items():
        shares = member.region is not None and position not in apart
        alike.setdefault(member.batch_key if shares else position, {})[position] = member
    return list(map(Batch, alike.values()))


def _have_memory(column: Located) -> bool:
    """Without memory, a tensor has its offset as its address.

    That is so once a framework has freed it, and for autograd's stand-in for zeros.
    """
    if 0 not in column.addresses and not any(map(Tensor.storage_offset, column)):
        return True
    pairs = zip(column, column.addresses, strict=True)
    return all(address != x.storage_offset() * x.itemsize or not x.numel() for x, address in pairs)
