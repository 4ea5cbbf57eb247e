"""Does low-bit state train the same model on other tasks than language modelling?

Each task's learning rate is tuned for fp32, on the first seed. Every optimizer then trains
with those hyperparameters, from the same weights on the same batches, through the cooldown.
A gap is its result minus fp32's with the same seed.

Runs use one thread. To use more cores, start several copies with different --tasks and the
same --journal. An interrupted command carries on from its last finished run.
"""

import statistics
from functools import partial

import command
import report
import torch
from tasks.base import train
from tasks.images import Images
from tasks.sentiment import Sentiment
from tasks.translation import Translation
from tuning import tuned

import lowbit

TASKS = {"sst-2": Sentiment, "fashion-mnist": Images, "multi30k": Translation}
OURS = {"lowbit": {}, "lowbit 4-bit": {"bits": 4}, "lowbit dynamic": {"scheme": "dynamic"}}


def optimizer_class(name, algorithm, seed):
    if name == "fp32":
        return partial(getattr(torch.optim, algorithm), fused=True)
    return partial(getattr(lowbit, algorithm), seed=seed, **OURS[name])


def run(journal, task_name, task, optimizer, lr, seed):
    make = partial(optimizer_class(optimizer, task.algorithm, seed), lr=lr, **task.hyperparameters)
    label = f"{task_name}, {optimizer}, lr {lr:g}, seed {seed}"
    settings = {
        "task": task_name,
        "steps": task.steps,
        "optimizer": optimizer,
        "lr": lr,
        "seed": seed,
    }
    return journal.run(settings, label, lambda: train(task, make, seed, label))


def results_of(run_task, task, seeds):
    """The tuned lr, and each optimizer's results with it."""
    lr = tuned(lambda lr: run_task("fp32", lr, 0)["loss"], lr=task.lr)["lr"]
    return lr, {name: [run_task(name, lr, seed) for seed in seeds] for name in ("fp32", *OURS)}


def summarise(task_name, task, lr, results):
    """The task's row of the table, and the targets."""
    values = {name: [run[task.metric] for run in runs] for name, runs in results.items()}
    baseline = values.pop("fp32")
    gaps = {name: [a - b for a, b in zip(x, baseline, strict=True)] for name, x in values.items()}
    row = [task_name, task.metric, f"{lr:g}", len(baseline), report.mean_and_deviation(baseline, 2)]
    row += [report.mean_and_deviation(found, 2, "+") for found in gaps.values()]

    gap, spread = statistics.fmean(gaps["lowbit"]), report.deviation(baseline)
    worst = max(
        a["loss"] / b["loss"] for a, b in zip(results["lowbit 4-bit"], results["fp32"], strict=True)
    )
    return row, [
        (f"{task_name}: lowbit within fp32's spread, {spread:.2f}: {gap:+.2f}", abs(gap) <= spread),
        (f"{task_name}: no 4-bit loss 1.25 times fp32's: {worst:.3f}", worst < 1.25),
    ]


def main():
    parser = command.parser(__doc__, "parity", needs_data=True)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=command.at_least(2), help="default: each task's own")
    args = parser.parse_args()
    tasks = {name: TASKS[name](args.data) for name in args.tasks}
    journal = command.start(parser, args, tasks.values())

    rows, checks = [], []
    for name, task in tasks.items():
        seeds = range(args.seeds or task.seeds)
        lr, results = results_of(partial(run, journal, name, task), task, seeds)
        row, found = summarise(name, task, lr, results)
        rows.append(row)
        checks += found
    report.print_table(["Task", "Metric", "lr", "Seeds", "fp32", *OURS], rows)
    report.finish(checks)


if __name__ == "__main__":
    main()
