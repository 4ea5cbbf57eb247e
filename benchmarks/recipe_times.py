"""The time that each recipe of recipes.py spends in the optimizer, beside torch's fused AdamW.

The weights have GPT-2 small's shapes, and backward only hands out gradients that are ready. So a
turn times the optimizer's step and a gradient mode's work in backward, and none of the model's
own. int8_weights.py times whole training steps. Run it with nothing else running.
"""

import argparse
from functools import partial

import command
import report
import torch
from recipes import BASELINE, RECIPES
from speed import WORKLOADS, describe
from torch import nn
from turns import Turns

from lowbit.cli.timing import seconds

CPU = torch.device("cpu")


def stepper(recipe):
    model = nn.ModuleList(
        nn.Embedding(*shape) if len(shape) == 2 else nn.ParameterList([torch.randn(shape)])
        for shape in WORKLOADS["gpt2"]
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES)[1:])
    parser.add_argument("--rounds", type=command.at_least(1), default=9)
    args = parser.parse_args()
    baseline, rows = stepper(RECIPES[BASELINE]), []
    for name in args.recipes:
        steps = baseline, stepper(RECIPES[name])
        turns = Turns([partial(seconds, step, CPU) for step in steps], args.rounds)
        rows.append([name, *turns.milliseconds(), f"{turns.ratio(1, 0):.2f}"])
    print(f"torch {torch.__version__}, {describe(CPU)}")
    report.print_table(["Recipe", "Fused fp32, ms", "The recipe, ms", "Relative time"], rows)


if __name__ == "__main__":
    main()
