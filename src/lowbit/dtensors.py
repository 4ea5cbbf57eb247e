"""All that lowbit knows of DTensor. Each function takes plain tensors too, as held whole.

DTensor is slow to import, and is only ever looked up here once something else has done that.
"""

import math
import sys
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from lowbit.shard import Cut, Shard

_MODULE = "torch.distributed.tensor"


def is_dtensor(tensor: object) -> bool:
    kind = type(tensor)
    if kind is torch.nn.Parameter or kind is Tensor:
        return False
    return isinstance(tensor, getattr(sys.modules.get(_MODULE), "DTensor", ()))


def local(tensor: Any) -> Tensor:
    """This rank's part itself, not a copy."""
    found: Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return found


def shard_of(tensor: Any) -> Shard:
    """Raises ValueError unless this rank's part is one box of the whole."""
    if not is_dtensor(tensor):
        return _whole(tensor.shape)
    mesh = tensor.device_mesh
    if (position := mesh.get_coordinate()) is None:
        raise ValueError("this rank is not in its device mesh")
    shard = _shard(tensor.shape, tensor.placements, tuple(mesh.shape), tuple(position))
    if local(tensor).shape != shard.shape:
        raise ValueError(
            f"its local part has shape {tuple(local(tensor).shape)}, "
            f"and its placements {tensor.placements} give this rank {shard.shape}"
        )
    return shard


@lru_cache(maxsize=4096)
def _whole(shape: torch.Size) -> Shard:
    return Shard(tuple(shape))


@lru_cache(maxsize=4096)
def _shard(
    shape: torch.Size,
    placements: tuple[Any, ...],
    sizes: tuple[int, ...],
    position: tuple[int, ...],
) -> Shard:
    cuts: list[Cut] = []
    for placement, parts, at in reversed([*zip(placements, sizes, position, strict=True)]):
        # A vector's format depends on whether it is sharded, and must not on the world size.
        if placement.is_replicate() or (parts == 1 and len(shape) > 1):
            continue
        # FSDP2 cuts last what tensor parallelism has cut first, and calls that a strided shard.
        factor = getattr(placement, "split_factor", 1)
        dim = placement.dim % len(shape) if hasattr(placement, "dim") else None
        if dim is None or factor not in (1, math.prod(c.parts for c in cuts if c.dim == dim)):
            raise ValueError(f"its placement {placement!r} is neither Shard nor Replicate")
        cuts.insert(len(cuts) if factor > 1 else 0, Cut(dim, parts, at))
    return Shard(tuple(shape), tuple(cuts))


def is_placed_like(tensor: Any, param: Any) -> bool:
    return (
        is_dtensor(tensor)
        and is_dtensor(param)
        and tensor.placements == param.placements
        and tensor.device_mesh == param.device_mesh
    )


def part_of(tensor: Tensor, param: Tensor) -> Tensor:
    """This rank's part of a tensor that is whole, or else is placed as the parameter is."""
    if is_dtensor(tensor):
        shard_of(tensor)
        return local(tensor)
    return tensor[shard_of(param).of(tensor.shape).box] if is_dtensor(param) else tensor


def placed_like(part: Tensor, param: Any, whole: tuple[int, ...]) -> Tensor:
    """The tensor of shape `whole` of which that is this rank's part. It stays on its device."""
    if not is_dtensor(param):
        return part
    # The public `from_local` would move state that is kept on the host to the mesh's device.
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    strides = torch.empty(whole, device="meta").stride()
    meta = TensorMeta(torch.Size(whole), strides, part.dtype)
    spec = DTensorSpec(param.device_mesh, param.placements, meta)
    wrapped: Tensor = sys.modules[_MODULE].DTensor(part, spec, requires_grad=False)
    return wrapped


def local_gradient(grad: Any, param: Any) -> Tensor:
    """That of this rank's part. One that is still a partial sum is reduced, on all ranks."""
    if not is_dtensor(param):
        plain: Tensor = grad
        return plain
    if not is_dtensor(grad) or grad.device_mesh != param.device_mesh:
        raise ValueError("it is a DTensor, and its gradient is not one on the same mesh")
    if grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    part: Any = local(grad)
    # The result of a collective may be a wrapper that waits for it on first use.
    done: Tensor = part.wait() if type(part).__name__ == "AsyncCollectiveTensor" else part
    return done


def sharers(param: Any) -> Hashable:
    """Equal for parameters that are cut between the same ranks. None if it is not cut."""
    if not is_dtensor(param) or all(p.is_replicate() for p in param.placements):
        return None
    return param.device_mesh, tuple(p.is_replicate() for p in param.placements)


def sum_over_parts(values: Tensor, param: Any) -> Tensor:
    """Add up the values of all the parameter's parts. Every rank that has one must call it."""
    if sharers(param) is None:
        return values
    module = sys.modules[_MODULE]
    placements = [p if p.is_replicate() else module.Partial() for p in param.placements]
    summed: Tensor = module.DTensor.from_local(values, param.device_mesh, placements).full_tensor()
    return summed.to(values.device)


def gather(part: Tensor, param: Any) -> Tensor:
    """The whole of a tensor that is cut as the parameter is. Every rank must call it."""
    if sharers(param) is None:
        return part
    placed: Any = placed_like(part.to(param.device_mesh.device_type), param, param.shape)
    whole: Tensor = placed.full_tensor()
    return whole.to(part.device)
