"""The final loss of each recipe for saving memory, against torch's fp32 AdamW.

The small GPT trains with each, from the same weights on the same batches. A gap is its loss
minus that of fp32 with the same seed. No run clips, since stepping in backward cannot. The
task's own lr is then unstable, in fp32 too, so this takes half of it. memory.py
measures the recipes' bytes, and recipe_times.py their time.
"""

from functools import partial
from typing import NamedTuple

import command
import report
import torch
from emulation import ProductsThroughFp32
from tasks.base import train
from tasks.language import Language

import lowbit


class Recipe(NamedTuple):
    most_bytes: float  # per parameter, for weights, gradients and state
    dtype: torch.dtype = torch.bfloat16
    options: dict | None = None  # None for torch's AdamW
    mode: object = None
    has_int8_weights: bool = False

    @property
    def micro_batches(self):
        return 2 if self.mode is lowbit.quantize_gradients else 1

    def optimizer(self, model, **arguments):
        params = model.to(self.dtype).parameters()
        if self.has_int8_weights:
            lowbit.quantize_weights(model)
        if self.options is None:
            return torch.optim.AdamW(params, fused=True, **arguments)
        optimizer = lowbit.AdamW(params, **self.options, **arguments)
        if self.mode:
            self.mode(optimizer)
        return optimizer


BASELINE = "torch fp32"
RECIPES = {
    BASELINE: Recipe(16.1, torch.float32),
    "torch bf16": Recipe(8.1),
    "fp32": Recipe(10.1, torch.float32, {}),
    "master_bits=24": Recipe(7.1, options={"master_bits": 24}),
    "one-byte gradients": Recipe(5.1, options={}, mode=lowbit.quantize_gradients),
    "in backward": Recipe(4.1, options={}, mode=lowbit.step_in_backward),
    "in backward, 4-bit": Recipe(3.1, options={"bits": 4}, mode=lowbit.step_in_backward),
    "in backward, 4-bit, factored": Recipe(
        2.6, options={"bits": 4, "factored": True}, mode=lowbit.step_in_backward
    ),
    "int8 weights": Recipe(3.15, torch.bfloat16, {}, lowbit.step_in_backward, True),
    "int8 weights, factored": Recipe(
        2.15, torch.bfloat16, {"factored": True}, lowbit.step_in_backward, True
    ),
}


def run(journal, task, name, seed):
    recipe, label = RECIPES[name], f"{name}, seed {seed}"
    task.micro_batches = recipe.micro_batches
    noise = {} if recipe.options is None else {"seed": seed}
    make = partial(recipe.optimizer, lr=task.lr, **task.hyperparameters, **noise)
    settings = {"recipe": name, "steps": task.steps, "lr": task.lr, "seed": seed}
    with ProductsThroughFp32():
        return journal.run(settings, label, lambda: train(task, make, seed, label, lambda m: m))


def main():
    parser = command.parser(__doc__, "recipes", plot=False)
    parser.add_argument("--seeds", type=command.at_least(2), default=3)
    args = parser.parse_args()
    task = Language(args.data, steps=800)
    task.clip, task.lr = None, task.lr / 2
    journal = command.start(parser, args, [task])
    seeds = [
        {name: run(journal, task, name, seed)["loss"] for name in RECIPES}
        for seed in range(args.seeds)
    ]
    rows = [
        [
            name,
            report.mean_and_deviation([losses[name] for losses in seeds], 4),
            report.mean_and_deviation([x[name] - x[BASELINE] for x in seeds], 4, "+"),
        ]
        for name in RECIPES
    ]
    report.print_table(["Recipe", "Held-out loss", "Gap"], rows)


if __name__ == "__main__":
    main()
