"""bf16 matrix products at a bearable speed, on processors that have no bf16 instructions."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from lowbit.state.torch_private import cpu_has_bf16_products

_PRODUCTS = {torch.mm, torch.addmm, torch.Tensor.matmul, F.linear, F.scaled_dot_product_attention}


class ProductsThroughFp32(TorchFunctionMode):
    """bf16 in, fp32 sums, bf16 out: what such instructions do, and so in backward too."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func not in _PRODUCTS or args[0].dtype != torch.bfloat16:
            return func(*args, **kwargs)
        wide = [x.float() if torch.is_tensor(x) else x for x in args]
        return func(*wide, **{k: v for k, v in kwargs.items() if k != "out"}).bfloat16()


def fast_bf16_products():
    return nullcontext() if cpu_has_bf16_products() else ProductsThroughFp32()
