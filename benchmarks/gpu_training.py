"""One transformer of 101M parameters, trained with fp32, 8-bit and 4-bit AdamW.

The runs start alike, and take turns on the same batches. The text is the source of the installed
torch, which any machine that can run this has, read as bytes. A row of held-out losses is printed
after each tenth of the run.
"""

import argparse
import copy
from functools import partial
from pathlib import Path

import report
import torch

import lowbit
from lowbit.cli.transformer import Transformer, lr_factor, sample_windows

OPTIMIZERS = {
    "fp32": partial(torch.optim.AdamW, fused=True),
    "8 bits": lowbit.AdamW,
    "4 bits": partial(lowbit.AdamW, bits=4),
}
LR, EVALUATIONS = 3e-4, 10


def texts():
    """For training, and every twentieth file held out."""
    files = sorted(Path(torch.__file__).parent.rglob("*.py"))
    training = [path for i, path in enumerate(files) if i % 20]
    joined = (bytearray().join(map(Path.read_bytes, part)) for part in (training, files[::20]))
    return [torch.frombuffer(data, dtype=torch.uint8) for data in joined]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    for name, default in {"steps": 2000, "batch": 128, "width": 1024, "layers": 8}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    torch.manual_seed(0)
    start, generator = Transformer(256, args.width, args.layers), torch.Generator().manual_seed(0)
    models = [copy.deepcopy(start).to(args.device) for _ in OPTIMIZERS]
    optimizers = [
        make(model.parameters(), betas=(0.9, 0.95))
        for make, model in zip(OPTIMIZERS.values(), models, strict=True)
    ]
    training, held_out = texts()
    held_out = sample_windows(held_out, 8 * args.batch, generator).to(args.device)
    autocast = partial(torch.autocast, args.device.type, torch.bfloat16, args.device.type != "cpu")
    count = sum(param.numel() for param in start.parameters())
    print(f"{count / 1e6:.1f}M parameters, {len(training) / 1e6:.0f} MB of text; nats per byte")
    report.print_table(["step", "fp32", "8 bits, gap to fp32", "4 bits, gap to fp32"], [])

    checkpoints = {args.steps * (i + 1) // EVALUATIONS for i in range(EVALUATIONS)}
    for step in range(1, args.steps + 1):
        windows = sample_windows(training, args.batch, generator).to(args.device)
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.param_groups[0]["lr"] = LR * lr_factor(step - 1, args.steps)
            optimizer.zero_grad()
            with autocast():
                loss = model(windows)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        if step in checkpoints:
            with torch.no_grad(), autocast():
                fp32, *others = (model(held_out).item() for model in models)
            gaps = " | ".join(f"{loss - fp32:+.4f}" for loss in others)
            print(f"| {step} | {fp32:.4f} | {gaps} |", flush=True)


if __name__ == "__main__":
    main()
