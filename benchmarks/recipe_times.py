"""The time that each recipe of recipes.py spends in the optimizer, beside torch's fused AdamW.

The weights have GPT-2 small's shapes, and backward only hands out gradients that are ready. So a
turn times the optimizer's step and a gradient mode's work in backward, and none of the model's
own. int8_weights.py times whole training steps. Run it with nothing else running. It exits with 1
if a target is missed.
"""

import argparse
import os
from functools import partial

import command
import report
import torch
from recipes import BASELINE, RECIPES
from speed import describe
from torch import nn
from turns import Turns
from workloads import in_a_new_process

from lowbit.backends.cpu import jit
from lowbit.cli.timing import gpt2_shapes, seconds

CPU = torch.device("cpu")
#: The most time, relative to fused torch's with fp32 weights.
TARGETS = {
    "bf16, backward": 1.0,
    "bf16, sums": 1.5,
    "int8, backward, factored": 1.5,
    "int8, sums, factored": 2.0,
    "fp32, 4-bit": 1.0,
    "fp32, factored": 1.0,
}


def stepper(recipe, shapes):
    model = nn.ModuleList(
        nn.Embedding(*shape) if len(shape) == 2 else nn.ParameterList([torch.randn(shape)])
        for shape in shapes
    )
    optimizer, params = recipe.optimizer(model, lr=1e-4), list(model.parameters())
    gradients = [torch.randn(x.shape, dtype=x.dtype).mul_(1e-3) for x in params]

    class ReadyGradients(torch.autograd.Function):
        @staticmethod
        def forward(context, *params):
            return torch.zeros(())

        @staticmethod
        def backward(context, _):
            return tuple(x.detach() for x in gradients)  # autograd would copy the originals

    def step():
        ReadyGradients.apply(*params).backward()
        optimizer.step()
        optimizer.zero_grad()

    step(), step()  # these start the state and compile
    return step


def measure(names, shapes, rounds, processor=None):
    """The table's rows, each with its relative time last."""
    if processor:
        held_back = jit.host().held_to(processor)
        jit.host = lambda: held_back
    baseline, rows = stepper(RECIPES[BASELINE], shapes), []
    for name in names:
        steps = baseline, stepper(RECIPES[name], shapes)
        turns = Turns([partial(seconds, step, CPU) for step in steps], rounds)
        rows.append([name, *turns.milliseconds(), turns.ratio(1, 0)])
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES)[1:])
    parser.add_argument("--rounds", type=command.at_least(1), default=9)
    parser.add_argument("--avx2", action="store_true", help="hold our code and torch's to AVX2")
    args = parser.parse_args()
    shapes = gpt2_shapes(768, 12)
    if args.avx2:
        if not jit.host().has("avx2"):
            parser.error("--avx2 needs a processor that has AVX2")
        os.environ["ATEN_CPU_CAPABILITY"] = "avx2"  # torch reads it once in a process
        found = in_a_new_process(measure, args.recipes, shapes, args.rounds, "haswell")
    else:
        found = measure(args.recipes, shapes, args.rounds)
    print(f"torch {torch.__version__}, {describe(CPU)}{', held to AVX2' if args.avx2 else ''}")
    rows = [[name, *times, f"{x:.2f}", TARGETS.get(name, "")] for name, *times, x in found]
    headings = ["Recipe", "Fused fp32, ms", "The recipe, ms", "Relative time", "Target"]
    report.print_table(headings, rows)
    report.finish(
        [
            (f"{name}, at most {TARGETS[name]}: {ratio:.2f}", ratio <= TARGETS[name])
            for name, *_, ratio in found
            if name in TARGETS
        ]
    )


if __name__ == "__main__":
    main()
