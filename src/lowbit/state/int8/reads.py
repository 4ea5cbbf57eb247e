"""torch's copies and indexing, which decode only what they return.

Each function here gets the operation and its arguments, with a `Window` for each 8-bit weight. It
returns NotImplemented for what it leaves to the general way, which also raises torch's own errors.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from lowbit.formats.int8_weight import INT8_WEIGHT
from lowbit.state.int8 import packing
from lowbit.state.int8.window import Window

_aten = torch.ops.aten
#: Picking an element takes some 32 bytes of scratch, and decoding all takes two or four for each.
_PICKED_SHARE = 1 / 16


def _like(func: Any, window: Any, *arguments: Any, **options: Any) -> Any:
    """`zeros_like` and its kin need no values."""
    if not isinstance(window, Window):
        return NotImplemented
    device = options.pop("device", None) or window.codes.device
    return func(window.geometry.on_meta(window.dtype), *arguments, device=device, **options)


def _new_copy(func: Any, window: Window, non_blocking: bool = False, **options: Any) -> Any:
    if options.get("pin_memory") or options.get("layout") not in (None, torch.strided):
        return NotImplemented
    out = _like(_aten.empty_like.default, window, **options)
    is_as_decoded = (out.dtype, out.device) == (window.dtype, window.codes.device)
    if is_as_decoded and out.is_contiguous() and (rows := window.rows()):
        del out  # before its replacement is allocated
        return packing.decode(*rows, window.dtype).view(window.geometry.size)
    return window.copy_to(out)


def _copy(func: Any, target: Any, source: Any, non_blocking: bool = False) -> Any:
    if isinstance(target, Window) or type(target) not in (Tensor, torch.nn.Parameter):
        return NotImplemented
    if target.layout is not torch.strided or target.shape != source.geometry.size:
        return NotImplemented
    return source.copy_to(target)


def _embedding(func: Any, window: Any, indices: Any, *options: Any) -> Any:
    if not isinstance(window, Window) or len(window.geometry.size) != 2:
        return NotImplemented
    rows = _index_select(_aten.index_select.default, window, 0, indices.reshape(-1))
    return rows if rows is NotImplemented else rows.view(*indices.shape, window.geometry.size[1])


def _index_select(func: Any, window: Any, dim: int, index: Any) -> Any:
    if not isinstance(window, Window) or not -(dims := len(window.geometry.size)) <= dim < dims:
        return NotImplemented
    dim %= dims
    if (rows := _pick_rows(window, dim + 1, lambda x: func(x, dim, index))) is not NotImplemented:
        return rows
    # `index_select` would copy an expanded tensor. `index` does not, but takes negative indices.
    checked = func(torch.arange(window.geometry.size[dim], device=window.codes.device), 0, index)
    return _pick_elements(window, lambda x: _aten.index(x, [*[None] * dim, checked]))


def _index(func: Any, window: Any, indices: Sequence[Tensor | None]) -> Any:
    if not isinstance(window, Window):
        return NotImplemented
    masks = [x for x in indices if x is not None and x.dtype in (torch.bool, torch.uint8)]
    dims = len(indices) + sum(mask.dim() - 1 for mask in masks)
    rows = _pick_rows(window, dims, lambda x: func(x, indices))
    return _pick_elements(window, lambda x: func(x, indices)) if rows is NotImplemented else rows


def _gather(func: Any, window: Any, *arguments: Any, **options: Any) -> Any:
    if not isinstance(window, Window):
        return NotImplemented
    return _pick_elements(window, lambda x: func(x, *arguments, **options))


def _pick_rows(window: Window, dims: int, pick: Callable[[Tensor], Tensor]) -> Any:
    """If indexing the first `dims` dimensions keeps rows whole, it can be done to their bytes."""
    indexed, entry = window.geometry.size[:dims], window.geometry.size[dims:]
    count, rest = divmod(math.prod(entry), window.codes.shape[1])
    if rest or not entry or not (rows := window.rows()):
        return NotImplemented
    codes, scales = (pick(x.view(*indexed, count, x.shape[1])) for x in rows)
    values = packing.decode(codes.flatten(0, -2), scales.flatten(0, -2), window.dtype)
    return values.view(*codes.shape[:-2], *entry)


def _pick_elements(window: Window, pick: Callable[[Tensor], Tensor]) -> Any:
    """Index the elements' positions, and decode each as a row of its own."""
    size, strides, offset = geometry = window.geometry
    device, length = window.codes.device, window.codes.shape[1]
    picked = pick(torch.zeros((), dtype=torch.bool, device=device).expand(size))
    if picked.numel() > _PICKED_SHARE * geometry.numel:
        return NotImplemented
    positions = torch.full(picked.shape, offset, device=device)
    for dim, stride in enumerate(strides):
        steps = torch.arange(size[dim], device=device) * stride
        positions += pick(steps.view(-1, *[1] * (len(size) - dim - 1)).expand(size))
    rows, columns = positions.view(-1, 1) // length, positions.view(-1, 1) % length
    scales = window.scales[rows, columns // INT8_WEIGHT.block_size]
    return packing.decode(window.codes[rows, columns], scales, window.dtype).view(picked.shape)


_LIKE = (
    *(_aten.empty_like, _aten.zeros_like, _aten.ones_like, _aten.full_like),
    *(_aten.rand_like, _aten.randn_like),
    *(_aten.new_empty, _aten.new_empty_strided, _aten.new_zeros, _aten.new_ones, _aten.new_full),
)
OPERATIONS: dict[Any, Callable[..., Any]] = {
    **{packet.default: _like for packet in _LIKE},
    _aten.clone.default: _new_copy,
    _aten._to_copy.default: _new_copy,
    _aten.copy_.default: _copy,
    _aten.embedding.default: _embedding,
    _aten.index_select.default: _index_select,
    _aten.index.Tensor: _index,
    _aten.gather.default: _gather,
}
