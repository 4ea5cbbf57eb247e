"""AdamW's step time on the CPU, beside torch and the peers, on the same tensors.

The optimizers take turns, and each speed is the median over rounds of fused torch's time
divided by the optimizer's own. Run it with nothing else running.
"""

import argparse
import statistics
import time
from functools import partial

import contenders
import torch
from rich.console import Console
from rich.table import Table

from lowbit.backends.cpu.jit import host
from lowbit.memory import state_bytes

BASELINE = "torch fused"


def gpt2_shapes(width=768, layers=12):
    matrices = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    layer = [*matrices, *[(out,) for _, out in matrices], *[(width,)] * 4]
    return [(50257, width), (1024, width), *layer * layers, (width,), (width,)]


WORKLOADS = {
    "gpt2": gpt2_shapes(),
    "lora": [(16, 2048), (2048, 16)] * 112,
    "ragged": [(1001, 1001), (4096, 300), (256, 256, 3, 3), (512, 100)] * 16,
}


def timed(optimizer):
    start = time.perf_counter()
    optimizer.step()
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="gpt2")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--no-peers", action="store_true", help="skip their slow steps")
    args = parser.parse_args()

    torch.manual_seed(0)
    dtype = getattr(torch, args.dtype)
    params = [torch.nn.Parameter(torch.randn(s).to(dtype)) for s in WORKLOADS[args.workload]]
    for param in params:
        param.grad = torch.randn_like(param) * 1e-3
    count = sum(param.numel() for param in params)
    peers = {} if args.no_peers else contenders.peers()
    makers = {
        BASELINE: partial(torch.optim.AdamW, fused=True),
        **contenders.ours(),
        "torch default": torch.optim.AdamW,
        **peers,
    }
    optimizers = {name: make(params) for name, make in makers.items()}

    # A first step on one row of each kind of tensor is all compilation, and fills the cache.
    samples = [torch.nn.Parameter(torch.zeros(shape, dtype=dtype)) for shape in [(1, 4096), (1,)]]
    for sample in samples:
        sample.grad = torch.ones_like(sample)
    compilation = timed(makers["lowbit"](samples))

    first = {name: timed(optimizer) for name, optimizer in optimizers.items()}
    times = {name: {} for name in optimizers}
    for turn in range(args.rounds):
        for name, optimizer in optimizers.items():
            if name not in peers or turn % 7 == 0:  # their steps take seconds
                times[name][turn] = timed(optimizer)

    table = Table("AdamW", "step, ms", "speed", "quartiles", "first step, s", "bytes/param")
    speeds, sizes = {}, {}
    for name, optimizer in optimizers.items():
        ratios = torch.tensor([times[BASELINE][turn] / t for turn, t in times[name].items()])
        low, speeds[name], high = ratios.quantile(torch.tensor([0.25, 0.5, 0.75])).tolist()
        sizes[name] = state_bytes(optimizer) / count
        step = statistics.median(times[name].values()) * 1e3
        cells = [f"{step:.1f}", f"{speeds[name]:.2f}", f"{low:.2f}-{high:.2f}"]
        table.add_row(name, *cells, f"{first[name]:.2f}", f"{sizes[name]:.3f}")
    vectors = f"{host().register_lanes * 32}-bit vectors"
    print(f"{args.workload}: {count / 1e6:.1f}M {args.dtype} parameters, torch {torch.__version__}")
    print(f"{host().cpu}, {vectors}, {torch.get_num_threads()} threads")
    Console().print(table)

    checks = [(f"compilation under 1 s: {compilation:.2f}", compilation < 1)]
    if (args.workload, args.dtype) == ("gpt2", "float32"):
        checks.append((f"at most 2.06 bytes: {sizes['lowbit']:.3f}", sizes["lowbit"] <= 2.06))
        if host().has("avx512f"):
            checks.append(
                (f"speed at least 1.25: {speeds['lowbit']:.2f}", speeds["lowbit"] >= 1.25)
            )
        else:
            print("The speed target of 1.25 is for AVX-512, which this processor lacks.")
    contenders.report(checks)


if __name__ == "__main__":
    main()
