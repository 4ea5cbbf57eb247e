"""`lowbit compare`: one model, trained with torch's AdamW and with two recipes."""

import copy
import io
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from lowbit.cli import timing
from lowbit.cli.errors import UserError
from lowbit.cli.text import built_in_text, read_text
from lowbit.cli.transformer import Transformer, lr_factor, sample_windows
from lowbit.memory import AS_IT_IS, Usage, memory_report
from lowbit.optim.adam import AdamW
from lowbit.text import printable
from lowbit.weights import quantize_weights


def _smallest(model: Transformer) -> AdamW:
    quantize_weights(model)
    return AdamW(model.parameters(), factored=True, gradients="backward")


_OPTIMIZERS: dict[str, Callable[[Transformer], torch.optim.Optimizer]] = {
    "torch": lambda model: torch.optim.AdamW(model.parameters(), fused=True),
    "lowbit": lambda model: AdamW(model.parameters()),
    "smallest": _smallest,
}
_EXPLANATION = """\
lowbit:   lowbit.AdamW(params), with 8-bit state
smallest: lowbit.quantize_weights(model), and then
          lowbit.AdamW(params, factored=True, gradients="backward")"""
_LR = 6e-4
_BATCH = 12
_HELD_OUT_WINDOWS = 64
_EVALUATIONS = 10
_MOST_STEPS = 10**9  # years of training


@dataclass
class _Run:
    name: str
    model: Transformer
    optimizer: torch.optim.Optimizer
    held_out: dict[int, float] = field(default_factory=dict)

    def train_on(self, windows: torch.Tensor, lr: float) -> None:
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.zero_grad()
        self.model(windows).backward()
        self.optimizer.step()

    @property
    def usage(self) -> Usage:
        return memory_report(self.optimizer).recipes[AS_IT_IS]


def compare(
    text: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", readable=False, help="Text to train on. Default: Python's own manual."
        ),
    ] = None,
    steps: Annotated[
        int, typer.Option(metavar="N", min=1, max=_MOST_STEPS, help="Training steps.")
    ] = 200,
    plot: Annotated[
        Path, typer.Option(metavar="FILE", help="Where to save the curves: a .png, .svg or .pdf.")
    ] = Path("lowbit-compare.png"),
    real_size: Annotated[
        bool, typer.Option(help="Also time the step at GPT-2 small's size, which takes 2.3 GB.")
    ] = True,
) -> None:
    """Train a small transformer with torch's AdamW, with lowbit's, and in 2 bytes per parameter."""
    data = read_text(text) if text else built_in_text()
    _check_writable(plot)
    if text and plot.exists() and plot.samefile(text):
        raise UserError(
            f"the plot would overwrite the text, {str(text)!r}; give --plot another name"
        )
    can_plot = find_spec("matplotlib") is not None
    if can_plot:
        _check_format(plot)
    source = text.name if text else "Python's language reference"
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console.print(f"Training on {source!r} ({len(data):,} bytes) for {steps} steps")
    runs = _train(torch.frombuffer(bytearray(data), dtype=torch.uint8), steps)
    console.print(_table(runs, steps))
    console.print(_EXPLANATION)
    if can_plot:
        _plot(runs, source, plot)
        console.print(f"Saved the curves to {printable(plot)}")
    else:
        console.print("No plot: it needs matplotlib, which lowbit's 'plot' extra installs.")
    if real_size:
        console.print(_time_at_real_size())


def _time_at_real_size() -> str:
    """A small model fits in the processor's cache, where fewer bytes save little time."""
    found = timing.race(timing.GPT2_SMALL, torch.float32, torch.device("cpu"), limit=1.5)
    return (
        "At the size of a real model (GPT-2 small's 124M parameters, with random gradients), "
        f"a step takes\n{1e3 * found.fused_seconds:.0f} ms with torch (fused) and "
        f"{1e3 * found.our_seconds:.0f} ms with lowbit: {found.speed:.2f} times as fast."
    )


def _check_writable(path: Path) -> None:
    """Find out before training, and without touching the file."""
    try:
        with suppress(FileNotFoundError):
            path.stat()  # this fails for a name that the file system cannot hold
    except OSError as error:
        raise UserError(f"cannot write {str(path)!r}: {error.strerror}") from None
    if path.is_dir() or not path.parent.is_dir():
        raise UserError(f"cannot write {str(path)!r}: give a file name in a folder that exists")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UserError(f"cannot write {str(path)!r}: Permission denied")


def _format_of(path: Path) -> str:
    return path.suffix.removeprefix(".").lower() or "png"


def _check_format(path: Path) -> None:
    """Draw a trial figure, because some of matplotlib's formats need other programs."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(1, 1))
    figure.suptitle("trial")
    try:
        figure.savefig(io.BytesIO(), format=_format_of(path))
    except (ValueError, RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"cannot write {str(path)!r}: {reason}") from None


def _train(tokens: torch.Tensor, steps: int) -> list[_Run]:
    """All runs get the same batches. None clips, since stepping in backward cannot."""
    torch.manual_seed(0)
    cut, generator = len(tokens) * 9 // 10, torch.Generator().manual_seed(0)
    start = Transformer(256, width=256, layers=2, text=tokens[:cut])
    runs = []
    for name, make in _OPTIMIZERS.items():
        model = copy.deepcopy(start)
        runs.append(_Run(name, model, make(model)))
    held_out = sample_windows(tokens[cut:], _HELD_OUT_WINDOWS, generator)
    checkpoints = {steps * (i + 1) // _EVALUATIONS for i in range(_EVALUATIONS)}
    with Progress(console=Console(stderr=True, highlight=False), transient=True) as progress:
        for step in progress.track(range(1, steps + 1), description="Training"):
            windows = sample_windows(tokens[:cut], _BATCH, generator)
            for run in runs:
                run.train_on(windows, _LR * lr_factor(step - 1, steps))
            if step in checkpoints:
                with torch.no_grad():
                    for run in runs:
                        run.held_out[step] = run.model(held_out).item()
                losses = ", ".join(f"{run.name} {run.held_out[step]:.4f}" for run in runs)
                progress.console.print(f"step {step:>{len(str(steps))}}: {losses}")
    return runs


def _table(runs: list[_Run], steps: int) -> Table:
    count = sum(param.numel() for param in runs[0].model.parameters())
    caption = f"{count:,} parameters. Loss in nats; memory in bytes per parameter."
    table = Table("AdamW", caption=caption)
    for heading in ("held-out loss", *Usage._fields, "in all"):
        table.add_column(heading, justify="right")
    for run in runs:
        sizes = (f"{size / count:.2f}" for size in (*run.usage, run.usage.total))
        table.add_row(run.name, f"{run.held_out[steps]:.4f}", *sizes)
    return table


def _plot(runs: list[_Run], source: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for run, style in zip(runs, ("o-", "x--", "+:"), strict=True):
        label = f"{run.name}: {run.usage.total / 1e6:.1f} MB"
        axes.plot(list(run.held_out), list(run.held_out.values()), style, label=label)
    axes.set(xlabel="step", ylabel="held-out loss (nats per byte)")
    # A file name is not a formula, and may hold bytes that are not text.
    axes.set_title(source.encode(errors="replace").decode(), parse_math=False)
    axes.legend()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # the font may lack the name's letters
            figure.savefig(path, format=_format_of(path), dpi=130)
    except OSError as error:
        raise UserError(f"cannot write {str(path)!r}: {error.strerror}") from None
