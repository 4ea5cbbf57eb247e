"""Does each recipe train the same model from scratch? A small GPT, with controls that must not.

torch's fp32 AdamW is tuned in lr and beta1 on the first seed. Every recipe then trains with those,
from the same weights on the same batches. All clip, except those that step in backward. A gap is
the held-out loss minus fp32's with the same seed, and it counts on either side.

Runs use one thread, and take about half a minute each. An interrupted command carries on from its
last finished run.
"""

import math

import command
import contenders
import paired_runs
import report
import torch
from recipes import BASELINE, RECIPES, Recipe
from tasks.language import Pretraining
from tuning import tuned

#: For the recipes that keep fp32's precision in the weights and 8 bits of state, and for the rest.
STRICT, STRICT_NATS, MOST_NATS = ("fp32", "bf16, master_bits=24"), 0.005, 0.02
#: These are only reported.
WITHOUT_TARGET = {
    "torch bf16": RECIPES["torch bf16"],
    "fp32, the paper's scheme": Recipe(torch.float32, {"scheme": "dynamic"}),
    "fp32, 2-bit": Recipe(torch.float32, {"bits": 2}),
}
NO_MOMENTUM, BAD_FORMAT = CONTROLS = "control: no momentum", "control: linear codes, one scale"
_BAD_OPTIONS = {"scheme": "linear", "block_size": "tensor", "rounding": "nearest"}


class Peer:
    """Another library's AdamW on fp32 weights, in the form of a recipe."""

    gradients, micro_batches = None, 1

    def __init__(self, kind):
        self._kind = kind

    def optimizer(self, model, seed, **arguments):
        return self._kind(model.parameters(), **arguments)


def tune(journal, task):
    """Set the task's lr and beta1. The search is over 1 - beta1, which is a step's share."""
    beta1, beta2 = task.hyperparameters["betas"]

    def betas_with(share):
        return round(1 - share, 6), beta2

    def loss_with(lr, share):
        if share > 1:
            return math.inf
        changed = {"lr": lr, "betas": betas_with(share)}
        return paired_runs.run(journal, task, BASELINE, RECIPES[BASELINE], 0, **changed)["loss"]

    best = tuned(loss_with, lr=task.lr, share=1 - beta1)
    task.lr, task.hyperparameters["betas"] = best["lr"], betas_with(best["share"])


def checks_of(gaps):
    checks = [
        paired_runs.check(name, found, STRICT_NATS if name in STRICT else MOST_NATS)
        for name, found in gaps.items()
        if name in RECIPES and name not in WITHOUT_TARGET
    ]
    for name in CONTROLS:
        text, passes = paired_runs.check(f"{name} is not", gaps[name], MOST_NATS)
        checks.append((text, not passes))
    return checks


def main():
    parser = command.parser(__doc__, "pretraining")
    parser.add_argument("--seeds", type=command.at_least(2), default=3)
    args = parser.parse_args()
    task = Pretraining(args.data)
    journal = command.start(parser, args, [task])
    tune(journal, task)

    def runs_of(name, recipe, **changed):
        seeds = range(args.seeds)
        return [paired_runs.run(journal, task, name, recipe, seed, **changed) for seed in seeds]

    peers = {name: Peer(kind) for name, kind in contenders.peers(["bitsandbytes"]).items()}
    runs = {name: runs_of(name, x) for name, x in (RECIPES | WITHOUT_TARGET | peers).items()}
    beta2 = task.hyperparameters["betas"][1]
    runs[NO_MOMENTUM] = runs_of(NO_MOMENTUM, RECIPES[BASELINE], betas=(0.0, beta2))
    runs[BAD_FORMAT] = runs_of(BAD_FORMAT, Recipe(torch.float32, _BAD_OPTIONS))
    baseline = runs.pop(BASELINE)
    gaps = {name: paired_runs.gaps(found, baseline) for name, found in runs.items()}

    losses = [run["loss"] for run in baseline]
    print(f"lr {task.lr:g}, betas {task.hyperparameters['betas']}")
    print(f"{BASELINE} ends at {report.mean_and_deviation(losses, 4)}")
    rows = [[name, report.mean_and_deviation(found, 4, "+")] for name, found in gaps.items()]
    report.print_table(["Recipe", "Gap"], rows)
    report.finish(checks_of(gaps))


if __name__ == "__main__":
    main()
