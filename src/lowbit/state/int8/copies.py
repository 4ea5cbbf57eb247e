"""Copies of an 8-bit weight in another dtype or on another device.

Such a copy is a plain tensor, since the caller may keep an average in it. Only a copy that takes
the weight's place stays in 8 bits: in `Module.to`, and in `weight.data = weight.data.to(...)`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from lowbit.state.torch_private import shares_its_memory

stay_in_8_bits = ContextVar("stay_in_8_bits", default=False)
are_only_read = ContextVar("are_only_read", default=False)


@contextmanager
def kept_in_8_bits(only_read: bool = False) -> Iterator[None]:
    """In here, `weight.to(...)` decodes nothing. It copies the bytes, or shares them to be read."""
    staying, reading = stay_in_8_bits.set(True), are_only_read.set(only_read)
    try:
        yield
    finally:
        stay_in_8_bits.reset(staying)
        are_only_read.reset(reading)


def is_converted_copy(new: Tensor, weight: Tensor) -> bool:
    """Is `new` just what `weight.to(...)` gives, with no other tensor on its memory?"""
    if type(new) is not Tensor or not new.is_floating_point() or new.shape != weight.shape:
        return False
    if (new.dtype, new.device) == (weight.dtype, weight.device):
        return False
    if not new.is_contiguous() or shares_its_memory(new):
        return False
    if new.is_meta or weight.is_meta:
        return new.is_meta
    expected = weight.detach().to(new.device, new.dtype)
    return torch.equal(new.detach().view(torch.uint8), expected.view(torch.uint8))  # NaN too
