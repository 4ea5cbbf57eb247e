"""Everything needed to write a new optimizer: see docs/extending.md.

Subclass `Rule` for the arithmetic and `Optimizer` for the hyperparameters. Every format, back
end and gradient mode then works with it, and so do checkpoints.
"""

from lowbit.engine.rule import Rule, State, lerp, mean, rms, sign
from lowbit.formats.base import Per, Slot
from lowbit.ir.expr import Expr, clamp, fma, maximum, minimum, scalar, where
from lowbit.optim.base import Optimizer

__all__ = [
    "Expr",
    "Optimizer",
    "Per",
    "Rule",
    "Slot",
    "State",
    "clamp",
    "fma",
    "lerp",
    "maximum",
    "mean",
    "minimum",
    "rms",
    "scalar",
    "sign",
    "where",
]
