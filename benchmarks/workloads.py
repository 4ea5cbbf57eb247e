"""AdamW's speed against fused torch on each workload that has a target, and how it scales.

The two take turns on the same tensors, with an in-place add of as many bytes as a yardstick for
the memory. Speed is the median ratio within a turn. Each row runs in a fresh process. The
targets are for AVX-512. Run it with nothing else running; the largest row takes 13 GB.
"""

import argparse
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import report
import torch
from speed import WORKLOADS, describe

import lowbit
from lowbit.backends.cpu import jit, threads
from lowbit.cli.timing import gpt2_shapes, parameters, seconds
from lowbit.cli.transformer import CONTEXT, Transformer
from lowbit.memory import state_bytes

CPU = torch.device("cpu")


class Row(NamedTuple):
    target: float
    workload: str = "gpt2"
    options: dict = {}  # noqa: RUF012
    dtype: torch.dtype = torch.float32
    processor: str | None = None
    after_backward: bool = False


ROWS = {
    "GPT-2 small": Row(1.5),
    "straight after backward": Row(1.5, after_backward=True),
    "bf16 weights": Row(1.2, dtype=torch.bfloat16),
    "bits=4": Row(1.2, options={"bits": 4}),
    "scheme='dynamic'": Row(0.7, options={"scheme": "dynamic"}),
    "LoRA": Row(1.2, "lora"),
    "ragged and convolutions": Row(1.1, "ragged"),
    **{f"rows of {n}": Row(0.7, f"rows-of-{n}") for n in (1, 3, 4, 6)},
    "held to AVX2": Row(1.0, processor="haswell"),
}
SIZES = {
    "124M parameters": gpt2_shapes(768, 12),
    "1.2B parameters": gpt2_shapes(2048, 22),
    "1,000 tensors": [(64, 128)] * 1000,
    "10,000 tensors": [(64, 128)] * 10_000,
}


def time_kernels():
    """A list that gets the duration of every launch from now on."""
    run, durations = threads.run, []
    threads.run = lambda *arguments: durations.append(seconds(lambda: run(*arguments), CPU))
    return durations


def measure(row, rounds):
    if row.processor:
        held_back = jit.host().held_to(row.processor)
        jit.host = lambda: held_back
    model = Transformer(50257, 768, 12) if row.after_backward else None
    params = (
        list(model.parameters()) if model else parameters(WORKLOADS[row.workload], row.dtype, CPU)
    )
    ours, theirs = lowbit.AdamW(params, **row.options), torch.optim.AdamW(params, fused=True)

    def step_time(optimizer):
        if model:
            model.zero_grad()
            model(torch.randint(50257, (1, CONTEXT + 1))).backward()
        return seconds(optimizer.step, CPU)

    step_time(ours), step_time(theirs)
    moved = 3 * sum(param.nbytes for param in params) + 2 * state_bytes(ours)
    left, right = torch.ones(2, moved // 12)
    launches, turns = time_kernels(), []
    for _ in range(rounds):
        launches.clear()
        fused, own, add = step_time(theirs), step_time(ours), seconds(lambda: left.add_(right), CPU)
        turns.append((fused, own, own - sum(launches), add / own, fused / own))
    fused, own, python, bandwidth, speed = map(statistics.median, zip(*turns, strict=True))
    low, _, high = statistics.quantiles([turn[-1] for turn in turns])
    cells = [f"{1e3 * x:.1f}" for x in (fused, own, python)]
    cells += [f"{moved / own / 1e9:.0f}", f"{bandwidth:.0%}", f"{speed:.2f} ({low:.2f}-{high:.2f})"]
    return cells, speed


def scale(shapes, rounds):
    params = parameters(shapes, torch.float32, CPU)
    (optimizer := lowbit.AdamW(params)).step()
    step = statistics.median(seconds(optimizer.step, CPU) for _ in range(rounds))
    count = sum(param.numel() for param in params)
    return [
        f"{1e3 * step:.0f}",
        f"{1e9 * step / count:.2f}",
        f"{state_bytes(optimizer) / count:.3f}",
    ]


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=list(ROWS))
    parser.add_argument("--sizes", nargs="*", choices=SIZES, default=list(SIZES))
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    print(f"torch {torch.__version__}, {describe(CPU)}")
    rows, checks = [], []
    for name in args.rows:
        if ROWS[name].processor and not jit.host().has("avx2"):
            continue
        cells, speed = in_a_new_process(measure, ROWS[name], args.rounds)
        rows.append([name, *cells, ROWS[name].target])
        checks.append(
            (f"{name}, at least {ROWS[name].target}: {speed:.2f}", speed >= ROWS[name].target)
        )
    headings = [
        "Fused torch, ms",
        "Ours, ms",
        "Of that in Python",
        "GB/s",
        "Share of memory bandwidth",
        "Speed (quartiles)",
    ]
    report.print_table(["Workload", *headings, "Target"], rows)
    sizes = [[name, *in_a_new_process(scale, SIZES[name], args.rounds)] for name in args.sizes]
    report.print_table(
        ["Size", "Step, ms", "ns per parameter", "State, bytes per parameter"], sizes
    )
    report.finish(checks if jit.host().has("avx512f") else [])


if __name__ == "__main__":
    main()
