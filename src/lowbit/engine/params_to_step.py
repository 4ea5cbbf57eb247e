"""What a step has to work on: the parameters that have a gradient, as they are now.

Code that runs at every step works on whole columns, with `map`. That loops in C, where a
parameter costs some tens of nanoseconds and not the hundreds of a loop body in Python.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import compress, count, repeat
from operator import attrgetter, is_, is_not, itemgetter
from typing import Any, NamedTuple, TypeAlias, TypeVar

from torch import Tensor

from lowbit.sharding import dtensors
from lowbit.state.optimizer_view import Group, ListedParam, OptimizerView
from lowbit.state.options import SAVED_OPTIONS
from lowbit.state.storage import Encoding

#: A number that multiplies a gradient. It is a tensor if reading it would mean waiting for a GPU.
Factor: TypeAlias = float | Tensor
T = TypeVar("T", bound=Hashable)

_gradient_of, _options_of = attrgetter("grad"), itemgetter(*SAVED_OPTIONS)
_COLUMNS = 6  # the first so many fields of `ParamsToStep`


class QuantizedGradient(NamedTuple):
    """This rank's part of a gradient, in a storage with that encoding."""

    encoding: Encoding
    tensors: Mapping[str, Tensor]


class ParamsToStep(NamedTuple):
    """The parameters of one step. Each has its *position* in the lists up to `factors`."""

    params: list[Tensor]
    indices: list[int]  # among all of the optimizer's parameters
    group_indices: list[int]  # into `groups`
    gradients: list[Any]  # this rank's part, or a `QuantizedGradient`
    states: list[Any]  # None where there is none yet
    factors: list[Factor]  # for the kernels to multiply the gradients by; empty if all are 1

    view: OptimizerView
    #: The distinct groups. A parameter that has settings of its own has a copy with those.
    groups: list[Group]
    limit: float | None  # of the gradients' norm
    #: Steps with one key share a program. It is None if the step is for the whole optimizer.
    key: Hashable
    #: The scalars that have been worked out in this step: see `scalars`.
    known_scalars: dict[Hashable, Any]
    #: With a dict here, an update that can measure its gradient on the way puts the L2 norm in it,
    #: under the parameter's index.
    norms: dict[int, Tensor] | None = None

    @staticmethod
    def of(
        view: OptimizerView, limit: float | None, listed: Sequence[ListedParam] = ()
    ) -> ParamsToStep:
        """Those of the `listed` parameters, by default of all, that have a gradient."""
        if listed:
            params, indices, groups = map(list, zip(*listed, strict=True))
        else:
            params, groups = view.params(), view.for_each_param(view.groups)
            indices = list(range(len(params)))
        key, gradients = indices[0] if listed else None, list(map(_gradient_of, params))
        if not all(present := list(map(is_not, gradients, repeat(None)))):
            columns = params, indices, groups, gradients
            params, indices, groups, gradients = (list(compress(x, present)) for x in columns)
        if not dtensors.ORDINARY_TYPES.issuperset(map(type, params)):
            gradients = list(map(_local_gradient, repeat(view), indices, params, gradients))
        settings = view.algorithm.settings_of_each(params, groups)
        ids = list(map(id, settings))
        groups = list(dict(zip(ids, settings, strict=True)).values())
        group_indices = distinct(ids)[1] if groups[1:] else [0] * len(ids)
        states = _states_of(view, params)
        return ParamsToStep(
            params, indices, group_indices, gradients, states, [], view, groups, limit, key, {}
        )

    def scaled(self, factor: Factor | None) -> ParamsToStep:
        """The same, with every gradient multiplied by that too."""
        if factor is None:
            return self
        factors = [x * factor for x in self.factors] or [factor] * len(self.params)
        return self._replace(factors=factors)

    def listed(self, position: int) -> ListedParam:
        group = self.groups[self.group_indices[position]]
        return ListedParam(self.params[position], self.indices[position], group)

    def outline(self) -> tuple[Any, ...]:
        """While this stays equal, so do the groups' `Settings`, which are slower to make."""
        defaults, groups = self.view.defaults, self.groups
        machine = defaults["backend"], defaults["offload"]
        switches = *machine, self.limit, bool(self.factors), self.norms is None
        maximizing = [bool(group.get("maximize")) for group in groups]
        options, sizes = list(map(_options_of, groups)), list(map(len, groups))
        rules = list(map(self.view.algorithm.rule, groups))
        return switches, maximizing, options, sizes, rules, list(map(hash, rules))

    def only(self, positions: Sequence[int]) -> ParamsToStep:
        """Those parameters alone. The positions ascend."""
        if len(positions) == len(self.params):
            return self
        fields: list[Any] = list(self)
        fields[:_COLUMNS] = [x and list(map(x.__getitem__, positions)) for x in fields[:_COLUMNS]]
        return ParamsToStep(*fields)

    def rounds(self) -> Iterator[ParamsToStep]:
        """A parameter that is listed twice steps twice, as in torch: the second time, later."""
        waiting = list(range(len(self.params)))
        while waiting:
            first: dict[int, int] = {}
            waiting = [i for i in waiting if first.setdefault(id(self.params[i]), i) != i]
            round_ = self.only(list(first.values()))
            yield round_._replace(states=_states_of(self.view, round_.params))


def distinct(values: Sequence[T]) -> tuple[list[T], list[int]]:
    """The distinct values, and each value's index among those.

    >>> distinct("abaac")
    (['a', 'b', 'c'], [0, 1, 0, 0, 2])
    """
    index_of = dict(zip(dict.fromkeys(values), count()))
    return list(index_of), list(map(index_of.__getitem__, values))


def _states_of(view: OptimizerView, params: list[Tensor]) -> list[Any]:
    """Hashing a tensor runs Python code, and the state is usually in this very order."""
    state = view.state
    if len(state) == len(params) and all(map(is_, state, params)):
        return list(state.values())
    return list(map(state.get, params))


def _local_gradient(view: OptimizerView, index: int, param: Tensor, grad: Tensor) -> Tensor:
    """This may reduce over ranks, so it happens once, before anything that can differ by rank."""
    try:
        return dtensors.local_gradient(grad, param)
    except ValueError as error:
        raise RuntimeError(f"cannot step {view.describe(index)}: {error}") from None
