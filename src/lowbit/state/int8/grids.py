"""From floats to an 8-bit weight's bytes. Floats that were decoded from one get its bytes back.

Rounding to nearest would pick new scales, and so move every weight of a resumed run. But a scale is
a bfloat16 near its block's largest value, so there are few enough to try them all.
"""

import torch
from torch import Tensor

from lowbit.formats.int8_weight import INT8_WEIGHT, SCALES
from lowbit.formats.uniform import LARGEST_SCALE, SMALLEST_SCALE
from lowbit.formats.weights import WEIGHT
from lowbit.state.int8.packing import pack, parts_of, rows_and_columns

_BLOCK, _TOP_CODE = INT8_WEIGHT.block_size, 127
#: Scales that are tried, from just under the largest value to twice that. Training keeps a scale
#: under 1.43 times that value, but a write to a frozen weight may leave it higher.
_CANDIDATES = range(-1, 130)
_SAMPLED_ROWS = 64
_PIECE = 2**18  # elements that are searched at once
_FIRST_FEW = 6  # elements of a block, which rule out nearly all scales that are left


@torch.no_grad()
def packed_of(values: Tensor) -> Tensor:
    """A block that lies on some scale's grid keeps its values. Any other is rounded to nearest."""
    parts = parts_of(packed := pack(values), values.shape)
    if values.is_meta or not values.numel():
        return packed
    rows = values.detach().reshape(rows_and_columns(values.shape))
    codes, scales = (parts[name].view(len(rows), -1) for name in (WEIGHT, SCALES))
    if _is_worth_searching(rows, scales):
        count = max(1, _PIECE // max(_BLOCK, rows.shape[1]))
        for piece in zip(rows.split(count), codes.split(count), scales.split(count), strict=True):
            _restore(*piece)
    return packed


def _is_worth_searching(rows: Tensor, scales: Tensor) -> bool:
    """All blocks of a decoded weight lie on grids, so a few tell it from ordinary floats."""
    every = max(1, len(rows) // _SAMPLED_ROWS)
    blocks, usual = rows[::every, :_BLOCK], scales[::every, 0]
    return not _have_grids(blocks).any() or bool(_scales_of(blocks, usual).any())


def _have_grids(blocks: Tensor) -> Tensor:
    """A block of zeros, or with a value that is not finite, has only one encoding."""
    largest = blocks.abs().amax(1).float()
    return (largest > 0) & (largest < LARGEST_SCALE)


def _restore(rows: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Write over the codes and scales of the blocks that lie on a grid."""
    padded = torch.nn.functional.pad(rows, (0, -rows.shape[1] % _BLOCK))
    blocks = padded.reshape(-1, _BLOCK)
    found = _scales_of(blocks, scales.flatten())[:, None]
    new_codes = _codes(blocks.float(), found).view(padded.shape)[:, : rows.shape[1]]
    is_found = (found > 0).expand_as(blocks).reshape(padded.shape)[:, : rows.shape[1]]
    codes.copy_(torch.where(is_found, new_codes.to(codes.dtype), codes))
    scales.copy_(torch.where(found > 0, found, scales.view(-1, 1)).view_as(scales))


def _scales_of(blocks: Tensor, usual: Tensor) -> Tensor:
    """For each block, the scale on whose grid it lies, or 0. `usual` are those of plain rounding.

    The values may have been decoded to half precision, and widened since.
    """
    found = torch.zeros(len(blocks), dtype=torch.float32, device=blocks.device)
    is_open = _have_grids(blocks)
    for dtype in (blocks.dtype, torch.bfloat16, torch.float16)[: 1 if blocks.itemsize == 2 else 3]:
        if not is_open.any():
            break
        fits = is_open if dtype == blocks.dtype else is_open & (blocks.to(dtype) == blocks).all(1)
        found[fits] = _search(blocks[fits].float(), usual[fits], dtype)
        is_open &= found == 0
    return found


def _search(blocks: Tensor, usual: Tensor, dtype: torch.dtype) -> Tensor:
    """Of several scales that fit, as for a constant block, it takes the nearest to the usual."""
    sizes = blocks.abs()
    start = sizes.amax(1).clamp(min=SMALLEST_SCALE).view(torch.int32) >> 16
    offsets = torch.arange(_CANDIDATES.start, _CANDIDATES.stop, device=blocks.device).int()
    scales = ((start[:, None] + offsets) << 16).view(torch.float32)
    # The smallest value has been rounded least, and so it lies on the fewest grids.
    smallest = sizes.masked_fill_(sizes == 0, torch.inf).amin(1, keepdim=True)
    block, candidate = _is_on_grid(smallest, scales, dtype).nonzero(as_tuple=True)
    scale = scales[block, candidate]
    for values in (blocks[:, :_FIRST_FEW], blocks):
        pairs = zip(block.split(_PIECE // _BLOCK), scale.split(_PIECE // _BLOCK), strict=True)
        fits = torch.cat([_is_on_grid(values[i], x[:, None], dtype).all(1) for i, x in pairs])
        block, scale = block[fits], scale[fits]
    distance = (scale - usual[block]).abs()
    none = blocks.new_zeros(len(blocks))
    is_best = distance == none.scatter_reduce(0, block, distance, "amin", include_self=False)[block]
    return none.scatter_reduce(0, block[is_best], scale[is_best], "amax")


def _codes(values: Tensor, scales: Tensor) -> Tensor:
    return (values * (_TOP_CODE / scales)).round_().clamp_(-_TOP_CODE, _TOP_CODE)


def _is_on_grid(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Is each value a level, rounded to the dtype? A tie may have gone either way."""
    levels = _codes(values, scales).mul_(scales * (1 / _TOP_CODE))
    if dtype == torch.float32:
        return levels == values
    return (levels - values).abs_() <= levels.to(dtype).float().sub_(levels).abs_()
