"""Telling tensors that a kernel or Python can read from those that it cannot."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch


def is_plain(tensor: torch.Tensor) -> bool:
    """False for a subclass that keeps its data somewhere else, such as a DTensor."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def is_readable(value: Any) -> bool:
    """Is it a tensor of real numbers that Python can read?"""
    dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return dense and not value.is_meta and not value.is_complex()


def overlapping(tensors: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """One of these contiguous ones that shares memory with another, as `.data` can tie them."""
    spans = sorted([(tensor.data_ptr(), tensor.nbytes, i) for i, tensor in enumerate(tensors)])
    pairs = pairwise(spans)
    return next((tensors[i] for (a, size, _), (b, _, i) in pairs if a + size > b), None)


@torch.inference_mode(False)
def plain_tensor(
    tensor: torch.Tensor, dtype: torch.dtype, device: torch.device, copy: bool
) -> torch.Tensor:
    """Dense, contiguous, and with no lazy conjugation or negation: fit for a kernel."""
    resolved = tensor.detach().to_dense().resolve_conj().resolve_neg()
    return resolved.to(device, dtype, copy=copy, memory_format=torch.contiguous_format).contiguous()
