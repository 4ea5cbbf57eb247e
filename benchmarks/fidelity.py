"""How closely each low-bit AdamW follows fp32 AdamW on a real model's gradients.

A small word-level GPT trains with torch's AdamW. The gradients of four of its tensors are
recorded, and every optimizer is then given that same record. With u for its updates, and U
for those of fp32:

    step error   |u - U| / |U| over all steps: how wrong a single update is
    drift        |sum u - sum U| / |sum U|: how much of that adds up
    worst        the largest |u - U| of any element at any step, in units of lr

The first two are means over the tensors.
"""

import argparse
import re
from collections import Counter
from pathlib import Path

import contenders
import report
import torch
from rich.progress import track

from lowbit.cli.errors import UserError
from lowbit.cli.text import built_in_text, read_text
from lowbit.cli.transformer import Transformer, lr_factor, sample_windows

VOCABULARY = 4096
TENSORS = ("tokens.weight", "layers.0.qkv.weight", "layers.1.up.weight", "layers.1.down.weight")
LR = 2e-3


def tokenize(data):
    words = re.findall(rb"\w+|\S", data)
    common = Counter(words).most_common(VOCABULARY - 1)
    numbers = {word: number for number, (word, _) in enumerate(common, start=1)}
    return torch.tensor([numbers.get(word, 0) for word in words])


def record(tokens, steps, betas):
    torch.manual_seed(0)
    model, generator = Transformer(VOCABULARY, width=128, layers=2), torch.Generator()
    optimizer = torch.optim.AdamW(model.parameters(), betas=betas)
    trace = []
    for step in track(range(steps), f"Recording at beta2 {betas[1]}"):
        optimizer.param_groups[0]["lr"] = LR * lr_factor(step, steps)
        optimizer.zero_grad()
        model(sample_windows(tokens, 8, generator)).backward()
        trace.append([model.get_parameter(name).grad.clone() for name in TENSORS])
        optimizer.step()
    return trace


def updates(make, trace, betas):
    """Each step's updates in units of lr. Starting each from zero weights reads them exactly."""
    params = [torch.nn.Parameter(torch.zeros_like(grad)) for grad in trace[0]]
    optimizer = make(params, lr=1.0, betas=betas, eps=1e-8, weight_decay=0.0)
    for grads in trace:
        for param, grad in zip(params, grads, strict=True):
            param.data.zero_()
            param.grad = grad.clone()
        optimizer.step()
        yield [param.detach().double() for param in params]


def replay(name, make, trace, betas):
    errors, sizes, worst = torch.zeros(len(TENSORS)), torch.zeros(len(TENSORS)), torch.zeros(())
    drifts, totals = [0] * len(TENSORS), [0] * len(TENSORS)
    both = zip(updates(make, trace, betas), updates(torch.optim.AdamW, trace, betas), strict=True)
    for found, truths in track(both, f"Replaying {name}", total=len(trace)):
        for i, (update, truth) in enumerate(zip(found, truths, strict=True)):
            error = update - truth
            errors[i] += error.square().sum()
            sizes[i] += truth.square().sum()
            drifts[i], totals[i] = drifts[i] + error, totals[i] + truth
            worst = torch.maximum(worst, error.abs().max())
    drift = torch.stack([d.norm() / t.norm() for d, t in zip(drifts, totals, strict=True)])
    return (errors / sizes).sqrt().mean().item(), drift.mean().item(), worst.item()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--data", type=Path, help="a folder with wikitext-2/valid.txt (default: Python's manual)"
    )
    parser.add_argument("--steps", type=int, default=1200)
    args = parser.parse_args()
    try:
        text = read_text(args.data / "wikitext-2" / "valid.txt") if args.data else built_in_text()
    except UserError as error:
        parser.error(str(error))
    tokens, makers = tokenize(text), contenders.ours() | contenders.peers()

    rows, checks = [], []
    for beta2 in (0.999, 0.95):
        betas = (0.9, beta2)
        trace = record(tokens, args.steps, betas)
        results = {name: replay(name, make, trace, betas) for name, make in makers.items()}
        del trace
        for name, (error, drift, worst) in results.items():
            rows.append([beta2, name, f"{error:.2%}", f"{drift:.2%}", f"{worst:.3f}"])
        error, _, worst = results["lowbit"]
        share = error / results["bitsandbytes"][0] if "bitsandbytes" in results else float("nan")
        checks += [
            (f"beta2 {beta2}: at most half of bitsandbytes' step error: {share:.2f}", share <= 0.5),
            (f"beta2 {beta2}: no element off by more than 1 lr: {worst:.2f}", worst <= 1),
        ]
    report.print_table(["beta2", "AdamW", "step error", "drift", "worst, lr"], rows)
    report.finish(checks)


if __name__ == "__main__":
    main()
