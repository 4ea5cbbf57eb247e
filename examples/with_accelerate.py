"""Accelerate, with mixed precision, gradient accumulation and clipping."""

import torch
from accelerate import Accelerator
from torch import nn

import lowbit


def train(optimizer_class=lowbit.AdamW, mixed_precision="bf16"):
    torch.manual_seed(0)
    accelerator = Accelerator(mixed_precision=mixed_precision, gradient_accumulation_steps=2)
    model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))
    optimizer = optimizer_class(model.parameters(), lr=1e-2)
    loader = torch.utils.data.DataLoader(torch.randn(2560, 64), batch_size=32)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        with accelerator.accumulate(model):
            loss = nn.functional.mse_loss(model(batch), batch)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    return loss.item(), optimizer


if __name__ == "__main__":
    print(f"loss {train()[0]:.3f}")
