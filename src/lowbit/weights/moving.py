"""`Module.to` and its kin, for a module that holds an 8-bit weight.

torch changes a plain parameter through its `.data`, but swaps a tensor subclass for a new one. That
loses its hooks and attributes, and raises while DDP or an output refers to it. So such a module
gets an `_apply` of its own, which pickled models name.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lowbit.frameworks import fsdp2, savers
from lowbit.state.int8.copies import kept_in_8_bits
from lowbit.state.int8.tensor import Int8Weight


class WeakApply:
    """`_apply_in_place` for one module. A `partial` would make a cycle, which outlives `del`.

    Converting, copying and unpickling a model all make one, so other libraries are wrapped here.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)
        savers.wrap_all()
        fsdp2.let_it_shard_int8()

    @property
    def module(self) -> nn.Module:
        if (module := self._module()) is None:
            raise RuntimeError(
                "this layer is a shallow copy of one with 8-bit weights that no longer exists; "
                "call lowbit.quantize_weights(model) again"
            )
        return module

    def __call__(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        return _apply_in_place(self.module, fn, recurse)

    def __reduce__(self) -> tuple[Any, ...]:
        return WeakApply, (self.module,)


def update_apply(module: nn.Module, has_int8_weight: bool) -> None:
    """A model that 0.2.0 has pickled holds a `partial` of `_apply_in_place`."""
    present = vars(module).get("_apply")
    if has_int8_weight:
        vars(module)["_apply"] = WeakApply(module)
    elif isinstance(present, WeakApply) or getattr(present, "func", None) is _apply_in_place:
        del vars(module)["_apply"]


def _apply_in_place(
    module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True
) -> nn.Module:
    savers.wrap_all()  # Trainer may have been imported since, and it moves its model when built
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


_apply_in_place.__qualname__ = "apply_in_place"  # its name in pickles


def __getattr__(name: str) -> Any:
    """A pickle from 0.2.0 makes no `WeakApply`, and looks this name up instead."""
    if name != _apply_in_place.__qualname__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    savers.wrap_all()
    fsdp2.let_it_shard_int8()
    return _apply_in_place


@torch.no_grad()
def _converted(weight: Int8Weight, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """As for a plain parameter, it is another object only if it enters or leaves `meta`."""
    with kept_in_8_bits():
        new = convert(weight)
    if not isinstance(new, Int8Weight):  # as from `to_empty`
        new = Int8Weight.of(new)
    if new.is_meta != weight.is_meta:
        param: Any = nn.Parameter(new, weight.requires_grad)
        param.is_unseen = weight.is_unseen
        return param  # type: ignore[no-any-return]
    if new is not weight:
        weight.data = new
    if weight.grad is not None:
        weight.grad.data = convert(weight.grad)
    return weight
