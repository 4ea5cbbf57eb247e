"""AdamW's step time beside torch and the peers, on the same tensors.

The optimizers take turns, and each speed is the median over rounds of fused torch's time
divided by the optimizer's own. Bandwidth is the bytes that a step must move (the weight and
the state in and out, the gradient in) per second, as a share of that of a plain copy. Run it
with nothing else running.
"""

import argparse
import statistics
from functools import partial

import contenders
import report
import torch

from lowbit.cli.timing import GPT2_SMALL, LORA, gpt2_shapes, parameters, seconds
from lowbit.memory import state_bytes

BASELINE = "torch fused"


def resnet101_shapes():
    shapes, before = [(64, 3, 7, 7)], 64
    for width, count in ((64, 3), (128, 4), (256, 23), (512, 3)):
        shapes.append((4 * width, before, 1, 1))  # the shortcut
        for _ in range(count):
            shapes += [(width, before, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            before = 4 * width
    norms = [shape[:1] for shape in shapes] * 2
    return [*shapes, *norms, (1000, 2048), (1000,)]


WORKLOADS = {
    "gpt2": GPT2_SMALL,
    "1b": gpt2_shapes(2048, 18),
    "lora": LORA,
    "resnet101": resnet101_shapes(),
    "ragged": [(1001, 1001), (4096, 300), (256, 256, 3, 3), (512, 100)] * 16,
    **{f"rows-of-{n}": [(3_000_000 // n, n)] * 8 for n in (1, 3, 4, 6)},
}


def describe(device):
    if device.type != "cpu":
        return torch.get_device_module(device).get_device_name(device)
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"CPU with {vectors}, {torch.get_num_threads()} threads"


def targets(args, compilation, results):
    """Each target that applies, with the measured value, and whether it was met."""
    (speed, bandwidth, size), packed = results["lowbit"], results["lowbit 4-bit"][2]
    on_cpu = args.device.type == "cpu"
    checks = [(f"compilation under 1 s: {compilation:.2f}", compilation < 1)] if on_cpu else []
    if args.workload in ("gpt2", "1b") and args.dtype == "float32":
        checks.append((f"at most 2.06 bytes: {size:.3f}", size <= 2.06))
        checks.append((f"at most 1.07 bytes at 4 bits: {packed:.3f}", packed <= 1.07))
        if not on_cpu:
            checks.append((f"speed at least 1.5: {speed:.2f}", speed >= 1.5))
            checks.append((f"85% of copy bandwidth: {bandwidth:.0%}", bandwidth >= 0.85))
    return checks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="gpt2")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--no-peers", action="store_true", help="skip their slow steps")
    parser.add_argument("--deepspeed", action="store_true", help="add its CPU step; needs g++")
    parser.add_argument("--plot", help="where to save a chart of speed and size")
    args = parser.parse_args()
    device, dtype = args.device, getattr(torch, args.dtype)

    torch.manual_seed(0)
    params = parameters(WORKLOADS[args.workload], dtype, device)
    count = sum(param.numel() for param in params)
    peers = {} if args.no_peers else contenders.peers()
    makers = {
        BASELINE: partial(torch.optim.AdamW, fused=True),
        **contenders.ours(),
        "torch default": torch.optim.AdamW,
        **contenders.peers(["DeepSpeedCPUAdam"] * args.deepspeed),
        **peers,
    }
    optimizers = {name: make(params) for name, make in makers.items()}
    # A first step on one row of each kind of tensor is all compilation, and fills the cache.
    compilation = seconds(
        makers["lowbit"](parameters([(1, 4096), (1,)], dtype, device)).step, device
    )
    first = {name: seconds(optimizer.step, device) for name, optimizer in optimizers.items()}

    source, target = torch.ones(2, 1 << 28, dtype=torch.int16, device=device)  # beyond any cache
    works = {name: optimizer.step for name, optimizer in optimizers.items()}
    works["copy"] = partial(target.copy_, source)
    times = {name: {} for name in works}
    for turn in range(args.rounds):
        for name, work in works.items():
            if name not in peers or turn % 7 == 0:  # their steps can take seconds
                times[name][turn] = seconds(work, device, 1 if device.type == "cpu" else 10)
    copy_rate = 2 * source.nbytes / statistics.median(times["copy"].values())

    rows, results = [], {}
    for name, optimizer in optimizers.items():
        ratios = torch.tensor([times[BASELINE][turn] / t for turn, t in times[name].items()])
        low, speed, high = ratios.quantile(torch.tensor([0.25, 0.5, 0.75])).tolist()
        size, step = state_bytes(optimizer) / count, statistics.median(times[name].values())
        bandwidth = count * (3 * dtype.itemsize + 2 * size) / step / copy_rate
        results[name] = speed, bandwidth, size
        cells = [f"{step * 1e3:.2f}", f"{speed:.2f} ({low:.2f}-{high:.2f})", f"{bandwidth:.0%}"]
        rows.append([name, *cells, f"{first[name]:.2f}", f"{size:.3f}"])
    print(f"{args.workload}: {count / 1e6:.1f}M {args.dtype} parameters, torch {torch.__version__}")
    print(f"{describe(device)}; a copy moves {copy_rate / 1e9:.0f} GB/s")
    headings = ["step, ms", "speed (quartiles)", "bandwidth", "first step, s", "bytes/param"]
    report.print_table(["AdamW", *headings], rows)
    if args.plot:
        import plots  # a GPU machine may lack matplotlib

        titles = {"Step speed, against fused torch": 0, "State, bytes per parameter": 2}
        panels = {title: {k: x[i] for k, x in results.items()} for title, i in titles.items()}
        plots.bars(panels, args.plot)
    report.finish(targets(args, compilation, results))


if __name__ == "__main__":
    main()
