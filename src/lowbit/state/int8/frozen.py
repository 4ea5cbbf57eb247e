"""Writes to a frozen 8-bit weight, which are rounded so that they can be undone.

PEFT adds an adapter to the frozen base and subtracts it again, at every step of some trainers.
Independent roundings would add up, and nothing trains the base back. So the *size* of a change is
rounded to whole levels, and the opposite change gets the same noise, and hence the same size.
"""

from functools import cache

import torch
from torch import Tensor

from lowbit.formats.base import Context
from lowbit.formats.int8_weight import INT8_WEIGHT, SCALES
from lowbit.formats.weights import WEIGHT
from lowbit.ir.expr import Buffer, Graph, block_max, load, maximum, where, wrap
from lowbit.ir.noise import WEIGHT_STREAM, below, uniform
from lowbit.state.int8 import packing

_VALUES, _CHANGE = Buffer("values", torch.float32), Buffer("change", torch.float32)
_TOP_CODE = 127
_TOO_FAR = 256.0  # levels, which take any code out of range
_FRACTION_BITS = 12  # few enough that fp32's errors leave a whole number of levels whole
#: One unrelated number for each piece of the matrix.
_STRIDES = tuple(pow(0x9E3779B1, power, 2**32) for power in range(1, 9))


def add(packed: Tensor, old: Tensor, change: Tensor) -> None:
    """Add to the weight, whose fp32 values are `old`.

    No scale shrinks. It would have to grow at the next merge, and round its block again each time.
    """
    _write(packed, old + change, change.float(), False)


def assign(packed: Tensor, old: Tensor, values: Tensor) -> None:
    """Give new fp32 values to the weight, whose present ones are `old`."""
    _write(packed, values, values - old, True)


@torch.library.custom_op("lowbit::write_frozen_weight", mutates_args=("packed",))
def _write(packed: Tensor, values: Tensor, change: Tensor, may_shrink: bool) -> None:
    tensors = {_VALUES.name: values, _CHANGE.name: change}
    key = _next_noise_key(packing.writes_of(packed), change)
    packing.run(_graph(may_shrink), packing.parts_of(packed, values.shape) | tensors, key)


def _next_noise_key(writes: Tensor, change: Tensor) -> int:
    """Move the weight's counter by a distance that the opposite change takes back.

    The key is the sum of the two ends, so it is the same there and back. A change that is repeated,
    or followed by another, goes on to new keys, and so small steps still add up.
    """
    ramp = torch.linspace(1, 2, change.numel(), dtype=change.dtype, device=change.device)
    pieces = ramp.mul_(change.flatten()).tensor_split(len(_STRIDES))  # so +1 and -1 do not cancel
    sums = torch.stack([x.sum() for x in pieces]).tolist()
    distance = sum(stride * ((x > 0) - (x < 0)) for stride, x in zip(_STRIDES, sums, strict=True))
    start = int(writes)
    writes.fill_(wrap(start + distance))
    return int(2 * start + distance) % 2**32


@cache
def _graph(may_shrink: bool) -> Graph:
    """A block whose scale must move is rounded as any other weight's is."""
    old, value, change = packing.loaded(), load(_VALUES), load(_CHANGE)
    noise = uniform(WEIGHT_STREAM, even=False)
    size = abs(change) * (1 / INT8_WEIGHT.grid_step(old))
    size = where(size < _TOO_FAR, size, _TOO_FAR)  # NaN too
    fixed_point = (size * float(1 << _FRACTION_BITS) + 0.5).to_int()
    levels = (fixed_point + below(noise, _FRACTION_BITS)) >> _FRACTION_BITS
    codes = where(change < 0.0, old[WEIGHT] - levels, old[WEIGHT] + levels)
    rescaled = INT8_WEIGHT.encode(value, Context(noise, value, old=old))
    stays = block_max(maximum(codes, 0 - codes)) <= _TOP_CODE
    if may_shrink:
        stays = stays & (rescaled[SCALES] >= old[SCALES])
    shifted = {WEIGHT: codes, SCALES: old[SCALES]}
    parts = {name: where(stays, x, rescaled[name]) for name, x in shifted.items()}
    return Graph(packing.stores(parts), INT8_WEIGHT.block_size, samples=packing.samples())
