"""What `Monitor` adds to a whole training step of a GPT, in time and in memory.

Steps with and without it take turns. The noise of forward and backward would hide it, so its
time is the difference between the optimizer's steps alone. Run it with nothing else running.
"""

import argparse
import statistics

import report
import torch
from speed import describe

import lowbit
from lowbit.cli.timing import seconds
from lowbit.cli.transformer import CONTEXT, Transformer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--batch", type=int, default=8, help=f"windows of {CONTEXT} tokens")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    model = Transformer(8192, args.width, args.layers).to(args.device)
    windows = torch.randint(8192, (args.batch, CONTEXT + 1), device=args.device)
    plain, watched = (lowbit.AdamW(model.parameters(), lr=1e-5) for _ in range(2))
    monitor = lowbit.Monitor(watched, model)

    shares, totals = [], []
    for turn in range(args.rounds + 1):
        model.zero_grad()
        passes = seconds(lambda: model(windows).backward(), args.device)
        order = (plain, watched)[:: 1 if turn % 2 else -1]
        steps = {optimizer: seconds(optimizer.step, args.device) for optimizer in order}
        totals.append(passes + steps[plain])
        shares.append((steps[watched] - steps[plain]) / totals[-1])
    count = sum(param.numel() for param in model.parameters())
    time, memory = statistics.median(shares[1:]), monitor.nbytes / (8 * count)
    print(f"{count / 1e6:.0f}M parameters, {describe(args.device)}")
    print(f"A training step takes {statistics.median(totals[1:]):.3f} s")
    report.finish(
        [
            (f"under 5% of its time: {time:.1%}", time < 0.05),
            (f"under 1% of fp32 state's memory: {memory:.2%}", memory < 0.01),
        ]
    )


if __name__ == "__main__":
    main()
