"""The recipes for saving memory, as every benchmark of them sets them up."""

from typing import NamedTuple

import torch

import lowbit


class Recipe(NamedTuple):
    weights: torch.dtype  # int8 stands for `quantize_weights` on a model in bf16
    options: dict | None = None  # of lowbit.AdamW, or None for torch's

    @property
    def gradients(self):
        return (self.options or {}).get("gradients")

    @property
    def micro_batches(self):
        """One-byte sums are for jobs that accumulate, and each addition rounds them."""
        return 2 if self.gradients == "quantized" else 1

    def optimizer(self, model, seed=0, **arguments):
        """Convert the model in place, and return its optimizer."""
        if self.weights is torch.int8:
            lowbit.quantize_weights(model.bfloat16())
        else:
            model.to(self.weights)
        if self.options is None:
            return torch.optim.AdamW(model.parameters(), fused=True, **arguments)
        return lowbit.AdamW(model.parameters(), seed=seed, **self.options | arguments)


_SUMS, _BACKWARD = {"gradients": "quantized"}, {"gradients": "backward"}
BASELINE = "torch fp32"
RECIPES = {
    BASELINE: Recipe(torch.float32),
    "torch bf16": Recipe(torch.bfloat16),
    "fp32": Recipe(torch.float32, {}),
    "fp32, 4-bit": Recipe(torch.float32, {"bits": 4}),
    "fp32, factored": Recipe(torch.float32, {"factored": True}),
    "bf16, master_bits=24": Recipe(torch.bfloat16, {"master_bits": 24}),
    "bf16, sums": Recipe(torch.bfloat16, _SUMS),
    "bf16, backward": Recipe(torch.bfloat16, _BACKWARD),
    "bf16, backward, 4-bit": Recipe(torch.bfloat16, _BACKWARD | {"bits": 4}),
    "bf16, backward, 4-bit, factored": Recipe(
        torch.bfloat16, _BACKWARD | {"bits": 4, "factored": True}
    ),
    "int8, backward": Recipe(torch.int8, _BACKWARD),
    "int8, sums, factored": Recipe(torch.int8, _SUMS | {"factored": True}),
    "int8, backward, factored": Recipe(torch.int8, _BACKWARD | {"factored": True}),
}
