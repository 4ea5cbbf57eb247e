"""The `lowbit` command."""

import io
import sys

import typer

from lowbit.cli.compare import compare
from lowbit.cli.convert import convert
from lowbit.cli.doctor import doctor
from lowbit.cli.errors import UserError
from lowbit.cli.estimate import estimate
from lowbit.cli.run import CONTEXT, run
from lowbit.text import printable

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(context_settings=CONTEXT)(run)
app.command()(compare)
app.command()(estimate)
app.command()(convert)
app.command()(doctor)


@app.callback()
def _about() -> None:
    """PyTorch optimizers with low-bit state."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name may have letters that the output's encoding lacks, as a pipe's does on Windows.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # On Windows, Typer would expand "*", "[1]" and "$NAME" in arguments, even in quoted ones.
        app(prog_name="lowbit", windows_expand_args=False)
    except UserError as error:
        print(f"lowbit: {printable(error)}", file=sys.stderr)
        sys.exit(1)
