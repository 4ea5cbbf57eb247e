"""8-bit weights on several devices: DDP keeps its replicas equal, and most cuts are refused."""

from functools import cache, wraps
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.nn.parallel import comm

from lowbit.state.callers import is_called_from

#: The views with which a tensor is cut into shards.
CUTS = (torch.ops.aten.split.Tensor, torch.ops.aten.split_with_sizes.default)
_SHARDERS = {
    "torch.distributed.fsdp._flat_param": "FSDP1",
    "torch.distributed.fsdp._fully_shard._fsdp_param": "Before torch 2.13, FSDP2",
    "torch.distributed.tensor.": "DTensor and tensor parallelism",
    "deepspeed.": "DeepSpeed",
}


def refuse_sharding() -> None:
    """These would go on with float copies of the weights, and so save nothing."""
    for package, name in _SHARDERS.items():
        if is_called_from((package,)):
            raise RuntimeError(
                f"{name} cannot shard 8-bit weights; use DDP or the FSDP2 of torch 2.13, or leave "
                "out quantize_weights"
            )


@cache
def guard_coalesced_broadcasts(weight_class: type) -> None:
    """Wrap the two functions with which torch copies a model, in C++ that no subclass can steer.

    DDP's would send floats, from which no rank can tell the scales, so it gets the bytes instead.
    DataParallel's would hand NCCL the address 0. Neither changes for any other tensor.
    """

    def send_bytes(process_group: Any, tensors: Any, *arguments: Any, **options: Any) -> Any:
        tensors = [cast(Any, x).packed if isinstance(x, weight_class) else x for x in tensors]
        return to_ranks(process_group, tensors, *arguments, **options)

    def refuse(tensors: Any, *arguments: Any, **options: Any) -> Any:
        if any(isinstance(x, weight_class) for x in tensors):
            raise RuntimeError(
                "nn.DataParallel cannot copy 8-bit weights to several GPUs, and Trainer picks it "
                "when one process sees several; use DDP (DistributedDataParallel), as torchrun "
                "does with Trainer, or name one GPU in CUDA_VISIBLE_DEVICES"
            )
        return to_devices(tensors, *arguments, **options)

    to_devices: Any = comm.broadcast_coalesced
    comm.broadcast_coalesced = wraps(to_devices)(refuse)
    if dist.is_available():
        # No public hook tells whether DDP sends weights, or from which rank.
        to_ranks = dist._broadcast_coalesced  # type: ignore[attr-defined]
        dist._broadcast_coalesced = wraps(to_ranks)(send_bytes)  # type: ignore[attr-defined]


def is_gather(func: Any) -> bool:
    """DTensor's `full_tensor` makes this collective. It only reads, so it can be given floats."""
    return bool(func.name() == "_c10d_functional::all_gather_into_tensor")


def broadcast(func: Any, tensors: Any, *arguments: Any) -> Any:
    """A collective writes later, where no decoded copy could follow. This one can send bytes."""
    is_broadcast = func is torch.ops.c10d.broadcast_.default
    if not is_broadcast or any(x.numel() != x.parts["weight"].numel() for x in tensors):
        raise RuntimeError(f"{func} cannot work on an 8-bit weight; give it weight.clone()")
    _, work = func([x.packed for x in tensors], *arguments)
    return tensors, work
