"""What a parameter and its gradient must be, before a kernel sees their memory."""

import torch

from lowbit.backends.tensors import has_memory, is_plain
from lowbit.engine.rule import Rule
from lowbit.formats.int8_weight import INT8_WEIGHT
from lowbit.formats.weights import WEIGHT
from lowbit.sharding.dtensors import ORDINARY_TYPES, local
from lowbit.sharding.fsdp1 import check_not_fsdp1
from lowbit.state.int8.tensor import int8_part
from lowbit.state.options import Precision
from lowbit.state.storage import full_precision
from lowbit.state.weight import tensors_of

_DTYPES = (
    *(torch.float32, torch.bfloat16, torch.float16, torch.float64),
    *(torch.complex64, torch.complex128),
)


def check_bits(rule: Rule, bits: int) -> None:
    if bits == 2 and not rule.trains_with_2_bits:
        raise ValueError(
            "bits=2 is only for Adam and AdamW without amsgrad, which make up for what it rounds "
            "away; use bits=4"
        )


def check_dtypes(param: torch.Tensor, gradient: torch.dtype) -> None:
    if param.dtype not in _DTYPES:
        raise ValueError(
            f"its dtype is {param.dtype}, which is none of {_DTYPES}; convert it, or leave it out "
            "of the optimizer"
        )
    if gradient not in _DTYPES or full_precision(gradient) != full_precision(param.dtype):
        raise ValueError(
            f"it is {param.dtype}, and its gradient is {gradient}; give the gradient the "
            "parameter's dtype"
        )


def check_suits_int8(param: torch.Tensor, precision: Precision) -> None:
    """Raise ValueError unless this 8-bit weight can step with those options."""
    if full_precision(param.dtype) != torch.float32:
        raise ValueError(
            f"it is an 8-bit weight that acts as {param.dtype}; use fp32, bf16 or fp16"
        )
    encoding = precision.encoding_for(param)
    if encoding and encoding.block_size != INT8_WEIGHT.block_size:
        raise ValueError(
            f"it is an 8-bit weight, and its state has other blocks than its own; give its group "
            f"block_size={INT8_WEIGHT.block_size}"
        )
    if precision.master_bits:
        raise ValueError("it is an 8-bit weight, which keeps no residual; leave out master_bits")


def check_parameter(param: torch.Tensor) -> None:
    """Raise ValueError unless a kernel can write to it."""
    check_not_fsdp1(param)
    if (int8 := int8_part(param)) is not None and not int8.is_whole:
        raise ValueError(
            "it is a view of an 8-bit weight, and only a whole one can step; give the optimizer "
            "the module's own parameter"
        )
    param = tensors_of(param)[WEIGHT]
    _check_memory(param, "its")
    if param.is_neg() or param.is_conj():
        raise ValueError(
            "it is a lazily negated or conjugated view; use resolve_neg() and resolve_conj() on "
            "it first"
        )
    if not param.is_contiguous() and any(
        size > 1 and stride == 0 for size, stride in zip(param.shape, param.stride(), strict=True)
    ):
        raise ValueError("several of its elements share one memory location; clone it first")


def _check_memory(tensor: torch.Tensor, whose: str) -> None:
    if type(tensor) not in ORDINARY_TYPES and not is_plain(tensor):
        raise ValueError(
            f"a {type(tensor).__name__} is not supported, only plain tensors; step it with "
            "torch.optim"
        )
    if tensor.layout is not torch.strided:
        raise ValueError(
            f"{whose} layout is {tensor.layout}, and only dense tensors are supported; use "
            "to_dense() on it first"
        )
    if not has_memory(tensor):
        raise ValueError(f"{whose} memory has been freed; load it again before the step")


def usable_gradient(param: torch.Tensor, grad: torch.Tensor, takes_sparse: bool) -> torch.Tensor:
    """This rank's part of the gradient as dense values. Raises ValueError if it is unreadable."""
    if grad.layout is not torch.strided:
        if not takes_sparse:
            raise ValueError(
                "its gradient is sparse, which this optimizer does not support; "
                "use sparse=False, or SGD or Adagrad"
            )
        grad = grad.to_dense()
    if grad._is_zerotensor():  # autograd's stand-in for zeros, which has no memory
        grad = torch.zeros((), dtype=grad.dtype, device=grad.device).expand(grad.shape)
    _check_memory(grad, "its gradient's")
    check_fit(local(param), grad.shape, grad.device)
    return grad.resolve_conj().resolve_neg() if grad.is_neg() or grad.is_conj() else grad


def check_fit(param: torch.Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    if shape != param.shape or device != param.device:
        raise ValueError(
            f"its gradient has shape {tuple(shape)} on {device}, and the parameter is on "
            f"{param.device}; call zero_grad() after moving or resizing a parameter"
        )
