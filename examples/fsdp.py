"""Train with FSDP2, save, and resume on any number of ranks. It takes GPUs if there are any.

torchrun --nproc-per-node 2 examples/fsdp.py checkpoint
torchrun --nproc-per-node 3 examples/fsdp.py checkpoint

The second run saves over the first one's checkpoint, and torch warns that it does.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import lowbit

STEPS = 20


def main(folder):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 512), nn.GELU(), nn.Linear(512, 256))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    optimizer = lowbit.AdamW(lowbit.param_groups(model), max_grad_norm=1.0)  # after sharding

    def state(step):
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    first = 0
    if (folder / ".metadata").exists():
        dcp.load(saved := state(0), checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
        first = saved["step"]

    for step in range(first, first + STEPS):
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        inputs = torch.randn(64, 256, device=device)
        loss = nn.functional.mse_loss(model(inputs), inputs.roll(1, 1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    dcp.save(state(first + STEPS), checkpoint_id=folder)
    if dist.get_rank() == 0:
        print(f"step {first + STEPS} on {dist.get_world_size()} ranks: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "checkpoint"))
