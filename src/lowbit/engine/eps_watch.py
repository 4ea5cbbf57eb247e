"""A warning for a run that lowers eps a long way.

The default format stores a second moment as zero while the gradient is under about eps / 64,
since eps then decides the step. If eps later falls, the step needs that moment, and is up to
1 + (old eps / 64) / (new eps) times too large until it has built up again.
"""

import warnings
from collections.abc import Callable, Sequence

from lowbit.engine.rule import Rule
from lowbit.formats.log import Log
from lowbit.optim.hyperparameters import Group
from lowbit.state.options import Precision

_HARMLESS_FALL = 32  # steps are then at most 1.5 times too large


class EpsWatch:
    """Remembers the largest eps that each group's state was written with."""

    def __init__(self) -> None:
        self._largest: dict[int, float] = {}

    def check(self, groups: Sequence[Group], rule_of: Callable[[Group], Rule]) -> None:
        """Call it with the groups of each step, and of a checkpoint that has been loaded."""
        for i, group in enumerate(groups):
            if not isinstance(eps := group.get("eps"), int | float):
                continue
            largest = self._largest.setdefault(i, eps)
            if eps <= largest <= eps * _HARMLESS_FALL:
                continue
            self._largest[i] = eps
            if eps < largest and _drops_small_moments(group, rule_of(group)):
                warnings.warn(
                    f"eps has fallen from {largest:g} to {eps:g} in group {i}. Second moments of "
                    f"gradients under about {largest / 64:.0e} were stored as zero, so such "
                    "weights take too large steps until those have built up again. To avoid "
                    "that, use bits=32 until eps has its last value",
                    stacklevel=2,
                )


def _drops_small_moments(group: Group, rule: Rule) -> bool:
    encoding = Precision.of(group).encoding
    return encoding is not None and any(
        isinstance(encoding.format_for(slot), Log) for slot in rule.slots
    )
