"""Do the formats under one byte, and the fine-tuners' optimizers, train the same model?

Each run is paired with its baseline: the same weights, batches and hyperparameters. That is torch's
fp32 AdamW for a format, and the reference package for an optimizer, which runs here at 8 bits. A
gap is the held-out loss minus the baseline's with the same seed. Learning rates are not tuned.

Runs use one thread. To use more cores, start several copies with different --tasks and the
same --journal. An interrupted command carries on from its last finished run.
"""

import importlib
import statistics
from functools import partial
from typing import NamedTuple

import command
import report
from tasks.base import train
from tasks.finetuning import Finetuning
from tasks.images import Images
from tasks.language import Language
from tasks.sentiment import Sentiment
from tasks.translation import Translation

import lowbit


class ImagesWithAdamW(Images):
    lr = 2e-3

    def __init__(self, folder):
        super().__init__(folder)
        self.hyperparameters = {"weight_decay": 0.01}


class ShortFinetuning(Finetuning):
    """It evaluates the first 8,192 held-out tokens, since all would take longer than a run."""

    def evaluate(self, model):
        self.splits = self.splits[0], self.splits[1][:8193]
        return super().evaluate(model)


#: With their steps. All runs together take some hours on one core.
TASKS = {
    "language": (Language, 600),
    "multi30k": (Translation, 250),
    "fashion-mnist": (ImagesWithAdamW, 200),
    "sst-2": (Sentiment, 32),
    "distilgpt2": (ShortFinetuning, 40),
}


class Pair(NamedTuple):
    module: str  # of the baseline
    name: str
    arguments: object  # from the task
    options: dict
    most_nats: float


def adamw(**options):
    def arguments(task):
        return {"lr": task.lr, "weight_decay": 0, **task.hyperparameters}

    return Pair("torch.optim", "AdamW", arguments, options, 0.02)


def prodigy_arguments(task):
    """With these two, `d` would not leave its starting value in a short run."""
    return {"use_bias_correction": True, "safeguard_warmup": True} if task.steps > 500 else {}


def schedule_free_arguments(task):
    return {"lr": task.lr, "warmup_steps": task.steps // 10}


PAIRS = {
    "factored": adamw(factored=True),
    "factored-4": adamw(factored=True, bits=4),
    "factored-2": adamw(factored=True, bits=2),
    "unfactored-2": adamw(bits=2),
    "Adafactor": Pair("torch.optim", "Adafactor", lambda task: {"lr": 10 * task.lr}, {}, 0.01),
    "CAME": Pair("came_pytorch", "CAME", lambda task: {"lr": task.lr / 4}, {}, 0.01),
    "Prodigy": Pair("prodigyopt", "Prodigy", prodigy_arguments, {}, 0.01),
    "AdamWScheduleFree": Pair(
        "schedulefree", "AdamWScheduleFree", schedule_free_arguments, {}, 0.01
    ),
}
MOST_CHANGE_IN_D = 0.1


def shortened_task(name, folder):
    kind, steps = TASKS[name]
    task = kind(folder)
    task.steps = steps
    return task


def run(journal, task_name, task, pair, is_ours, seed):
    arguments = pair.arguments(task)
    if is_ours:
        home, arguments = lowbit, arguments | pair.options | {"seed": seed}
    else:
        home = importlib.import_module(pair.module)
    settings = {"task": task_name, "steps": task.steps, "seed": seed, "arguments": arguments}
    settings["optimizer"] = f"{home.__name__}.{pair.name}"
    label = f"{task_name}, {settings['optimizer']} {pair.options if is_ours else ''}, seed {seed}"
    make = partial(getattr(home, pair.name), **arguments)
    return journal.run(settings, label, lambda: train(task, make, seed, label))


def compare(journal, task_name, task, label, seeds):
    """The row of the table, and the targets."""
    pair = PAIRS[label]
    runs = [[run(journal, task_name, task, pair, x, seed) for x in (False, True)] for seed in seeds]
    baseline = [theirs["loss"] for theirs, _ in runs]
    gaps = [ours["loss"] - theirs["loss"] for theirs, ours in runs]
    gap, limit = statistics.fmean(gaps), max(pair.most_nats, report.deviation(baseline))
    checks = [(f"{task_name}: {label} at most {limit:.4f} above: {gap:+.4f}", gap <= limit)]
    if label == "Prodigy":
        change = max((ours["d"] / theirs["d"] - 1 for theirs, ours in runs), key=abs)
        text = f"{task_name}: d within {MOST_CHANGE_IN_D:.0%} for every seed: {change:+.1%}"
        checks.append((text, abs(change) <= MOST_CHANGE_IN_D))
    cells = report.mean_and_deviation(baseline, 4), report.mean_and_deviation(gaps, 4, "+")
    return [task_name, task.steps, label, *cells], checks


def main():
    parser = command.parser(__doc__, "small_state", needs_data=True, plot=False)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--optimizers", nargs="+", choices=PAIRS, default=list(PAIRS))
    parser.add_argument("--seeds", type=command.at_least(1), default=3)
    args = parser.parse_args()
    tasks = {name: shortened_task(name, args.data) for name in args.tasks}
    journal = command.start(parser, args, tasks.values())
    results = [
        compare(journal, name, task, label, range(args.seeds))
        for name, task in tasks.items()
        for label in args.optimizers
    ]
    report.print_table(["Task", "Steps", "Optimizer", "Baseline", "Gap"], [x for x, _ in results])
    report.finish([check for _, checks in results for check in checks])


if __name__ == "__main__":
    main()
