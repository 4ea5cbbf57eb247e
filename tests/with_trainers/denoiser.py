"""A diffusers model, in a script with the usual switch for 8-bit Adam and no word of lowbit."""

import argparse
import json
import os

import torch
from accelerate import Accelerator
from diffusers import DDPMScheduler, UNet2DModel

parser = argparse.ArgumentParser()
parser.add_argument("--use_8bit_adam", action="store_true")
parser.add_argument("--steps", type=int)
args = parser.parse_args()

if args.use_8bit_adam:
    import bitsandbytes as bnb

    optimizer_class = bnb.optim.AdamW8bit
else:
    optimizer_class = torch.optim.AdamW

torch.manual_seed(0)
blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
model = UNet2DModel(8, block_out_channels=[32], layers_per_block=1, **blocks)
accelerator, scheduler = Accelerator(cpu=True), DDPMScheduler()
model, optimizer = accelerator.prepare(model, optimizer_class(model.parameters(), lr=1e-3))
first = max((int(name) for name in os.listdir() if name.isdecimal()), default=0)
if first:
    accelerator.load_state(str(first))
for step in range(first, args.steps):
    torch.manual_seed(step + 1000 * accelerator.process_index)
    images, noise, times = (
        torch.zeros(4, 3, 8, 8),
        torch.randn(4, 3, 8, 8),
        torch.randint(999, (4,)),
    )
    loss = (model(scheduler.add_noise(images, noise, times), times).sample - noise).square().mean()
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
accelerator.save_state(str(args.steps))
keys = {key for state in optimizer.state.values() for key in state}
accelerator.print(json.dumps({"loss": loss.item(), "keys": sorted(keys)}))
