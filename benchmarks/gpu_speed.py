"""AdamW's host, kernel and wall time on one workload, beside fused torch's.

Host time is how long `step()` takes to return. Kernel time is how long the device works on a step
that was all queued before it began. Wall time is for steps back to back, and speed is the median
over turns of fused torch's wall time divided by the optimizer's own. Bandwidth is the bytes that a
step must move per second of kernel time, as a share of that of a plain copy.

Each optimizer takes turns with fused torch, and its row is printed at once.
"""

import argparse
import statistics
import time
from functools import partial
from importlib.util import find_spec

import contenders
import report
import torch
from speed import WORKLOADS, describe

import lowbit
from lowbit.cli.timing import parameters, seconds
from lowbit.memory import state_bytes

OURS = {
    "lowbit": lowbit.AdamW,
    "lowbit 4-bit": partial(lowbit.AdamW, bits=4),
    "lowbit with max_grad_norm": partial(lowbit.AdamW, max_grad_norm=1.0),
}
PEERS = ("bitsandbytes", "FlashOptim", "torchao")  # the last is slow to compile
HEADINGS = ("AdamW", "host, ms", "kernel, ms", "wall, ms", "speed", "bandwidth", "bytes/param")
#: The default's least speed, by workload and dtype. All but LoRA also need this much bandwidth.
SPEEDS = {("gpt2", "float32"): 1.5, ("1b", "bfloat16"): 1.2, ("lora", "float32"): 1.0}
BANDWIDTH = 0.85
CYCLES_PER_SECOND = 3e9  # more than any GPU's clock


def times(work, device):
    """Host, kernel and wall time. On the CPU they are all the same."""
    wall = seconds(work, device, 1 if device.type == "cpu" else 5)
    if device.type == "cpu":
        return wall, wall, wall
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int(2 * wall * CYCLES_PER_SECOND))  # until the host has queued the step
    before.record()
    start = time.perf_counter()
    work()
    host = time.perf_counter() - start
    after.record()
    after.synchronize()
    return host, before.elapsed_time(after) / 1e3, wall


def copy_rate(device):
    source, target = torch.ones(2, 1 << 27, dtype=torch.int32, device=device)  # beyond any cache
    kernel = statistics.median(times(partial(target.copy_, source), device)[1] for _ in range(5))
    return 2 * source.nbytes / kernel


def measure(optimizer, fused, params, rate, args):
    """The cells of its row, its speed and its bandwidth."""
    for _ in range(3):
        optimizer.step(), fused.step()
    turns = []
    for _ in range(args.rounds):
        theirs, own = times(fused.step, args.device), times(optimizer.step, args.device)
        turns.append((*own, theirs[-1] / own[-1]))
    host, kernel, wall, speed = map(statistics.median, zip(*turns, strict=True))
    size = state_bytes(optimizer)
    bandwidth = (3 * sum(param.nbytes for param in params) + 2 * size) / kernel / rate
    cells = [f"{1e3 * x:.3f}" for x in (host, kernel, wall)] + [f"{speed:.2f}", f"{bandwidth:.0%}"]
    return [*cells, f"{size / sum(param.numel() for param in params):.3f}"], speed, bandwidth


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="gpt2")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--peers", action="store_true", help="time the installed peers instead")
    args = parser.parse_args()
    makers = contenders.peers(PEERS) if args.peers else OURS
    if not makers:
        return
    rate = copy_rate(args.device)
    params = parameters(WORKLOADS[args.workload], getattr(torch, args.dtype), args.device)
    count = sum(param.numel() for param in params)
    print(f"{args.workload}: {count / 1e6:.1f}M {args.dtype} parameters in {len(params)} tensors")
    print(f"torch {torch.__version__}, {describe(args.device)}; a copy moves {rate / 1e9:.0f} GB/s")
    if not find_spec("llvmlite"):
        print("llvmlite is missing, so our host time is higher than in a normal install of lowbit")
    report.print_table(HEADINGS, [])
    fused, checks = torch.optim.AdamW(params, fused=True), []
    for name, make in {"torch fused": lambda _: fused, **makers}.items():
        try:
            cells, speed, bandwidth = measure(make(params), fused, params, rate, args)
        except Exception as error:
            if not args.peers:
                raise
            cells = [f"failed: {type(error).__name__}"]  # a peer need not take every dtype
        print("|", " | ".join([name, *cells]), "|", flush=True)
        least = SPEEDS.get((args.workload, args.dtype))
        if name == "lowbit" and least and args.device.type != "cpu":
            checks.append((f"speed at least {least}: {speed:.2f}", speed >= least))
            if args.workload != "lora":
                text = f"{BANDWIDTH:.0%} of copy bandwidth: {bandwidth:.0%}"
                checks.append((text, bandwidth >= BANDWIDTH))
    report.finish(checks)


if __name__ == "__main__":
    main()
