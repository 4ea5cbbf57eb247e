"""Checks of a group's hyperparameters."""

import math
import warnings
from typing import Any

import torch

from lowbit.backends.tensors import is_readable
from lowbit.engine.scalars import Number
from lowbit.state.optimizer_view import Group


def check_range(name: str, value: Any, below: float = math.inf, signed: bool = False) -> None:
    """Raise ValueError unless it is one number, as such or in a tensor, from 0 to under `below`."""
    one = hasattr(value, "__float__")
    if isinstance(value, torch.Tensor):
        one = is_readable(value) and value.numel() == 1
    if not one or not (abs(float(value)) < below and (signed or float(value) >= 0)):
        limits = "" if signed else " of at least 0"
        limits += f" and below {below}" if below < math.inf else ""
        raise ValueError(f"{name} must be a number{limits}, not {value!r}")


def check_non_negative(group: Group, *keys: str) -> None:
    for key in keys:
        check_range(key, group[key])


def check_positive(group: Group, *keys: str) -> None:
    for key in keys:
        check_range(key, group[key], signed=True)
        if group[key] <= 0:
            raise ValueError(f"{key} must be above 0, not {group[key]!r}")


def check_count(group: Group, key: str, count: int) -> None:
    values = group[key]
    listed = hasattr(values, "__len__") and getattr(values, "ndim", 1) == 1
    if not listed or len(values) != count:
        what = "a pair of" if count == 2 else count
        raise ValueError(f"{key} must be {what} numbers, not {values!r}")


def check_betas(group: Group, count: int) -> None:
    check_count(group, "betas", count)
    for i, beta in enumerate(group["betas"]):
        check_range(f"betas[{i}]", beta, below=1)


def check_non_negative_pair(group: Group, key: str) -> None:
    check_count(group, key, 2)
    for i, value in enumerate(group[key]):
        check_range(f"{key}[{i}]", value)


def check_real(param: torch.Tensor, algorithm: str) -> None:
    if param.is_complex():
        raise ValueError(f"{algorithm} is for real parameters, not {param.dtype}; use AdamW")


def warn_of_long_memory(group: Group, name: str, decay: Number) -> None:
    """Each step adds a fortieth of a 4-bit momentum's variance, which its decay must remove."""
    if group["bits"] in (2, 4) and decay > 0.97:
        warnings.warn(
            f"with {name}={float(decay):g}, a {group['bits']}-bit momentum gathers rounding noise "
            "as large as itself; use bits=8",
            stacklevel=3,
        )


def is_used(value: Number) -> bool:
    """Can it be other than zero? A kernel that leaves out its term is faster."""
    return isinstance(value, torch.Tensor) or value != 0
