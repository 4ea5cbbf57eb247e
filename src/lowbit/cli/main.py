"""The `lowbit` command."""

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
    try:
        app(prog_name="lowbit")
    except UserError as error:
        print(f"lowbit: {printable(error)}", file=sys.stderr)
        sys.exit(1)
