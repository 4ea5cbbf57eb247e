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
from lowbit.engine.params_to_step import distinct
from lowbit.engine.rule import Momentum
from lowbit.state.debt import DEBT_KEY, Debt

#: The reach that this step's errors are entered for, or 0 if they are not fed back. The reach that
#: the momentum's debt was entered for. The factor that keeps that debt from being multiplied.
REACH, DEBT_REACH, DEBT_FACTOR = NAMES = "feedback reach", "debt's reach", "debt's factor"
# lr's trend is that of about so many steps. Fewer would take a jitter for a trend.
_TREND_STEPS = 12
# Up to this, a debt that is given back too much costs under one step of the grid.
_MOST_MAGNIFIED = 2.5


def with_feedback(
    inputs: Inputs, momentum: Momentum, steps: Sequence[int], states: Sequence[dict[str, Any]]
) -> tuple[Inputs, list[Debt]]:
    """The inputs with the scalars that follow from each debt, and the debts after the step."""
    of_each = list(zip(inputs.scalar_set_of_job, steps, map(Debt.of, states), strict=True))
    cases, case_of_job = distinct(of_each)
    found = [_scalars(inputs.scalar_sets[i], momentum, step, debt) for i, step, debt in cases]
    sets, debts = zip(*found, strict=True)
    inputs = inputs._replace(scalar_sets=sets, scalar_set_of_job=case_of_job)
    return inputs, [debts[i] for i in case_of_job]


def record_debts(
    debts: Sequence[Debt], momentum: Momentum, states: Sequence[dict[str, Any]]
) -> None:
    """Call this after the update.

    torch finds the keys that a distributed checkpoint must have by one step. In version 0.2 that
    left no debt's key if the momentum holds lr, and so it must not now.
    """
    saved = {debt: debt.as_saved() for debt in set(debts)}
    for debt, state in zip(debts, states, strict=True):
        if saved[debt] or DEBT_KEY in state or not momentum.holds_lr:
            state[DEBT_KEY] = saved[debt]


def _scalars(scalars: Scalars, momentum: Momentum, step: int, debt: Debt) -> tuple[Scalars, Debt]:
    lr, decay = float(scalars["lr"]), float(scalars[momentum.decay])
    later_steps = _later_steps(momentum, decay, step)
    size = debt.size
    if size is None:
        size = 1 / (debt.lr * later_steps) if debt.lr and later_steps else 0.0
    rate = 1.0 if momentum.holds_lr else abs(lr)
    magnified = size * rate * later_steps if size and rate else 0.0
    factor = 1 / magnified if magnified > _MOST_MAGNIFIED else 1.0

    # A first step feeds nothing back. It has no trend, and a warm-up may multiply lr by anything.
    is_first = step == 1 or not (debt.lr or momentum.holds_lr)
    if lr > 0 and not momentum.holds_lr:
        debt = _with_next_lr(debt, lr, step)
    reach = 0.0
    if lr > 0 and 0 < decay < 1 and not is_first:
        # A fall is not counted on. Were it to end, errors would be multiplied.
        coming_lr = debt.lr + max(debt.trend, 0.0) / (1 - decay)
        reach = later_steps * (1.0 if momentum.holds_lr else coming_lr)

    kept = decay * size * factor if factor else 0.0
    added = math.sqrt(1 - decay**2) / reach if reach else 0.0
    for_kernel = {REACH: reach, DEBT_REACH: 1 / size if size else 0.0, DEBT_FACTOR: factor}
    return {**scalars, **for_kernel}, debt._replace(size=math.hypot(kept, added))


def _later_steps(momentum: Momentum, decay: float, step: int) -> float:
    """The reach at an lr of 1."""
    if decay >= 1:
        return math.inf
    steps = decay / (1 - decay)
    if momentum.corrects_bias:  # this is near the mean of the corrections that are to come
        return float(steps / (1 - decay ** (step + steps / 2)))
    return steps * decay if momentum.is_nesterov else steps


def _with_next_lr(debt: Debt, lr: float, step: int) -> Debt:
    """Fit a line to the recent rates, by an alpha-beta filter. It starts again after a jump."""
    count, expected = min(step, _TREND_STEPS), debt.lr + debt.trend
    share = (lr - expected) / (count * (count + 1))
    smoothed, trend = expected + share * (4 * count - 2), debt.trend + share * 6
    if not debt.lr or not lr / 2 < smoothed < lr * 2:
        smoothed, trend = lr, 0.0
    return debt._replace(lr=smoothed, trend=trend)
