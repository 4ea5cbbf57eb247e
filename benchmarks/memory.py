"""The memory of a real training process, for each recipe of recipes.py. It needs Linux and glibc.

Each recipe trains a GPT for a few steps in a process of its own. Sizes are resident memory, as
the kernel counts it, less what the process held before the model was built. By then it has
trained a model of one layer, so that libraries, compiled kernels and their buffers are loaded.

    held        the most after any backward or step: weights, gradients and state
    activations what a forward pass adds
    gradient    the largest single gradient that autograd made
    peak        the most at any moment, from the kernel's high-water mark

The peak passes what is held by activations and by gradients on their way. The largest here is
the tied embedding's, which autograd makes in two parts and then adds.
"""

import argparse
import ctypes
import gc
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import report
import torch
from recipes import RECIPES

from lowbit.cli.transformer import Transformer

VOCABULARY, WIDTH, STEPS = 8192, 1024, 3
# glibc would otherwise keep freed tensors for later, and they would count as resident.
RETURN_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "65536"}
#: The most bytes that a recipe may hold for each parameter.
MOST_BYTES = {
    "torch fp32": 16.1,
    "torch bf16": 8.1,
    "fp32": 10.1,
    "bf16, master_bits=24": 7.1,
    "bf16, sums": 5.1,
    "bf16, backward": 4.1,
    "bf16, backward, 4-bit": 3.1,
    "bf16, backward, 4-bit, factored": 2.6,
    "int8, backward": 3.15,
    "int8, sums, factored": 3.15,
    "int8, backward, factored": 2.15,
}


def resident(field="VmRSS"):
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def train(recipe, layers, tokens):
    """Bytes, in a dict."""
    start = resident()
    model = Transformer(VOCABULARY, WIDTH, layers)
    found = {"parameters": sum(p.numel() for p in model.parameters())}

    def note(name, size):
        found[name] = max(found.get(name, 0), size)

    for param in model.parameters():
        param.register_hook(lambda grad: note("gradient", grad.nbytes))
    optimizer = recipe.optimizer(model, lr=1e-4)
    resident()
    Path("/proc/self/clear_refs").write_text("5")  # the high-water mark starts here
    for _ in range(STEPS):
        for _ in range(recipe.micro_batches):
            before = resident()
            loss = model(torch.randint(VOCABULARY, (1, tokens + 1)))
            note("activations", resident() - before)
            loss.backward()
            note("held", resident() - start)
        optimizer.step()
        note("held", resident() - start)
        optimizer.zero_grad()
    if not loss.isfinite():
        raise RuntimeError("training diverged")
    return found | {"peak": resident("VmHWM") - start}


def in_own_process(name, args):
    sizes = ("--layers", str(args.layers), "--tokens", str(args.tokens))
    command = [sys.executable, __file__, "--only", name, *sizes]
    return json.loads(subprocess.check_output(command, env=os.environ | RETURN_FREED_MEMORY))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument(
        "--tokens",
        type=int,
        default=8,
        choices=range(1, 65),
        metavar="1..64",
        help="per micro-batch; few, since most CPUs multiply bf16 slowly",
    )
    parser.add_argument("--recipes", nargs="+", choices=MOST_BYTES, default=list(MOST_BYTES))
    parser.add_argument("--only", choices=RECIPES, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.only:
        train(RECIPES[args.only], 1, args.tokens)
        gc.collect()
        return print(json.dumps(train(RECIPES[args.only], args.layers, args.tokens)))

    rows, checks = [], []
    for name in args.recipes:
        most, found = MOST_BYTES[name], in_own_process(name, args)
        held, peak = (found[key] / found["parameters"] for key in ("held", "peak"))
        megabytes = [
            f"{found[key] / 1e6:.0f}" for key in ("held", "activations", "gradient", "peak")
        ]
        rows.append([name, f"{held:.3f}", f"{peak:.3f}", *megabytes])
        checks.append((f"{name}: at most {most} held: {held:.3f}", held <= most))
        extra = (found["peak"] - found["held"] - found["activations"]) / found["gradient"]
        checks.append(
            (f"{name}: the peak adds at most 3 gradients: {extra:.1f}", round(extra, 1) <= 3)
        )
    print(f"{found['parameters'] / 1e6:.1f}M parameters, torch {torch.__version__}")
    headings = ["Held, MB", "Activations, MB", "Largest gradient, MB", "Peak, MB"]
    report.print_table(["Recipe", "Held, bytes/param", "Peak, bytes/param", *headings], rows)
    report.finish(checks)


if __name__ == "__main__":
    main()
