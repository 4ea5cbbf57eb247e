"""Decode one parameter's state from another low-bit library, into torch's keys and fp32."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lowbit import dtensors
from lowbit.checkpoint.bitsandbytes import decode_blocks, dense_tensor
from lowbit.formats.base import Slot

#: The bits in each code, by the name of torchao's tensor subclass.
_TORCHAO = {"OptimState8bit": 8, "OptimState4bit": 4}


def has_torchao_tensors(state: Any) -> bool:
    return isinstance(state, Mapping) and any(map(_torchao_bits, state.values()))


def from_torchao(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _decoded(x) if _torchao_bits(x) else x for key, x in state.items()}


def _torchao_bits(value: Any) -> int | None:
    return _TORCHAO.get(type(dtensors.local(value)).__name__)


def _decoded(tensor: torch.Tensor) -> torch.Tensor:
    part, bits = dtensors.local(tensor), _torchao_bits(tensor) or 8
    codes, levels, scales = (dense_tensor(vars(part), key) for key in ("codes", "qmap", "scale"))
    whole_blocks = scales.numel() and part.numel() % scales.numel() == 0
    if codes.dtype != torch.uint8 or codes.numel() * 8 != part.numel() * bits or not whole_blocks:
        raise ValueError(f"the codes or scales of its {type(part).__name__} do not fit its shape")
    if bits == 4:  # the earlier code has the high half
        codes = torch.stack([codes >> 4, codes & 15], -1)
    size = part.numel() // scales.numel()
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
