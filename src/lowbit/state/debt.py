"""What a parameter's state says of the rounding errors that its momentum holds.

An 8-bit weight's errors are fed back into the momentum: see `engine.feedback`. They are its *debt*.
"""

import struct
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from lowbit.state.int8.tensor import is_int8

#: A distributed checkpoint loads only into the keys that it was saved with, and a flattened one
#: takes no tuple. So all of a `Debt` is under this one key, as the bytes of one int.
DEBT_KEY = "feedback_lr"
_BYTES = struct.Struct("<3d")


class Debt(NamedTuple):
    """The record of a momentum's debt.

    Attributes:
        lr: the parameter's recent lr above 0, smoothed, if the debt depends on it. Otherwise 0.
        trend: by how much that lr rises in a step.
        size: how much of the momentum stands for an error of 1 in the weight, as an RMS over the
            recent steps. It is None in state from version 0.2, which saved `lr` alone, as a float.
    """

    lr: float
    trend: float
    size: float | None

    @staticmethod
    def of(state: Mapping[Any, Any]) -> "Debt":
        saved = state.get(DEBT_KEY, 0)
        if isinstance(saved, int):
            return Debt(*_BYTES.unpack(saved.to_bytes(_BYTES.size, "little")))
        return Debt(float(saved), 0.0, None)

    def as_saved(self) -> int:
        return int.from_bytes(_BYTES.pack(*self), "little")


def warn_of_unguarded_debt(debt: Debt, param: torch.Tensor) -> None:
    """For state that is to go on without the feedback that keeps its debt in bounds."""
    if debt.lr:
        whose = "an 8-bit" if is_int8(param) else "a plain"
        warnings.warn(
            f"{whose} weight's momentum still holds rounding errors from its steps in 8 bits. "
            f"Without lowbit's error feedback, an lr above {debt.lr:g} would magnify them, as "
            "would a longer momentum. Raise neither in the next 100 steps, or start a new "
            "optimizer",
            stacklevel=1,
        )
