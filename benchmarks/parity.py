"""Does low-bit state train the same model? The paper's main table, at a size for a CPU.

Each task's learning rate is tuned for fp32, on the first seed. Every optimizer then trains
with those hyperparameters, from the same weights on the same batches, through the cooldown.
A gap is its result minus fp32's with the same seed.

Runs use one thread. To use more cores, start several copies with different --tasks and the
same --journal. An interrupted command carries on from its last finished run.
"""

import statistics
from functools import cache, partial

import command
import contenders
import plots
import report
import torch
from tasks.base import train
from tasks.images import Images
from tasks.language import Language
from tasks.sentiment import Sentiment
from tasks.translation import Translation

import lowbit

TASKS = {
    "language": Language,
    "language-0.95": partial(Language, beta2=0.95, steps=600),  # v forgets within 100 steps
    "sst-2": Sentiment,
    "fashion-mnist": Images,
    "multi30k": Translation,
}
OURS = {"lowbit": {}, "lowbit 4-bit": {"bits": 4}, "lowbit dynamic": {"scheme": "dynamic"}}
PEERS = ("bitsandbytes", "torchao 4-bit")  # too slow for any model but the smallest
MOST_NATS = {"lowbit": 0.005, "lowbit 4-bit": 0.02}

installed_peers = cache(lambda: contenders.peers(PEERS))


def optimizer_class(name, algorithm, seed):
    if name == "fp32":
        return partial(getattr(torch.optim, algorithm), fused=True)
    if name in OURS:
        return partial(getattr(lowbit, algorithm), seed=seed, **OURS[name])
    return installed_peers()[name]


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


def tune(run_fp32, lr):
    """Double or halve until both neighbours have a higher held-out loss."""
    while (best := min((lr, lr / 2, lr * 2), key=lambda x: run_fp32(x, 0)["loss"])) != lr:
        lr = best
    return lr


def summarise(task_name, task, lr, results):
    """The task's rows of the table, each optimizer's gaps, and the targets."""
    digits = 4 if task.metric == "loss" else 2
    values = {name: [r[task.metric] for r in runs] for name, runs in results.items()}
    baseline = values.pop("fp32")
    gaps = {name: [a - b for a, b in zip(x, baseline, strict=True)] for name, x in values.items()}
    spread = report.deviation(baseline)
    cells = {name: report.mean_and_deviation(x, digits, "+") for name, x in gaps.items()}
    row = [
        task_name,
        task.metric,
        f"{lr:g}",
        len(baseline),
        report.mean_and_deviation(baseline, digits),
    ]
    row += [cells.get(name, "") for name in (*OURS, *PEERS)]

    limits = [("lowbit", spread, "fp32's spread of ")]
    if task.metric == "loss":
        limits += [(name, nats, "") for name, nats in MOST_NATS.items()]
    checks = []
    for name, limit, what in limits:
        gap = statistics.fmean(gaps[name])
        text = f"{task_name}: {name} within {what}{limit:.{digits}f}: {gap:+.{digits}f}"
        checks.append((text, abs(gap) <= limit))
    worst = max(
        a["loss"] / b["loss"] for a, b in zip(results["lowbit 4-bit"], results["fp32"], strict=True)
    )
    checks.append((f"{task_name}: no 4-bit loss 1.25 times fp32's: {worst:.3f}", worst < 1.25))
    return row, plots.Gaps(task.metric, gaps, spread), checks


def main():
    parser = command.parser(__doc__, "parity", needs_data=True)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=command.at_least(2), help="default: each task's own")
    args = parser.parse_args()
    tasks = {name: TASKS[name](args.data) for name in args.tasks}
    journal = command.start(parser, args, tasks.values())

    rows, panels, checks = [], {}, []
    for task_name, task in tasks.items():
        run_task = partial(run, journal, task_name, task)
        lr = tune(partial(run_task, "fp32"), task.lr)
        names = ["fp32", *OURS, *(installed_peers() if isinstance(task, Language) else ())]
        seeds = range(args.seeds or task.seeds)
        results = {name: [run_task(name, lr, seed) for seed in seeds] for name in names}
        row, panels[task_name], found = summarise(task_name, task, lr, results)
        rows.append(row)
        checks += found
    report.print_table(["Task", "Metric", "lr", "Seeds", "fp32", *OURS, *PEERS], rows)
    plots.gaps(panels, args.plot)
    report.finish(checks)


if __name__ == "__main__":
    main()
