"""The floats that stand for 8-bit weights in a state dict that others will read."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from lowbit.backends.tensors import is_plain, plain_tensor
from lowbit.formats.int8_weight import INT8_WEIGHT, SCALES
from lowbit.formats.weights import WEIGHT
from lowbit.sharding import dtensors
from lowbit.state import mapped
from lowbit.state.int8 import grids, packing
from lowbit.state.int8.tensor import Int8Weight, int8_part

Form = Literal["floats", "weights"]
#: What `state_dict()` is to hold for now: plain floats, or the 8-bit weights themselves.
wanted_form: ContextVar[Form | None] = ContextVar("wanted_form", default=None)

#: By a weight's memory and the key under which a state dict got them, the floats that still exist.
_handed_out: weakref.WeakValueDictionary[tuple[Any, Any], Tensor] = weakref.WeakValueDictionary()


@contextmanager
def state_dicts_holding(form: Form) -> Iterator[None]:
    token = wanted_form.set(form)
    try:
        yield
    finally:
        wanted_form.reset(token)


@torch.inference_mode(False)
def of(weight: Int8Weight) -> Tensor:
    """Its values as a plain tensor on the host, which is in a mapped file if it is large."""
    if weight.is_meta or not weight.is_whole or not weight.numel():
        return weight.detach().clone().to("meta" if weight.is_meta else "cpu")
    rows, columns = packing.rows_and_columns(weight.shape)
    count = max(1, mapped.PIECE // columns)
    codes, scales = (weight.parts[x].view(rows, -1).split(count) for x in (WEIGHT, SCALES))
    pieces = (packing.decode(*x, weight.dtype) for x in zip(codes, scales, strict=True))
    return mapped.tensor_of(pieces, weight.shape, weight.dtype)


def weight_of(values: Tensor, dtype: torch.dtype | None = None) -> Int8Weight:
    """The way back, which is exact for what `of` has given."""
    usable = values if values.dtype in (torch.bfloat16, torch.float16) else values.float()
    return Int8Weight(grids.packed_of(usable), values.shape, dtype or values.dtype)


def are_handed_out() -> bool:
    """Does a program still hold floats that a state dict has given it?"""
    return bool(_handed_out)


def put(state_dict: dict[Any, Any], key: Any, param: Tensor) -> None:
    """Put its floats under that key. Those of a shard stay on its device, for collectives."""
    weight = int8_part(param)
    assert weight is not None
    values = _shared_floats(state_dict, key, weight, stays=weight is not param)
    state_dict[key] = dtensors.placed_like(values, param, param.shape)


def _shared_floats(state_dict: dict[Any, Any], key: Any, weight: Int8Weight, stays: bool) -> Tensor:
    """Tied weights get one tensor, by which savers know them."""
    if weight.is_meta or not weight.is_whole:
        return of(weight)
    storage = StorageWeakRef(weight.packed.untyped_storage())  # an address could be used again
    memory = storage, weight.packed.storage_offset(), weight.dtype
    values = weight.decoded(weight.dtype) if stays and not weight.is_cpu else of(weight)
    for (other_memory, other_key), other in list(_handed_out.items()):
        is_here = other_memory == memory and dtensors.local(state_dict.get(other_key)) is other
        # The dict may hold an earlier snapshot of the same weight.
        if is_here and torch.equal(other.view(torch.uint8), values.view(torch.uint8)):
            return other
    _handed_out[memory, key] = values
    return values


def decoded(state_dict: Mapping[Any, Any]) -> dict[Any, Any]:
    """A copy with floats in place of each 8-bit weight."""
    result = dict(state_dict)
    for key, value in state_dict.items():
        if int8_part(value) is not None:
            put(result, key, value)
    return result


def packed_shape(value: object) -> tuple[int, ...] | None:
    """The shape that it records, if it is meant as an 8-bit weight's bytes."""
    if not isinstance(value, Tensor) or not is_plain(value) or value.is_meta:
        return None
    if value.dtype != torch.uint8 or value.dim() != 1 or len(value) < 32:
        return None
    _, *stack, version, block_size, rows, columns = value[-32:].clone().view(torch.int32).tolist()
    is_ours = 0 < version < 256 and block_size == INT8_WEIGHT.block_size and min(rows, columns) > 0
    return (tuple(stack) if min(stack) > 0 else (rows, columns)) if is_ours else None


def weight_on(saved: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Int8Weight:
    """The weight that these saved bytes hold. Raises ValueError unless it has that shape."""
    packing.check_packed(saved, shape)
    is_aligned = saved.data_ptr() % 16 == 0 and saved.storage_offset() % 16 == 0
    packed = plain_tensor(saved, saved.dtype, saved.device, copy=not is_aligned)
    return Int8Weight(packed.detach(), shape, dtype)  # the caller may rebind its tensor's `.data`
