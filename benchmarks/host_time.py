"""The time that a step spends in Python, as a multiple of fused torch's.

One thread steps 448 quantized tensors of 2 x 128, which are too small for their arithmetic to
matter. Every step has new gradient tensors and a new learning rate. In every row the rival is
`torch.optim.AdamW(fused=True)` with one group and no clipping, and the two take turns. Run it
with nothing else running.
"""

import argparse
import statistics
from collections.abc import Callable
from typing import NamedTuple

import command
import report
import torch
from speed import describe

import lowbit
from lowbit.cli.timing import parameters, seconds

CPU, TENSORS, SHAPE = torch.device("cpu"), 448, (2, 128)


class Row(NamedTuple):
    make: Callable
    target: float | None
    share_with_gradient: float = 1.0


ROWS = {
    "AdamW": Row(lambda params: lowbit.AdamW(params, min_size=0), 0.5),
    "with max_grad_norm": Row(lambda params: lowbit.AdamW(params, min_size=0, max_grad_norm=1), 1),
    "LAMB": Row(lambda params: lowbit.LAMB(params, min_size=0), 1),
    "a group for each tensor": Row(
        lambda params: lowbit.AdamW([{"params": [param]} for param in params], min_size=0), 2
    ),
    "a random half has gradients": Row(lambda params: lowbit.AdamW(params, min_size=0), None, 0.5),
}


def measure(row, rounds):
    """Fused torch's time and ours, in microseconds for each tensor that steps, and their ratio."""
    params = parameters([SHAPE] * TENSORS, torch.float32, CPU)
    optimizers = torch.optim.AdamW(params, fused=True), row.make(params)
    stepping = round(row.share_with_gradient * TENSORS)

    def step_time(optimizer, turn):
        old_gradients = [param.grad for param in params]  # so that no address is used again at once
        optimizer.zero_grad()
        for i in torch.randperm(TENSORS)[:stepping].sort().values.tolist():
            params[i].grad = torch.randn(SHAPE)
        del old_gradients
        for group in optimizer.param_groups:
            group["lr"] = 1e-3 / (1 + turn)
        return 1e6 * seconds(optimizer.step, CPU) / stepping

    warm_up = 20
    turns = [[step_time(x, turn) for x in optimizers] for turn in range(warm_up + rounds)][warm_up:]
    ratio = statistics.median(ours / fused for fused, ours in turns)
    return *map(statistics.median, zip(*turns, strict=True)), ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=command.at_least(1), default=101)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {describe(CPU)}")
    rows, checks = [], []
    for name, row in ROWS.items():
        fused, ours, ratio = measure(row, rounds)
        rows.append([name, f"{fused:.1f}", f"{ours:.1f}", f"{ratio:.2f}", row.target or ""])
        if row.target:
            checks.append((f"{name}, at most {row.target}: {ratio:.2f}", ratio <= row.target))
    headings = ["Fused torch, µs per tensor", "Ours, µs per tensor", "Ratio", "Target"]
    report.print_table(["Optimizer", *headings], rows)
    report.finish(checks)


if __name__ == "__main__":
    main()
