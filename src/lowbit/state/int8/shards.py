"""One rank's rows of an 8-bit weight, which a DTensor holds as its local tensor.

No block crosses a row, so a shard is an `Int8Weight` in its own right, with its own packed bytes.
"""

from typing import Any

import torch
from torch import Tensor

from lowbit.sharding import dtensors
from lowbit.state.int8 import floats, packing
from lowbit.state.int8.tensor import Int8Weight


def cut(weight: Int8Weight, param: Tensor, device: torch.device) -> Tensor:
    """A copy of this rank's rows of a whole weight, as a DTensor that is placed as `param` is."""
    shard = dtensors.shard_of(param)
    own = Int8Weight(packing.zeros(shard.shape, device), shard.shape, weight.dtype)
    if not weight.is_meta:
        for name, whole in weight.parts.items():
            own.parts[name].copy_(shard.of(whole.shape).select(whole))
    return dtensors.placed_like(own, param, param.shape)


def loadable(saved: Any, param: Any) -> Tensor:
    """Saved floats, sharded or whole, or a whole 8-bit weight, in the sharded parameter's form."""
    if isinstance(saved, Int8Weight):
        return cut(saved, param, saved.device)
    if dtensors.is_dtensor(saved) and not dtensors.is_placed_like(saved, param):
        saved = saved.redistribute(param.device_mesh, param.placements)
    part = dtensors.awaited(dtensors.part_of(saved, param))
    if not isinstance(part, Int8Weight):
        part = floats.weight_of(part, param.dtype)
    return dtensors.placed_like(part, param, param.shape)
