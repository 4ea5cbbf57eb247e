"""Decode one parameter's state from another low-bit library, into torch's keys and fp32."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lowbit.checkpoint.bitsandbytes import decode_blocks, dense_tensor
from lowbit.formats.base import Slot
from lowbit.sharding import dtensors

#: The dtype of the codes and the bits in each, by the name of torchao's tensor subclass.
_TORCHAO = {
    "OptimState8bit": (torch.uint8, 8),
    "OptimState4bit": (torch.uint8, 4),
    "OptimStateFp8": (torch.float8_e4m3fn, 8),
}


def has_torchao_tensors(state: Any) -> bool:
    return isinstance(state, Mapping) and any(map(_is_torchao_tensor, state.values()))


def from_torchao(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _decoded(x) if _is_torchao_tensor(x) else x for key, x in state.items()}


def _is_torchao_tensor(value: Any) -> bool:
    return type(dtensors.local(value)).__name__ in _TORCHAO


def _decoded(tensor: torch.Tensor) -> torch.Tensor:
    part = dtensors.local(tensor)
    dtype, bits = _TORCHAO[type(part).__name__]
    codes, scales = (dense_tensor(vars(part), key) for key in ("codes", "scale"))
    whole_blocks = scales.numel() and part.numel() % scales.numel() == 0
    if codes.dtype != dtype or codes.numel() * 8 != part.numel() * bits or not whole_blocks:
        raise ValueError(f"the codes or scales of its {type(part).__name__} do not fit its shape")
    if bits == 4:  # the earlier code has the high half
        codes = torch.stack([codes >> 4, codes & 15], -1)
    size = part.numel() // scales.numel()
    if dtype.is_floating_point:  # each code is its own level
        if not scales.is_floating_point() or (scales < 0).any():
            raise ValueError("its scales hold impossible values")
        values = codes.float().reshape(-1, size).mul_(scales.reshape(-1, 1))
    else:
        levels = dense_tensor(vars(part), "qmap")
        values = decode_blocks(codes.flatten(), levels, scales.flatten(), size, 2**bits)
    return dtensors.placed_like(values.view(part.shape), tensor, tensor.shape)


def with_lost_divisors(
    tensors: Mapping[str, torch.Tensor], slots: Sequence[Slot]
) -> dict[str, torch.Tensor]:
    """Give a squared slot that was rounded to zero the size of the momentum that it divides.

    Otherwise their ratio would be huge, and would take over its block's scale.
    """
    found = dict(tensors)
    for slot in slots:
        if slot.over:
            mended = torch.maximum(found[slot.over], tensors[slot.name].square())
            found[slot.over] = torch.where(tensors[slot.over] == 0, mended, found[slot.over])
    return found
