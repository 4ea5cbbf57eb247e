"""Warnings about what a program does from step to step, where no single step is wrong."""

import warnings
from typing import Any

from lowbit.engine.noise_id import needs_mixing
from lowbit.formats.log import Log
from lowbit.state.optimizer_view import Group, OptimizerView
from lowbit.state.options import Precision
from lowbit.state.weight import Weight

_HARMLESS_FALL = 32  # steps are then at most 1.5 times too large
_LOADS_FOR_A_WARNING = 5


class EpsWatch:
    """Warns of a run that lowers eps a long way.

    The default format stores a second moment as zero while the gradient is under about eps / 64,
    since eps then decides the step. If eps later falls, the step needs that moment, and is up to
    1 + (old eps / 64) / (new eps) times too large until it has built up again.
    """

    def __init__(self) -> None:
        self._largest: dict[int, float] = {}  # that each group's state was written with

    def restart(self, view: OptimizerView) -> None:
        """The state has been replaced, and was written with the groups' present eps."""
        self._largest.clear()
        self.check(view)

    def check(self, view: OptimizerView) -> None:
        if not view.state:  # no earlier eps has left a mark
            self._largest.clear()
        for i, group in enumerate(view.groups):
            eps = group.get("eps")
            if eps is self._largest.get(i) or not isinstance(eps, int | float):
                continue
            largest = self._largest.setdefault(i, eps)
            if eps <= largest <= eps * _HARMLESS_FALL:
                continue
            self._largest[i] = eps
            if eps < largest and _drops_small_moments(view, group):
                warnings.warn(
                    f"eps has fallen from {largest:g} to {eps:g} in group {i}. Second moments of "
                    f"gradients under about {largest / 64:.0e} were stored as zero, so such "
                    "weights take too large steps until those have built up again. To avoid "
                    "that, use bits=32 until eps has its last value",
                    stacklevel=2,
                )


def _drops_small_moments(view: OptimizerView, group: Group) -> bool:
    encoding, slots = Precision.of(group).encoding, view.algorithm.rule(group).slots
    return encoding is not None and any(isinstance(encoding.format_for(x), Log) for x in slots)


class ReplayWatch:
    """Warns of a program that keeps going back to one saved state.

    A resume is exact, so each such round draws the same noise. That is right if the weights go
    back too, and we cannot tell whether they do.
    """

    def __init__(self) -> None:
        self._noise: list[Any] = []  # where that of the rounded weights stood after the last load
        self._loads = 0

    def check(self, view: OptimizerView) -> None:
        """Call this after each load."""
        noise = [
            (group["seed"], state["number"], int(state["step"]))
            for param, _, group in view.listed()
            if Weight.of_parameter(param, group["master_bits"]).is_rounded
            and "number" in (state := view.state.get(param, {}))
            and not needs_mixing(state["number"], int(state["step"]))
        ]
        self._noise, self._loads = noise, self._loads + 1 if noise == self._noise else 1
        if noise and self._loads == _LOADS_FOR_A_WARNING:
            warnings.warn(
                f"this optimizer has loaded the same state {self._loads} times, and draws the same "
                "rounding noise after each. Unless the weights are set back too, half-precision "
                "ones will run away; give each group a new 'seed' after loading",
                stacklevel=4,
            )
