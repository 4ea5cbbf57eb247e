"""What a step has to work on: the parameters that have a gradient, as they are now.

Code that runs at every step works on whole columns, with `map`. That loops in C, where a
parameter costs some tens of nanoseconds and not the hundreds of a loop body in Python.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import compress, repeat
from operator import attrgetter, is_, is_not
from typing import Any, NamedTuple

from torch import Tensor

from lowbit.state import dtensors
from lowbit.state.contents import Contents, Group, Member
from lowbit.state.storage import Encoding


class QuantizedGradient(NamedTuple):
    """This rank's part of a gradient, in a storage with that encoding."""

    encoding: Encoding
    tensors: Mapping[str, Tensor]


class Survey(NamedTuple):
    """Each of its lists has one entry for each parameter, at that parameter's *position*."""

    params: list[Tensor]
    numbers: list[int]
    groups: list[Group]  # with the parameter's own settings, if it has some
    gradients: list[Any]  # this rank's part, or a `QuantizedGradient`
    states: list[Any]  # None where there is none yet

    @staticmethod
    def of(
        contents: Contents,
        listed: Sequence[Member] | None = None,
        gradients: Mapping[Tensor, Tensor | QuantizedGradient] | None = None,
    ) -> Survey:
        """Look at the `listed` parameters, by default all.

        Their gradients are in `.grad`, unless this rank's parts of them are given.
        """
        if listed is None:
            params, groups = contents.params(), contents.for_each_param(contents.groups)
            numbers = list(range(len(params)))
        else:
            params, numbers, groups = map(list, zip(*listed, strict=True))
        read: Callable[[Tensor], Any] = _gradient_of if gradients is None else gradients.get
        found = list(map(read, params))
        if not all(present := list(map(is_not, found, repeat(None)))):
            params, numbers = list(compress(params, present)), list(compress(numbers, present))
            groups, found = list(compress(groups, present)), list(compress(found, present))
        if gradients is None and dtensors.has_any(params):
            found = list(map(_local_gradient, repeat(contents), numbers, params, found))
        settings = list(contents.algorithm.settings_of_each(params, groups))
        return Survey(params, numbers, settings, found, _states_of(contents, params))

    def member(self, position: int) -> Member:
        return Member(self.params[position], self.numbers[position], self.groups[position])

    def only(self, positions: Sequence[int]) -> Survey:
        """A survey of those parameters alone. The positions ascend."""
        if len(positions) == len(self.params):
            return self
        return Survey._make(list(map(column.__getitem__, positions)) for column in self)

    def rounds(self, contents: Contents) -> Iterator[Survey]:
        """A parameter that is listed twice steps twice, as in torch: the second time, later."""
        if len(set(map(id, self.params))) == len(self.params):
            yield self
            return
        waiting = list(range(len(self.params)))
        while waiting:
            first: dict[int, int] = {}
            waiting = [i for i in waiting if first.setdefault(id(self.params[i]), i) != i]
            round_ = self.only(list(first.values()))
            yield round_._replace(states=list(map(contents.state.get, round_.params)))


_gradient_of = attrgetter("grad")


def _states_of(contents: Contents, params: list[Tensor]) -> list[Any]:
    """Hashing a tensor runs Python code, and the state is usually in this very order."""
    state = contents.state
    if len(state) == len(params) and all(map(is_, state, params)):
        return list(state.values())
    return list(map(state.get, params))


def _local_gradient(contents: Contents, number: int, param: Tensor, grad: Tensor) -> Tensor:
    """This may reduce over ranks, so it happens once, before anything that can differ by rank."""
    try:
        return dtensors.local_gradient(grad, param)
    except ValueError as error:
        raise RuntimeError(f"cannot step {contents.describe(number)}: {error}") from None
