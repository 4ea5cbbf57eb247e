"""Check in one quick call that some tensors are of the same kinds as some earlier ones.

This is torch.compile's own check of types, dtypes, devices, shapes and strides. It keeps no
tensor. It is no public API, so where it is missing no check passes, which only costs time.
"""

from collections.abc import Sequence
from typing import Any, NewType

import torch

Guard = NewType("Guard", object)

_TensorGuards: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)


def guard_for(*tensors: torch.Tensor) -> Guard | None:
    if _TensorGuards is None:
        return None
    return Guard(_TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None))


def all_pass(guards: Sequence[Guard | None], *columns: Sequence[Any]) -> bool:
    """Each guard gets its entry of every column. A guard that is None fails."""
    return all(guards) and all(map(_TensorGuards.check, guards, *columns))
