"""Products under autocast, which would itself make a copy of the weight and keep it."""

from typing import Any

import torch
from torch import Tensor

from lowbit.state.int8.geometry import Geometry

_NAMES = ("mm", "addmm", "bmm", "baddbmm", "matmul")
#: The functions that autocast runs in half precision on every device.
PRODUCTS = frozenset(
    [torch.nn.functional.linear, Tensor.__matmul__, Tensor.__rmatmul__]
    + [getattr(owner, name) for owner in (torch, Tensor) for name in _NAMES]
)


class _Cast(torch.autograd.Function):
    """The same bytes, to be decoded to another dtype."""

    @staticmethod
    def forward(ctx: Any, weight: Any, dtype: torch.dtype) -> Any:
        ctx.save_for_backward(weight)
        return weight.on_same_bytes(dtype, Geometry.of(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        [weight] = ctx.saved_tensors  # this raises if the weight has changed since forward
        return grad.to(weight.dtype), None


def cast(weight: Tensor) -> Any:
    """The 8-bit weight in the dtype that autocast would give it."""
    device = weight.device.type
    if not torch.amp.is_autocast_available(device) or not torch.is_autocast_enabled(device):
        return weight
    dtype = torch.get_autocast_dtype(device)
    stays = weight.dtype in (dtype, torch.float64) or torch.compiler.is_compiling()
    return weight if stays else _Cast.apply(weight, dtype)  # type: ignore[no-untyped-call]
