"""The paper's ablation: what each part of the method does for stability.

A small language model trains briefly at every point of a grid of lr, betas and eps. A run has
diverged if it ends over a nat worse than guessing words by their frequency. The paper's rows switch
off our guard, which keeps a positive second moment from rounding to zero. Blocks stop at the end
of a row, so here they hold 128 or 512 values, not the paper's 2048.

An interrupted command carries on from its last finished run.
"""

from functools import cached_property, partial
from itertools import product

import command
import report
import torch
from tasks.base import train
from tasks.language import Language

import lowbit
from lowbit.formats import SCHEMES
from lowbit.formats.dynamic import Dynamic
from lowbit.formats.linear import Linear

GRID = [
    {"lr": lr, "betas": betas, "eps": eps}
    for lr, betas, eps in product((2e-3, 6e-3), [(0.9, 0.999), (0.87, 0.98)], (1e-8, 1e-6))
]


class Brief(Language):
    batch_size = 4

    def __init__(self, folder):
        super().__init__(folder, steps=160)

    @cached_property
    def splits(self):
        training, held_out = super().splits
        return training, held_out[: len(held_out) // 4]


class WithStableEmbedding(Brief):
    def model(self):
        model = super().model()
        model.tokens = lowbit.nn.StableEmbedding(*model.tokens.weight.shape)
        return model


def unguarded(family):
    """The name of a scheme that has this format, with nothing added to the paper's method."""

    class Unguarded(family):
        def encode(self, value, context):
            return super().encode(value, context._replace(squared=False))

    name = f"unguarded {family.family}"
    SCHEMES[name] = SCHEMES["dynamic"]._replace(
        format_for=lambda slot, bits, size: Unguarded(bits, size, slot.signed)
    )
    return name


def adamw(scheme, block_size):
    return partial(lowbit.AdamW, scheme=scheme, block_size=block_size, rounding="nearest")


FP32 = partial(torch.optim.AdamW, fused=True)
LINEAR, DYNAMIC = unguarded(Linear), unguarded(Dynamic)
ROWS = {
    "fp32": (Brief, FP32),
    "linear, one scale": (Brief, adamw(LINEAR, "tensor")),
    "+ dynamic codes": (Brief, adamw(DYNAMIC, "tensor")),
    "+ blocks": (Brief, adamw(DYNAMIC, 2048)),
    "+ stable embedding": (WithStableEmbedding, adamw(DYNAMIC, 2048)),
    "lowbit": (Brief, lowbit.AdamW),
    "lowbit 4-bit": (Brief, partial(lowbit.AdamW, bits=4)),
}


def frequency_loss(task):
    training, held_out = task.splits
    counts = training.bincount(minlength=task.vocabulary) + 1
    return -(counts / counts.sum()).log()[held_out].mean().item()


def main():
    parser = command.parser(__doc__, "ablation")
    args = parser.parse_args()
    tasks = {kind: kind(args.data) for kind, _ in ROWS.values()}
    journal = command.start(parser, args, tasks.values())

    losses = {name: [] for name in ROWS}
    for number, (point, name) in enumerate(product(GRID, ROWS), start=1):
        task, make = tasks[ROWS[name][0]], ROWS[name][1]
        make = partial(make, **(task.hyperparameters | point))
        label = f"{number} of {len(GRID) * len(ROWS)}: {name}"
        settings = {"row": name, "steps": task.steps, "text": len(task.text), **point}
        losses[name].append(
            journal.run(settings, label, partial(train, task, make, 0, label))["loss"]
        )

    guessing = frequency_loss(tasks[Brief])
    rows = [[name, sum(x > guessing + 1 for x in found)] for name, found in losses.items()]
    print(f"Guessing by frequency gives a loss of {guessing:.3f}.")
    report.print_table(["AdamW", f"Runs that diverged, of {len(GRID)}"], rows)


if __name__ == "__main__":
    main()
