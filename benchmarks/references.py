"""Do Adafactor, CAME, Prodigy and schedule-free AdamW at 8 bits train their references' models?

Each run is paired with one of the reference package, with the same weights, batches and
hyperparameters. A gap is the held-out loss minus the reference's. Learning rates are not tuned.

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


#: With their steps. All runs together take some hours on one core.
TASKS = {
    "language": (Language, 600),
    "multi30k": (Translation, 250),
    "fashion-mnist": (ImagesWithAdamW, 200),
    "sst-2": (Sentiment, 32),
    "distilgpt2": (Finetuning, 40),
}


class Reference(NamedTuple):
    module: str
    arguments: object  # from the task


def prodigy_arguments(task):
    """With these two, `d` would not leave its starting value in a short run."""
    return {"use_bias_correction": True, "safeguard_warmup": True} if task.steps > 500 else {}


def schedule_free_arguments(task):
    return {"lr": task.lr, "warmup_steps": task.steps // 10}


REFERENCES = {
    "Adafactor": Reference("torch.optim", lambda task: {"lr": 10 * task.lr}),
    "CAME": Reference("came_pytorch", lambda task: {"lr": task.lr / 4}),
    "Prodigy": Reference("prodigyopt", prodigy_arguments),
    "AdamWScheduleFree": Reference("schedulefree", schedule_free_arguments),
}
MOST_NATS, MOST_CHANGE_IN_D = 0.01, 0.1


def shortened_task(name, folder):
    kind, steps = TASKS[name]
    task = kind(folder)
    task.steps = steps
    return task


def run(journal, task_name, task, name, is_ours, seed):
    arguments = REFERENCES[name].arguments(task)
    if is_ours:
        home, arguments = lowbit, arguments | {"seed": seed}
    else:
        home = importlib.import_module(REFERENCES[name].module)
    settings = {"task": task_name, "steps": task.steps, "seed": seed, "arguments": arguments}
    settings["optimizer"] = f"{home.__name__}.{name}"
    label = f"{task_name}, {settings['optimizer']}, seed {seed}"
    make = partial(getattr(home, name), **arguments)
    return journal.run(settings, label, lambda: train(task, make, seed, label))


def compare(journal, task_name, task, name, seeds):
    """The row of the table, and the targets."""
    runs = [[run(journal, task_name, task, name, x, seed) for x in (False, True)] for seed in seeds]
    baseline = [theirs["loss"] for theirs, _ in runs]
    gaps = [ours["loss"] - theirs["loss"] for theirs, ours in runs]
    gap, limit = statistics.fmean(gaps), max(MOST_NATS, report.deviation(baseline))
    checks = [(f"{task_name}: {name} within {limit:.4f}: {gap:+.4f}", abs(gap) <= limit)]
    if name == "Prodigy":
        change = max((ours["d"] / theirs["d"] - 1 for theirs, ours in runs), key=abs)
        text = f"{task_name}: d within {MOST_CHANGE_IN_D:.0%} for every seed: {change:+.1%}"
        checks.append((text, abs(change) <= MOST_CHANGE_IN_D))
    cells = report.mean_and_deviation(baseline, 4), report.mean_and_deviation(gaps, 4, "+")
    return [task_name, task.steps, name, *cells], checks


def main():
    parser = command.parser(__doc__, "references", needs_data=True)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--optimizers", nargs="+", choices=REFERENCES, default=list(REFERENCES))
    parser.add_argument("--seeds", type=command.at_least(1), default=3)
    args = parser.parse_args()
    tasks = {name: shortened_task(name, args.data) for name in args.tasks}
    journal = command.start(parser, args, tasks.values())
    results = [
        compare(journal, name, task, optimizer, range(args.seeds))
        for name, task in tasks.items()
        for optimizer in args.optimizers
    ]
    report.print_table(["Task", "Steps", "Optimizer", "Reference", "Gap"], [x for x, _ in results])
    report.finish([check for _, checks in results for check in checks])


if __name__ == "__main__":
    main()
