"""What a step reads from the groups: how each one steps, and the values of its scalars."""

from collections.abc import Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from lowbit.backends.jobs import Scalars
from lowbit.engine.checks import check_bits
from lowbit.engine.plan import Planner, planner_for
from lowbit.engine.rule import IS_NEW, Rule
from lowbit.state.contents import Contents, Group
from lowbit.state.options import SAVED_OPTIONS, Precision, clip_limit, make_plain

_options_of = itemgetter(*SAVED_OPTIONS)


class GroupPlan(NamedTuple):
    """All that a prepared parameter depends on in its group. Hyperparameters are no part of it."""

    planner: Planner
    seed: int


class StepGroups(NamedTuple):
    """The distinct groups of a survey."""

    groups: list[Group]
    plans: list[GroupPlan]
    index_of_param: list[int]  # into those two


class Distinct(NamedTuple):
    """The distinct ones among some values.

    >>> Distinct.of("abaac")
    Distinct(positions=[3, 1, 4], indices=[0, 1, 0, 0, 2])
    """

    positions: list[int]  # of one example of each
    indices: list[int]  # into those, for each of the values

    @staticmethod
    def of(values: Sequence[Hashable]) -> "Distinct":
        positions = dict(zip(values, range(len(values)), strict=True))
        index = dict(zip(positions, range(len(positions)), strict=True))
        return Distinct(list(positions.values()), list(map(index.__getitem__, values)))


class GroupReader:
    """Reads the groups at each step, and works their plans out again only after a change."""

    def __init__(self) -> None:
        # Each result is stored in one tuple with what it follows from. Ctrl-C cannot part them.
        self._by_identities: tuple[list[int], Distinct] = [], Distinct.of([])
        self._by_outline: tuple[tuple[Any, ...], list[GroupPlan]] = (), []

    def read(self, contents: Contents, group_of_param: Sequence[Group]) -> StepGroups:
        if (identities := list(map(id, group_of_param))) != self._by_identities[0]:
            self._by_identities = identities, Distinct.of(identities)
        positions, indices = self._by_identities[1]
        groups = list(map(group_of_param.__getitem__, positions))
        rules = list(map(contents.algorithm.rule, groups))
        if _outline(contents, groups, rules) != self._by_outline[0]:
            plans = [_plan(contents, *pair) for pair in zip(groups, rules, strict=True)]
            self._by_outline = _outline(contents, groups, rules), plans
        return StepGroups(groups, self._by_outline[1], indices)


def _outline(contents: Contents, groups: list[Group], rules: list[Rule]) -> tuple[Any, ...]:
    """While this stays equal, so do the plans. Hashes show a rule that was changed in place."""
    switches = contents.backend, contents.offload, clip_limit(contents.defaults) is None
    maximizing = [bool(group.get("maximize")) for group in groups]
    options, sizes = list(map(_options_of, groups)), list(map(len, groups))
    return switches, maximizing, options, sizes, rules, list(map(hash, rules))


def _plan(contents: Contents, group: Group, rule: Rule) -> GroupPlan:
    make_plain(group, contents.defaults)
    if strays := [slot for slot in rule.slots if slot not in contents.algorithm.slots]:
        raise TypeError(
            f"{contents.name}.slots lacks its rule's {strays[0]}; list there every slot that a "
            "rule can have"
        )
    check_bits(rule, group["bits"])
    machine = contents.backend, contents.offload
    switches = bool(group.get("maximize")), clip_limit(contents.defaults) is not None
    return GroupPlan(planner_for(rule, Precision.of(group), *machine, *switches), group["seed"])


class ScalarSets:
    """The scalars of one step. Each set is asked for once, however many parameters share it."""

    def __init__(self, contents: Contents, groups: StepGroups) -> None:
        self._contents, self._groups = contents, groups.groups
        self._known: dict[tuple[int, int, bool], Scalars] = {}

    def get(self, group_index: int, step: int, is_new: bool, needed: frozenset[str]) -> Scalars:
        scalars = self._known.get((group_index, step, is_new))
        if scalars is None:
            own = self._contents.algorithm.scalars(self._groups[group_index], step)
            scalars = self._known[group_index, step, is_new] = {**own, IS_NEW: float(is_new)}
        if not scalars.keys() >= needed:
            missing = min(needed - scalars.keys())
            raise TypeError(
                f"{self._contents.name}.scalars gives no {missing!r}; return a value for every "
                "scalar that the rule uses"
            )
        return scalars
