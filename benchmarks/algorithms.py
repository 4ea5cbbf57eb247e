"""Each optimizer at 8 and 4 bits against its own fp32 form, on the small GPT.

The fp32 form is `bits=32`, which the tests hold to torch.optim or to the paper. Its learning
rate is tuned on the first seed. Its gradients are then replayed at each width, as in
fidelity.py, and each width trains from the same weights on the same batches.

Runs use one thread. To use more cores, start several copies with different --optimizers and
the same --journal. An interrupted command carries on from its last finished run.
"""

import statistics
import warnings
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import command
import fidelity
import report
from emulation import ProductsThroughFp32
from tasks.base import train
from tasks.language import Language
from tuning import tuned

import lowbit

WIDTHS = (8, 4)
HIDDEN = {name: stride for name, stride in fidelity.SMALL.items() if name != "tokens"}


class Algorithm(NamedTuple):
    name: str
    lr: float  # where tuning starts
    arguments: dict
    steps: int = 600
    seeds: int = 3


ALGORITHMS = {
    "RMSprop": Algorithm("RMSprop", 5e-4, {}),
    "RMSprop, centered": Algorithm("RMSprop", 6.25e-5, {"centered": True, "momentum": 0.9}),
    "Adagrad": Algorithm("Adagrad", 2e-2, {}),
    "Lion": Algorithm("Lion", 5e-4, {"weight_decay": 0.5}, steps=1500),
    "AdEMAMix": Algorithm("AdEMAMix", 1e-3, {"weight_decay": 0.1}, steps=3000, seeds=2),
    "LAMB": Algorithm("LAMB", 2e-2, {}),
    "LARS": Algorithm("LARS", 4.0, {"weight_decay": 1e-4}),
    "Muon": Algorithm("Muon", 1e-2, {}),
}


def build(algorithm, lr, bits, seed, model):
    params = model.parameters()
    if algorithm.name == "Muon":
        params = lowbit.param_groups(model, adamw={"lr": 4e-3})
    return getattr(lowbit, algorithm.name)(params, lr, **algorithm.arguments, bits=bits, seed=seed)


def run(journal, label, task, bits, lr, seed):
    settings = {"optimizer": label, "steps": task.steps, "bits": bits, "lr": lr, "seed": seed}
    title = f"{label}, {bits} bits, lr {lr:g}, seed {seed}"
    make = partial(build, ALGORITHMS[label], lr, bits, seed)
    return journal.run(settings, title, lambda: train(task, make, seed, title, lambda model: model))


def replay(journal, label, task, lr):
    algorithm = ALGORITHMS[label]

    def compute():
        # Every 8th row is enough for an elementwise rule, and a long trace then fits in memory.
        tensors = {name: stride * 8 for name, stride in fidelity.SMALL.items()}
        tensors = {"LAMB": fidelity.SMALL, "LARS": fidelity.SMALL, "Muon": HIDDEN}.get(
            label, tensors
        )
        trace, weights = fidelity.record(task, tensors, partial(build, algorithm, lr, 32, 0))
        make = partial(getattr(lowbit, algorithm.name), **algorithm.arguments, min_size=0)
        truth = list(fidelity.updates(partial(make, bits=32), trace, weights))
        found = {
            b: fidelity.replay(label, partial(make, bits=b), trace, truth, weights) for b in WIDTHS
        }
        return {str(b): [x.step.mean().item(), x.drift.mean().item()] for b, x in found.items()}

    settings = {"optimizer": label, "steps": task.steps, "lr": lr, "replay": True}
    errors = journal.run(settings, f"{label}, replay", compute)
    return [" / ".join(f"{100 * x:.1f}" for x in errors[str(bits)]) for bits in WIDTHS]


def measure(journal, label, task, seeds):
    """The optimizer's row of the table, and its target."""
    run_at = partial(run, journal, label, task)
    lr = tuned(lambda lr: run_at(32, lr, 0)["loss"], lr=ALGORITHMS[label].lr)["lr"]
    losses = {b: [run_at(b, lr, seed)["loss"] for seed in range(seeds)] for b in (32, *WIDTHS)}
    gaps = {b: [x - y for x, y in zip(losses[b], losses[32], strict=True)] for b in WIDTHS}
    row = [label, task.steps, f"{lr:g}", *replay(journal, label, task, lr)]
    row += [report.mean_and_deviation(losses[32], 4)]
    row += [report.mean_and_deviation(gaps[bits], 4, "+") for bits in WIDTHS]
    gap, spread = statistics.fmean(gaps[8]), report.deviation(losses[32])
    target = f"{label}: 8-bit within fp32's spread of {spread:.4f}: {gap:+.4f}"
    return row, (target, abs(gap) <= spread)


def main():
    parser = command.parser(__doc__, "algorithms")
    parser.add_argument("--optimizers", nargs="+", choices=ALGORITHMS, default=list(ALGORITHMS))
    parser.add_argument("--seeds", type=command.at_least(2), help="default: each optimizer's own")
    args = parser.parse_args()
    tasks = {label: Language(args.data, steps=ALGORITHMS[label].steps) for label in args.optimizers}
    journal = command.start(parser, args, tasks.values())
    warnings.filterwarnings("ignore", ".*4-bit momentum")  # this measures what it warns of
    results = []
    for label, task in tasks.items():
        with ProductsThroughFp32() if label == "Muon" else nullcontext():
            results.append(measure(journal, label, task, args.seeds or ALGORITHMS[label].seeds))
    rows, checks = zip(*results, strict=True)
    headings = [f"{bits}-bit step error / drift, %" for bits in WIDTHS]
    headings += ["fp32 loss", *(f"{bits}-bit gap" for bits in WIDTHS)]
    report.print_table(["Optimizer", "Steps", "lr", *headings], rows)
    report.finish(checks)


if __name__ == "__main__":
    main()
