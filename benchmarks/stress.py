"""The error of each format on gradients that are hard for low-bit state.

Each cell is the relative L2 error of the total movement against fp32, over the
elements at risk, and then their largest step as a multiple of fp32's largest. The weight is
16 x 512, and gradients are N(0.3, 1) before each case changes them. With several seeds, a cell
has the means, and the error's standard deviation.
"""

import argparse
import importlib
import math
import re
from functools import partial

import command
import report
import torch

import lowbit

SHAPE = (16, 512)
COLUMNS = torch.arange(SHAPE[1])
OPTIMIZERS = {
    "AdamW": ("AdamW", {"weight_decay": 0}),
    "amsgrad": ("Adam", {"amsgrad": True}),
    "SGD": ("SGD", {"momentum": 0.9}),
}
OTHERS = {name: (name, {"weight_decay": 0}) for name in ("RMSprop", "Adagrad", "Lion", "AdEMAMix")}
#: Their rows have the reference package's own steps as the truth.
REFERENCES = {
    "Adafactor": ("torch.optim", {"lr": 1e-3}),
    "CAME": ("came_pytorch", {"lr": 1e-3}),
    "Prodigy": ("prodigyopt", {"d0": 1e-3, "growth_rate": 1.0, "d_coef": 0.0}),  # d stays put
    "AdamWScheduleFree": ("schedulefree", {}),
}
#: For AdamW alone. Factored rows show the change of algorithm as well as that of storage.
SMALL_FORMATS = {
    "2-bit": {"bits": 2},
    "factored, 32-bit": {"factored": True, "bits": 32},
    "factored": {"factored": True},
    "factored, 4-bit": {"factored": True, "bits": 4},
    "factored, 2-bit": {"factored": True, "bits": 2},
}
FORMATS = {
    "default": {},
    "4-bit": {"bits": 4},
    **{scheme: {"scheme": scheme} for scheme in ("dynamic", "linear", "affine")},
}


def outlier(size, steps=300):
    def factor(step):
        return torch.where(COLUMNS == 0, size if step == 20 else 1.0, 1.0)

    return factor, steps, (COLUMNS > 0) & (COLUMNS < 128)


def fall(step):
    return torch.where(COLUMNS % 2 == 0, 0.1 if step >= 200 else 1.0, 1.0)


#: The factor on each column's gradient at a step, the steps, and the columns at risk.
CASES = {
    "ordinary": (lambda step: 1.0, 300, COLUMNS >= 0),
    **{f"beside one times {size:.0e}": outlier(size) for size in (1e4, 1e8, 1e18, 1e21, math.nan)},
    "beside one times 1e+08, 10,000 steps": outlier(1e8, 10000),
    "mean zero, 10,000 steps": (lambda step: torch.randn(SHAPE).sign(), 10000, COLUMNS >= 0),
    "spread over 4 decades": (lambda step: 10 ** (COLUMNS * 37 % 512 / -128), 500, COLUMNS >= 0),
    "half fall tenfold": (fall, 4000, COLUMNS % 2 == 0),
}


def measure(optimizer, options, seed, factor, steps, at_risk):
    if optimizer in REFERENCES:
        name, (module, arguments) = optimizer, REFERENCES[optimizer]
    else:
        module, (name, arguments) = "torch.optim", (OPTIMIZERS | OTHERS)[optimizer]
    torch.manual_seed(seed)
    params = [torch.nn.Parameter(torch.zeros(SHAPE)) for _ in range(2)]
    ours = getattr(lowbit, name)(params[:1], seed=seed, **options, **arguments)
    fp32 = getattr(importlib.import_module(module), name, partial(getattr(lowbit, name), bits=32))
    theirs = fp32(params[1:], **arguments)
    if hasattr(ours, "train"):
        ours.train(), theirs.train()
    moved, largest = torch.zeros(2, *SHAPE)[..., at_risk], torch.zeros(2)
    for step in range(steps):
        params[0].grad = params[1].grad = (torch.randn(SHAPE) + 0.3) * factor(step)
        ours.step()
        theirs.step()
        before, moved = moved, torch.stack(params).detach()[..., at_risk]
        largest = torch.maximum(largest, (moved - before).abs().amax((1, 2)))
    error = (moved[0] - moved[1]).norm() / moved[1].norm()
    return error.item(), (largest[0] / largest[1]).item()


def cell(optimizer, options, case, seeds):
    errors, steps = zip(*(measure(optimizer, options, x, *case) for x in range(seeds)), strict=True)
    error = report.mean_and_deviation(errors, 4) if seeds > 1 else f"{errors[0]:.3f}"
    return f"{error} / {sum(steps) / seeds:.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=command.at_least(1), default=1)
    parser.add_argument("--rows", default="", help="only those whose label matches this pattern")
    args = parser.parse_args()
    chosen = [(name, *x) for name in OPTIMIZERS for x in FORMATS.items()]
    chosen += [("AdamW", *x) for x in SMALL_FORMATS.items()]
    chosen += [(name, "default", {}) for name in OTHERS | REFERENCES]
    rows = [
        [f"{name}, {label}", *(cell(name, options, case, args.seeds) for case in CASES.values())]
        for name, label, options in chosen
        if re.search(args.rows, f"{name}, {label}")
    ]
    report.print_table(["Gradients", *CASES], rows)
