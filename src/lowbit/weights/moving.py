"""`Module.to` and its kin, for a module that holds an 8-bit weight.

torch changes a plain parameter through its `.data`, but swaps a tensor subclass for a new one. That
loses its hooks and attributes, and raises while DDP or an output refers to it. So such a module
gets an `_apply` of its own, which pickled models name.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowbit.state.int8.tensor import Int8Weight


def update_apply(module: nn.Module, has_int8_weight: bool) -> None:
    if has_int8_weight:
        vars(module)["_apply"] = partial(apply_in_place, module)
    elif getattr(vars(module).get("_apply"), "func", None) is apply_in_place:
        del vars(module)["_apply"]


def apply_in_place(
    module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True
) -> nn.Module:
    params: dict[str, Any] = module._parameters
    weights = {name: x for name, x in params.items() if isinstance(x, Int8Weight)}
    params.update(dict.fromkeys(weights))  # torch passes over a None
    try:
        type(module)._apply(module, convert, recurse)
    finally:
        params.update(weights)
    for name, weight in weights.items():
        params[name] = _converted(weight, convert)
    return module


@torch.no_grad()
def _converted(weight: Int8Weight, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """As for a plain parameter, it is another object only if it enters or leaves `meta`."""
    new = convert(weight)
    if not isinstance(new, Int8Weight):  # as from `to_empty`
        new = Int8Weight.of(new)
    if new.is_meta != weight.is_meta:
        return nn.Parameter(new, weight.requires_grad)
    if new is not weight:
        weight.data = new
    if weight.grad is not None:
        weight.grad.data = convert(weight.grad)
    return weight
