"""All that lowbit knows of DTensor. Each function takes plain tensors too, as held whole.

DTensor is slow to import, and is only ever looked up here once something else has done that.
"""

import math
import sys
from collections.abc import Hashable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from lowbit.sharding.shard import Cut, Shard

_MODULE = "torch.distributed.tensor"
#: Most tensors have one of these types, and a look at that is quicker than `is_dtensor`.
ORDINARY_TYPES = frozenset({torch.nn.Parameter, Tensor})


def is_dtensor(tensor: object) -> bool:
    if type(tensor) in ORDINARY_TYPES:
        return False
    return isinstance(tensor, getattr(sys.modules.get(_MODULE), "DTensor", ()))


def has_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def local(tensor: Any) -> Tensor:
    """This rank's part itself, not a copy."""
    found: Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return found


def plain_if_on_one_rank(value: Any) -> Any:
    """Such a DTensor, as of `offload_model`, is whole."""
    return local(value) if is_dtensor(value) and value.device_mesh.size() == 1 else value


def shard_of(tensor: Any) -> Shard:
    """Which part this rank holds. Raises ValueError if that is not a part, as with `Partial`."""
    if not is_dtensor(tensor):
        return _whole(tensor.shape)
    mesh = tensor.device_mesh
    if (position := mesh.get_coordinate()) is None:
        raise ValueError(
            "this rank is not in its device mesh; leave it out of this rank's optimizer"
        )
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
    for placement, parts, at in zip(placements, sizes, position, strict=True):
        # A vector's format depends on whether it is sharded, and must not on the world size.
        if placement.is_replicate() or (parts == 1 and len(shape) > 1):
            continue
        if not hasattr(placement, "dim"):
            raise ValueError(
                f"its placement {placement!r} is neither Shard nor Replicate; redistribute it to "
                "one of those"
            )
        sections = int(getattr(placement, "split_factor", 1))  # only `_StridedShard` has one
        cuts.append(Cut(placement.dim % len(shape), parts, at, sections))
    by_dim = ([cut for cut in cuts if cut.dim == dim] for dim in range(len(shape)))
    return Shard(tuple(shape), tuple(cut for same in by_dim for cut in _in_order_made(same)))


def _in_order_made(cuts: list[Cut]) -> list[Cut]:
    """The cuts of one dimension, in the order in which they were applied.

    FSDP2 cuts last what tensor parallelism has cut first, and records that as a strided shard
    with a section for each earlier part. Any other strided shard is that of a packed weight.
    """
    ordered: list[Cut] = []
    for cut in reversed(cuts):
        if cut.sections == 1:
            ordered.insert(0, cut)
        elif cut.sections == math.prod(earlier.parts for earlier in ordered):
            ordered.append(cut._replace(sections=1))
        else:
            return cuts
    return ordered


def is_placed_like(tensor: Any, param: Any) -> bool:
    return (
        is_dtensor(tensor)
        and is_dtensor(param)
        and tensor.placements == param.placements
        and tensor.device_mesh == param.device_mesh
    )


#: All of a DTensor but its values, in a form that is quick to compare with an earlier one.
description_of = attrgetter("_spec")


def part_of(tensor: Tensor, param: Tensor) -> Tensor:
    """This rank's part of a tensor that is whole, or else is placed as the parameter is."""
    if is_dtensor(tensor):
        shard_of(tensor)
        return local(tensor)
    return shard_of(param).of(tensor.shape).select(tensor) if is_dtensor(param) else tensor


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
    return awaited(local(grad))


def awaited(tensor: Any) -> Tensor:
    """The result of a collective may be a wrapper that waits for it on first use."""
    done: Tensor = tensor.wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor
    return done


def wait_for_offloaded_gradient(param: Any) -> None:
    """In a hook that FSDP2 calls, wait until the gradient has arrived on the host.

    With CPU offload, torch before 2.13 starts that copy on the current stream, and calls the
    hooks while it is in flight. Later versions have waited already, so this returns at once.
    """
    if is_dtensor(param) and local(param).is_cpu and param.device_mesh.device_type != "cpu":
        torch.get_device_module(param.device_mesh.device_type).current_stream().synchronize()


def sharding_key(param: Any) -> Hashable:
    """Equal for parameters that are cut between the same ranks. None if it is not cut."""
    if not is_dtensor(param) or all(p.is_replicate() for p in param.placements):
        return None
    return param.device_mesh, tuple(p.is_replicate() for p in param.placements)


def sum_over_parts(values: Tensor, param: Any) -> Tensor:
    """Add up the values of all the parameter's parts. Every rank that has one must call it."""
    if sharding_key(param) is None:
        return values
    module = sys.modules[_MODULE]
    placements = [p if p.is_replicate() else module.Partial() for p in param.placements]
    summed: Tensor = module.DTensor.from_local(values, param.device_mesh, placements).full_tensor()
    return summed.to(values.device)


def mean_over_parts(part: Tensor, param: Any, dims: Sequence[int]) -> Tensor:
    """The whole tensor's means along some dimensions, which stay. Every rank must call it."""
    sums = shard_of(param).stacked(1, dims).in_zeros(part.sum(list(dims), keepdim=True)[None])[0]
    return sum_over_parts(sums, param) / max(math.prod(param.shape[dim] for dim in dims), 1)


def part_of_means(means: Tensor, param: Any, dims: Sequence[int]) -> Tensor:
    """Of such means, those that belong to this rank's elements."""
    return shard_of(param).stacked(1, dims).select(means[None])[0]


def gather(part: Tensor, param: Any) -> Tensor:
    """The whole of a tensor that is cut as the parameter is. Every rank must call it."""
    if sharding_key(param) is None:
        return part
    placed: Any = placed_like(part.to(param.device_mesh.device_type), param, param.shape)
    whole: Tensor = placed.full_tensor()
    return whole.to(part.device)
