"""The scalars of error feedback, which follow lr and the momentum's decay from step to step.

A momentum's *reach* is how far a value of 1 in it moves the weight in all later steps. An error
goes into the momentum divided by the reach. If the reach then changes, the error is given back too
much or too little. Errors have a mean of zero, so that is noise. Scaling the momentum to make up
for it would scale its true part too, and that is a bias. So errors are entered for the reach that
lr's trend foretells, and the momentum is scaled only where they would otherwise be multiplied.
"""

import math
from collections.abc import Sequence
from typing import Any

from lowbit.backends.jobs import Inputs, Scalars
from lowbit.engine.rule import Momentum
from lowbit.state.debt import DEBT_KEY, Debt

#: The reach that this step's errors are entered for, or 0 if they are not fed back. The reach that
#: the momentum's debt was entered for. The factor that keeps that debt from being multiplied.
REACH, DEBT_REACH, DEBT_FACTOR = NAMES = "feedback reach", "debt's reach", "debt's factor"
_NEW_DEBT = "new debt's lr", "new debt's size"  # these are for `record_debts`
# Up to this, a debt that is given back too much costs under one step of the grid.
_MOST_MAGNIFIED = 2.5


def with_feedback(
    inputs: Inputs, momentum: Momentum, steps: Sequence[int], states: Sequence[dict[str, Any]]
) -> Inputs:
    """The same inputs, with the scalars that follow from each parameter's debt."""
    cases = list(zip(inputs.scalar_set_of_job, steps, map(Debt.of, states), strict=True))
    index_of_case = {case: index for index, case in enumerate(dict.fromkeys(cases))}
    sets = [
        _scalars(inputs.scalar_sets[i], momentum, step, debt) for i, step, debt in index_of_case
    ]
    return inputs._replace(scalar_sets=sets, scalar_set_of_job=[index_of_case[x] for x in cases])


def record_debts(inputs: Inputs, momentum: Momentum, states: Sequence[dict[str, Any]]) -> None:
    """Call this after the update.

    torch finds the keys that a distributed checkpoint must have by a step at lr 0. Those of
    version 0.2 have the debt's key unless the momentum holds lr, and such a step must agree.
    """
    for i, state in zip(inputs.scalar_set_of_job, states, strict=True):
        lr, size = map(inputs.scalar_sets[i].__getitem__, _NEW_DEBT)
        if size or DEBT_KEY in state or not momentum.holds_lr:
            state[DEBT_KEY] = lr, size


def _scalars(scalars: Scalars, momentum: Momentum, step: int, debt: Debt) -> Scalars:
    lr, decay = float(scalars["lr"]), float(scalars[momentum.decay])
    later_steps = _later_steps(momentum, decay, step)
    size = debt.size
    if size is None:
        size = 1 / (debt.lr * later_steps) if debt.lr and later_steps else 0.0
    rate = 1.0 if momentum.holds_lr else abs(lr)
    magnified = size * rate * later_steps if size and rate else 0.0
    factor = 1 / magnified if magnified > _MOST_MAGNIFIED else 1.0
    reach = 0.0
    if lr > 0 and 0 < decay < 1:
        reach = later_steps * (1.0 if momentum.holds_lr else _coming_lr(lr, debt.lr, decay))
    added = math.sqrt(1 - decay * decay) / reach if reach else 0.0
    last_lr = lr if lr > 0 and not momentum.holds_lr else debt.lr
    new_debt = last_lr, math.hypot(decay * size * factor if factor else 0.0, added)
    for_kernel = {REACH: reach, DEBT_REACH: 1 / size if size else 0.0, DEBT_FACTOR: factor}
    return {**scalars, **for_kernel, **dict(zip(_NEW_DEBT, new_debt, strict=True))}


def _later_steps(momentum: Momentum, decay: float, step: int) -> float:
    """The reach at an lr of 1."""
    if decay >= 1:
        return math.inf
    steps = decay / (1 - decay)
    if momentum.corrects_bias:  # this is near the mean of the corrections that are to come
        return float(steps / (1 - decay ** (step + steps / 2)))
    return steps * decay if momentum.is_nesterov else steps


def _coming_lr(lr: float, last_lr: float, decay: float) -> float:
    """The mean lr with which an error will be given back, if the trend holds.

    A first step has no trend, and a warm-up may multiply its lr by anything. It feeds nothing back.
    """
    return max(lr + (lr - last_lr) / (1 - decay), lr / 2) if last_lr else 0.0
