"""What the layers below the optimizer get in its place."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, repeat
from operator import itemgetter
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import torch

from lowbit.backends.jobs import Scalars
from lowbit.formats.base import Slot
from lowbit.state.translation import Translation

Group: TypeAlias = dict[str, Any]
T = TypeVar("T")


class Algorithm(Protocol):
    """All that differs between optimizers. `lowbit.optim.base.Optimizer` explains each member."""

    @property
    def slots(self) -> tuple[Slot, ...]: ...
    @property
    def identifying_keys(self) -> tuple[str, ...]: ...
    @property
    def takes_sparse_gradients(self) -> bool: ...
    @property
    def name_in_bitsandbytes(self) -> str | None: ...
    @property
    def translation(self) -> Translation | None: ...
    def rule(self, group: Group) -> Any: ...
    def scalars(self, group: Group, step: int) -> Scalars: ...
    def scalars_for_rule(self, group: Group, step: int) -> Scalars: ...
    def scalars_from_totals(self, group: Group, totals: Mapping[str, float]) -> Scalars: ...
    def check_can_step(self) -> None: ...
    def check_wrapper(self, groups: Sequence[Group], limit: float | None) -> None: ...
    def slots_for(self, group: Group) -> tuple[Slot, ...]: ...
    def dense_state_has_step(self, group: Group) -> bool: ...
    def check_whole_group(self, group: Group, resumed: bool = False) -> None: ...
    def check_parameter_suits(self, param: torch.Tensor, group: Group) -> None: ...
    def complete_groups(self) -> None: ...
    def settings_of_each(
        self, params: Sequence[torch.Tensor], groups: Sequence[Group]
    ) -> Sequence[Group]: ...


class ListedParam(NamedTuple):
    """A parameter, as an optimizer lists it."""

    param: torch.Tensor
    param_index: int  # among the parameters of all groups
    group: Group


class OptimizerView(NamedTuple):
    """What an optimizer holds now. Other code may replace any of it, so it is never kept."""

    algorithm: Algorithm
    groups: list[Group]
    state: dict[Any, Any]
    defaults: Group
    dense_params: set[torch.Tensor]  # those inside `dense_state`

    @property
    def name(self) -> str:
        return type(self.algorithm).__name__

    @property
    def backend(self) -> str:
        name: str = self.defaults["backend"]
        return name

    @property
    def offload(self) -> bool:
        return bool(self.defaults["offload"])

    def params(self) -> list[torch.Tensor]:
        self.algorithm.complete_groups()
        return list(chain.from_iterable(map(_params_of, self.groups)))

    def for_each_param(self, of_each_group: Iterable[T]) -> list[T]:
        """Each group's value, once for each of its parameters."""
        sizes = map(len, map(_params_of, self.groups))
        return list(chain.from_iterable(map(repeat, of_each_group, sizes)))

    def listed(self) -> list[ListedParam]:
        """Every parameter, with the group that lists it."""
        params = self.params()
        return list(map(ListedParam, params, range(len(params)), self.for_each_param(self.groups)))

    def members(self) -> list[ListedParam]:
        """Every parameter, with the settings that hold for it."""
        return self.with_settings(self.listed())

    def with_settings(self, listed: Sequence[ListedParam]) -> list[ListedParam]:
        """Where a parameter has settings of its own, its group becomes a copy that has those."""
        params, groups = [x.param for x in listed], [x.group for x in listed]
        settings = self.algorithm.settings_of_each(params, groups)
        return list(map(ListedParam, params, [x.param_index for x in listed], settings))

    def describe(self, index: int) -> str:
        """That parameter, in the words of an error message."""
        i = self.for_each_param(range(len(self.groups)))[index]
        group, earlier = self.groups[i], self.groups[:i]
        position = index - sum(len(_params_of(x)) for x in earlier)
        names = group.get("param_names")
        label = repr(names[position]) if names else f"{position} of group {i}"
        return f"parameter {label} with shape {tuple(_params_of(group)[position].shape)}"

    def refuse_inside_dense_state(self, what: str) -> None:
        if self.dense_params:
            raise RuntimeError(
                f"{what} cannot happen inside `with optimizer.dense_state():`; do it after the "
                "block"
            )


_params_of = itemgetter("params")
