"""Error feedback for 8-bit weights (ECO, arXiv 2601.22101).

What rounding takes from a weight is added to its momentum, in just the amount that moves the
weight by as much over the following steps. So the weight stays near the path of an fp32 one, and
nothing more is stored. We call that part of the momentum its *debt*.

A block feeds back all of its errors or none. A limit on single errors would keep the many small
ones and cut the few large ones of the other sign, and the weights would run away.
"""

import math
import warnings

from lowbit.engine.feedback_scalars import DEBT_FACTOR, DEBT_REACH, REACH
from lowbit.engine.rule import Momentum, Rule, State
from lowbit.formats.base import Parts
from lowbit.formats.int8_weight import INT8_WEIGHT
from lowbit.ir.expr import Expr, block_max, const, scalar, where
from lowbit.state.debt import DEBT_KEY, Debt, warn_of_unguarded_debt
from lowbit.state.optimizer_view import Group, ListedParam, OptimizerView
from lowbit.state.storage import Storage

# As lr falls, a debt takes more and more of the momentum's range. Where one step of the grid would
# take more than this, as at lr 0, the block is only rounded stochastically.
_LARGEST_DEBT = 1024.0
# The RMS of the debts, in steps of the grid.
_USUAL_DEBT = 0.6


def momentum_for_feedback(rule: Rule, state: Storage) -> Momentum | None:
    """Under 8 bits, a momentum's own rounding loses about as much as feedback would save."""
    return rule.momentum if state.encoding is None or state.encoding.bits >= 8 else None


def warn_without_feedback(view: OptimizerView, group: Group, rule: Rule, state: Storage) -> None:
    momentum = rule.momentum
    if momentum is None or not 0 < view.algorithm.scalars(group, 1)[momentum.decay] < 1:
        cause = f"{view.name} has no momentum here that can take their rounding error"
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


def drop_debt_record(view: OptimizerView, member: ListedParam) -> None:
    """For a step without feedback. The last one had it, if the weight or `bits` has changed."""
    state = view.state.get(member.param)
    if isinstance(state, dict) and DEBT_KEY in state:
        debt = Debt.of(state)
        del state[DEBT_KEY]
        warn_of_unguarded_debt(debt, member.param)


class Feedback:
    """The feedback of one step, around a rule's `update`."""

    def __init__(self, rule: Rule, momentum: Momentum, weight: Parts) -> None:
        self._rule, self._momentum = rule, momentum
        self._grid = INT8_WEIGHT.grid_step(weight)

    def before_update(self, grad: Expr, state: State) -> None:
        """Keep a sudden rise of lr, or of the momentum's decay, from multiplying the debt.

        Debt and true momentum cannot be told apart, so the whole is scaled by the debt's share in
        its variance. That is near 1 at a small lr, where the true momentum counts for little.
        """
        usual = self._momentum.usual_size
        if self._momentum.holds_lr:  # nothing says how large its true part is
            usual = const(0.0)
        elif usual is None:
            usual = block_max(abs(grad).bits()).from_bits()
        true = usual * scalar(DEBT_REACH) / (_USUAL_DEBT * self._grid)
        share = 1.0 / (1.0 + true * true)
        factor = where(share > 0.0, (1.0 - share) + share * scalar(DEBT_FACTOR), 1.0)
        slot = self._momentum.slot
        state[slot] = state[slot] * where(scalar(DEBT_FACTOR) < 1.0, factor, 1.0)

    def after_update(self, wanted: Expr, stored: Parts, state: State) -> None:
        """Add the rounding error to the momentum."""
        reach = scalar(REACH) * self._momentum.gain
        usual_reach = reach * scalar("lr") if self._momentum.holds_lr else reach
        limit = where(usual_reach * _LARGEST_DEBT > self._grid, math.inf, 0.0)
        error = wanted - INT8_WEIGHT.decode(stored)
        debt = error * (1.0 / reach) * self._rule.momentum_divisor(state)
        slot = self._momentum.slot
        state[slot] = state[slot] - where(abs(debt) < limit, debt, 0.0)
