"""What an old torch lacks to run FSDP2 on a CPU, though it has all of it for GPUs.

With these, the tests of sharding meet that torch's own FSDP2, DTensors and checkpoints.
"""

import torch
import torch.distributed as dist


def let_fsdp2_run_on_the_cpu():
    if hasattr(torch.cpu.Stream, "record_event"):
        return
    torch.cpu.Stream.record_event = lambda stream: torch.cpu.Event()
    torch.cpu.Stream.wait_event = lambda stream, event: None
    dist.all_reduce = _able_to_average(dist.all_reduce, "tensor")
    dist.reduce_scatter_tensor = _able_to_average(dist.reduce_scatter_tensor, "output")


def _able_to_average(collective, name_of_result):
    """gloo can only add up."""

    def run(*args, **kwargs):
        if kwargs.get("op") is not dist.ReduceOp.AVG:
            return collective(*args, **kwargs)
        collective(*args, **kwargs | {"op": dist.ReduceOp.SUM})
        result = args[0] if args else kwargs[name_of_result]
        result.div_(dist.get_world_size(kwargs.get("group")))

    return run
