"""Does each recipe train the same model from scratch? A small GPT, with controls that must not.

torch's fp32 AdamW is tuned in lr and beta1 on the first seed. Every recipe then trains with those,
from the same weights on the same batches. A gap is the held-out loss minus fp32's with the same
seed, and it counts on either side. Stepping in backward cannot clip, so those recipes have a
baseline of their own, which is tuned without clipping. Two rows show what that costs fp32 itself.

Runs use one thread, and take under a minute each. An interrupted command carries on from its
last finished run.
"""

import copy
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
UNCLIPPED = "torch fp32, no clipping"
NO_MOMENTUM, BAD_FORMAT = CONTROLS = "control: no momentum", "control: linear codes, one scale"
_BAD_OPTIONS = {"scheme": "linear", "block_size": "tensor", "rounding": "nearest"}


class Peer:
    """Another library's AdamW on fp32 weights, in the form of a recipe."""

    gradients, micro_batches = None, 1

    def __init__(self, kind):
        self._kind = kind

    def optimizer(self, model, seed, **arguments):
        return self._kind(model.parameters(), **arguments)


def tuned_copy(journal, task, name):
    """The task with the best lr and beta1. The search is over 1 - beta1, a step's share."""
    task, (beta1, beta2) = copy.deepcopy(task), task.hyperparameters["betas"]

    def betas_with(share):
        return round(1 - share, 6), beta2

    def loss_with(lr, share):
        if share > 1:
            return math.inf
        changed = {"lr": lr, "betas": betas_with(share)}
        return paired_runs.run(journal, task, name, RECIPES[BASELINE], 0, **changed)["loss"]

    best = tuned(loss_with, lr=task.lr, share=1 - beta1)
    task.lr, task.hyperparameters["betas"] = best["lr"], betas_with(best["share"])
    return task


def changed_copy(task, **attributes):
    vars(changed := copy.copy(task)).update(attributes)
    return changed


def all_gaps(journal, task, seeds):
    """By name, each seed's gap. It prints the two baselines."""

    def runs_of(task, name, recipe=RECIPES[BASELINE], **changed):
        return [paired_runs.run(journal, task, name, recipe, seed, **changed) for seed in seeds]

    clipped = tuned_copy(journal, task, BASELINE)
    unclipped = tuned_copy(journal, changed_copy(clipped, clip=None, lr=clipped.lr / 2), UNCLIPPED)
    baselines = {clipped: runs_of(clipped, BASELINE), unclipped: runs_of(unclipped, UNCLIPPED)}
    for name, (own, runs) in zip((BASELINE, UNCLIPPED), baselines.items(), strict=True):
        loss = report.mean_and_deviation([run["loss"] for run in runs], 4)
        print(f"{name}: {loss} with lr {own.lr:g} and betas {own.hyperparameters['betas']}")

    peers = {name: Peer(kind) for name, kind in contenders.peers(["bitsandbytes"]).items()}
    gaps = {}
    for name, recipe in (RECIPES | WITHOUT_TARGET | peers).items():
        if name != BASELINE:
            own = unclipped if recipe.gradients == "backward" else clipped
            gaps[name] = paired_runs.gaps(runs_of(own, name, recipe), baselines[own])
    beta2 = clipped.hyperparameters["betas"][1]
    others = {
        f"{UNCLIPPED}, not tuned again": runs_of(changed_copy(clipped, clip=None), UNCLIPPED),
        f"{UNCLIPPED}, tuned again": baselines[unclipped],
        NO_MOMENTUM: runs_of(clipped, NO_MOMENTUM, betas=(0.0, beta2)),
        BAD_FORMAT: runs_of(clipped, BAD_FORMAT, Recipe(torch.float32, _BAD_OPTIONS)),
    }
    return gaps | {name: paired_runs.gaps(x, baselines[clipped]) for name, x in others.items()}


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
    gaps = all_gaps(command.start(parser, args, [task]), task, range(args.seeds))
    rows = [[name, report.mean_and_deviation(found, 4, "+")] for name, found in gaps.items()]
    report.print_table(["Recipe", "Gap"], rows)
    report.finish(checks_of(gaps))


if __name__ == "__main__":
    main()
