"""Telling tensors that a kernel or Python can read from those that it cannot."""

from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any

import torch


def is_plain(tensor: torch.Tensor) -> bool:
    """False for a subclass that keeps its data somewhere else, such as a DTensor."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def is_readable(value: Any) -> bool:
    """Is it a tensor of real numbers that Python can read?"""
    dense = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return dense and not value.is_meta and not value.is_complex()


def has_memory(tensor: torch.Tensor) -> bool:
    """A framework can free a tensor's memory and leave its shape."""
    return bool(tensor.untyped_storage().nbytes()) or not tensor.numel()


def ints_on(device: torch.device, values: Sequence[int]) -> torch.Tensor:
    """`torch.tensor(values, device=device)` would wait for the device."""
    return _sent_to(device, torch.tensor(values, dtype=torch.int64, device="cpu"))


def floats_on(
    device: torch.device, values: Sequence[float | torch.Tensor], dtype: torch.dtype
) -> torch.Tensor:
    """The same for floats, of which some may be tensors on a device."""
    later = {i: x for i, x in enumerate(values) if isinstance(x, torch.Tensor) and not x.is_cpu}
    known = [0.0 if i in later else float(x) for i, x in enumerate(values)]
    found = _sent_to(device, torch.tensor(known, dtype=dtype, device="cpu"))
    if later:
        stacked = torch.stack([x.reshape(()).to(device, dtype) for x in later.values()])
        found[ints_on(device, list(later))] = stacked
    return found


def _sent_to(device: torch.device, on_host: torch.Tensor) -> torch.Tensor:
    if device.type in ("cuda", "xpu"):
        return on_host.pin_memory().to(device, non_blocking=True)
    return on_host.to(device)


def bytes_spanned(tensor: torch.Tensor) -> int:
    """From its first element's address to the end of its last element."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def overlapping(tensors: Sequence[torch.Tensor]) -> list[int]:
    """The positions of those that may share memory with another, as `.data` can tie them."""
    return overlapping_spans(map(torch.Tensor.data_ptr, tensors), map(bytes_spanned, tensors))


def overlapping_spans(addresses: Iterable[int], sizes: Iterable[int]) -> list[int]:
    """The same, from the address of each and its `bytes_spanned`."""
    found: set[int] = set()
    furthest, end = 0, 0
    for address, size, i in sorted(zip(addresses, sizes, count())):
        if size and address < end:
            found |= {furthest, i}
        if size and address + size > end:
            furthest, end = i, address + size
    return sorted(found)


@torch.inference_mode(False)
def plain_tensor(
    tensor: torch.Tensor, dtype: torch.dtype, device: torch.device, copy: bool
) -> torch.Tensor:
    """Dense, contiguous, and with no lazy conjugation or negation: fit for a kernel."""
    resolved = tensor.detach().to_dense().resolve_conj().resolve_neg()
    return resolved.to(device, dtype, copy=copy, memory_format=torch.contiguous_format).contiguous()
