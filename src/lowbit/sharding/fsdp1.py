"""Refusing torch's first FSDP, which keeps the parameters in flat tensors of its own."""

import torch

#: The attribute that it sets on those.
FSDP1_MARK = "_fsdp_flattened"


def check_not_fsdp1(param: torch.Tensor) -> None:
    if hasattr(param, FSDP1_MARK):
        raise ValueError(
            "FSDP1 (FullyShardedDataParallel) would corrupt checkpoints of low-bit state; "
            "use FSDP2, torch.distributed.fsdp.fully_shard"
        )
