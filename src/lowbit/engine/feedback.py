"""Error feedback for 8-bit weights (ECO, arXiv 2601.22101).

What rounding takes from a weight is added to its momentum, in just the amount that moves the
weight by as much over the following steps. So the weight stays near the path of an fp32 one, and
nothing more is stored. We call that part of the momentum its *debt*.

A block feeds back all of its errors or none. A limit on single errors would keep the many small
ones and cut the few large ones of the other sign, and the weights would run away.
"""

import warnings
from collections.abc import Sequence
from typing import Any

from lowbit.backends.jobs import Inputs
from lowbit.engine.rule import Momentum, Rule, State
from lowbit.formats.base import Parts
from lowbit.formats.int8_weight import INT8_WEIGHT
from lowbit.ir.expr import Expr, block_max, const, scalar, where
from lowbit.state.contents import Contents, Group, Member
from lowbit.state.storage import Storage

#: A key of the parameter's state, and a scalar: the last lr above 0 that it stepped with, or 0.
#: The size of its debt follows from that.
LAST_LR = "feedback_lr"

# As lr falls, a debt takes more and more of the momentum's range. Where one step of the grid would
# take more than this, as at lr 0, the block is only rounded stochastically.
_LARGEST_DEBT = 1024.0
# In steps of the grid: the RMS of the debts, and a size that hardly any reaches.
_USUAL_DEBT, _RARE_DEBT = 0.6, 4.0


def momentum_for_feedback(rule: Rule, state: Storage) -> Momentum | None:
    """Under 8 bits, a momentum's own rounding loses about as much as feedback would save."""
    return rule.momentum if state.encoding is None or state.encoding.bits >= 8 else None


def warn_without_feedback(contents: Contents, group: Group, rule: Rule, state: Storage) -> None:
    momentum = rule.momentum
    if momentum is None or not contents.algorithm.scalars(group, 1)[momentum.decay]:
        cause = f"{contents.name} has no momentum here that can take their rounding error"
        remedy = "AdamW, or SGD with momentum"
    elif momentum_for_feedback(rule, state) is None:
        cause = f"a momentum with bits={group['bits']} cannot hold their rounding error"
        remedy = "bits=8, and factored=True to save memory"
    else:
        return
    warnings.warn(
        f"8-bit weights are only rounded stochastically, and so stray from fp32's path: {cause}. "
        f"Use {remedy}",
        stacklevel=1,
    )


def warn_of_leftover_debt(contents: Contents, member: Member) -> None:
    """For a plain weight, which may have been an 8-bit one at its last step."""
    state = contents.state.get(member.param)
    if isinstance(state, dict) and (last_lr := state.pop(LAST_LR, 0.0)):
        warnings.warn(
            "a plain weight's momentum still holds rounding errors from when it had 8 bits, and "
            f"an lr above {last_lr:g} would magnify them. Do not raise lr in the next 100 steps, "
            "or start a new optimizer",
            stacklevel=1,
        )


def with_last_lr(inputs: Inputs, states: Sequence[dict[str, Any]]) -> Inputs:
    """The same inputs, in which each parameter has scalars of its own."""
    sets = [
        {**inputs.scalar_sets[i], LAST_LR: float(state.get(LAST_LR, 0.0))}
        for i, state in zip(inputs.scalar_set_of_job, states, strict=True)
    ]
    return inputs._replace(scalar_sets=sets, scalar_set_of_job=range(len(sets)))


def note_lr(inputs: Inputs, states: Sequence[dict[str, Any]]) -> None:
    """After the update. At lr 0 it writes too, as a distributed load fills only existing keys."""
    for scalars, state in zip(inputs.scalar_sets, states, strict=True):
        lr = float(scalars["lr"])
        state[LAST_LR] = lr if lr > 0 else scalars[LAST_LR]


class Feedback:
    """The feedback of one step, around a rule's `update`."""

    def __init__(self, rule: Rule, momentum: Momentum, weight: Parts) -> None:
        self._rule, self._momentum = rule, momentum
        self._grid = INT8_WEIGHT.grid_step(weight)
        decay, lr = scalar(momentum.decay), scalar("lr")
        self._later_steps = decay / (1.0 - decay)
        rate = const(1.0) if momentum.holds_lr else lr
        #: How far a momentum of 1, over its divisor, moves the weight in all later steps.
        self._reach = rate * momentum.gain * self._later_steps
        self._is_on = lr * momentum.gain * self._later_steps * _LARGEST_DEBT > self._grid

    def before_update(self, grad: Expr, state: State) -> None:
        """Keep the debt's worth when lr changes. A restart would otherwise multiply it.

        Debt and true momentum cannot be told apart, so the whole is scaled by the debt's share in
        its variance. That is near 1 at a small lr, where the true momentum counts for little.
        """
        state.room_for_debt = where(self._is_on, _RARE_DEBT * self._grid / self._reach, 0.0)
        if self._momentum.holds_lr:
            return
        usual = self._momentum.usual_size
        if usual is None:
            usual = block_max(abs(grad).bits()).from_bits()
        last_lr = scalar(LAST_LR)
        true = usual * self._later_steps * last_lr / (_USUAL_DEBT * self._grid)
        share = 1.0 / (1.0 + true * true)
        applies = self._is_on & (last_lr > 0.0) & (share > 0.0)
        change = where(applies, share * (last_lr / scalar("lr") - 1.0), 0.0)
        state[self._momentum.slot] = state[self._momentum.slot] * (1.0 + change)

    def after_update(self, wanted: Expr, stored: Parts, state: State) -> None:
        """Add the rounding error to the momentum."""
        error = wanted - INT8_WEIGHT.decode(stored)
        debt = error * (1.0 / self._reach) * self._rule.momentum_divisor(state)
        slot = self._momentum.slot
        state[slot] = state[slot] - where(self._is_on & (abs(debt) < float("inf")), debt, 0.0)
