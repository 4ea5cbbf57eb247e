"""8-bit weights in several processes: DDP keeps its replicas equal, and sharding is refused."""

from functools import cache, partial
from typing import Any

import torch
from torch import nn

from lowbit.state.callers import is_called_from

#: The views with which a tensor is cut into shards.
CUTS = (torch.ops.aten.split.Tensor, torch.ops.aten.split_with_sizes.default)
_SHARDERS = {
    "torch.distributed.fsdp.": "FSDP2 (fully_shard) and FSDP1",
    "torch.distributed.tensor.": "DTensor and tensor parallelism",
    "deepspeed.": "DeepSpeed",
}


def refuse_sharding() -> None:
    """These would go on with float copies of the weights, and so save nothing."""
    for package, name in _SHARDERS.items():
        if is_called_from((package,)):
            raise RuntimeError(
                f"{name} cannot shard 8-bit weights; use DDP, or leave out quantize_weights"
            )


@cache
def watch_for_ddp(weight_class: type) -> None:
    """DDP starts by sending rank 0's weights as floats, from which no rank can tell their scales.

    So their bytes are sent first, as soon as DDP takes hold of a model. DDP's own copy then
    changes nothing.
    """
    nn.modules.module.register_module_module_registration_hook(partial(_send_bytes, weight_class))


def _send_bytes(weight_class: type, parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(parent, nn.parallel.DistributedDataParallel) and name == "module" and child:
        ignored, group = getattr(parent, "parameters_to_ignore", ()), parent.process_group
        weight: Any
        for key, weight in child.named_parameters():
            if isinstance(weight, weight_class) and key not in ignored:
                torch.distributed.broadcast(weight.packed, group=group, group_src=0)  # type: ignore[attr-defined]


def broadcast(func: Any, tensors: Any, *arguments: Any) -> Any:
    """A collective writes later, where no decoded copy could follow. This one can send bytes."""
    is_broadcast = func is torch.ops.c10d.broadcast_.default
    if not is_broadcast or any(x.numel() != x.parts["weight"].numel() for x in tensors):
        raise RuntimeError(f"{func} cannot work on an 8-bit weight; give it weight.clone()")
    _, work = func([x.packed for x in tensors], *arguments)
    return tensors, work
