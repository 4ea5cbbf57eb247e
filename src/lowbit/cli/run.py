"""`lowbit run`: another program, with our optimizers in place of its own."""

import json
import os
import secrets
import signal
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from lowbit import patching, text
from lowbit.cli.errors import UserError
from lowbit.patching.startup import sitecustomize
from lowbit.patching.targets import LIBRARIES, provided_packages

if sys.platform == "win32":
    from lowbit.cli.windows import run_to_its_end, which
else:
    from shutil import which

#: All that follows the program's name is its own.
CONTEXT = {"allow_interspersed_args": False}
#: Python ignores these from its start, and a program would inherit that.
_IGNORED_SIGNALS = [x for x in signal.Signals if x.name in ("SIGPIPE", "SIGXFSZ")]


def run(
    program: Annotated[
        list[str],
        typer.Argument(
            metavar="SCRIPT [ARGS]...", help="A Python file, or a command such as torchrun."
        ),
    ],
    is_module: Annotated[bool, typer.Option("-m", help="SCRIPT is a module's name.")] = False,
    bits: Annotated[int | None, typer.Option(help="Of state: 2, 4, 8, 16 or 32.")] = None,
    master_bits: Annotated[int | None, typer.Option(help="Of bf16 weights: 24 or 32.")] = None,
    quantize_weights: Annotated[
        bool, typer.Option("--quantize-weights", help="Train the model's weights in 8 bits.")
    ] = False,
    gradients: Annotated[
        str | None,
        typer.Option(
            metavar="MODE",
            help="quantized keeps gradients in one byte. backward keeps none, and so cannot "
            "accumulate or clip.",
        ),
    ] = None,
    factored: Annotated[
        bool, typer.Option("--factored", help="Halve AdamW's state. This changes the algorithm.")
    ] = False,
    offload: Annotated[
        bool, typer.Option("--offload", help="Keep state and one-byte sums in host memory.")
    ] = False,
    option: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Any other of lowbit's options.")
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="LIBRARY", help=f"{', '.join(LIBRARIES)}. Default: all."),
    ] = None,
) -> None:
    """Run a training program unchanged, with lowbit's optimizers in place of its own."""
    switches = {"quantize_weights": quantize_weights, "factored": factored, "offload": offload}
    given = {"bits": bits, "master_bits": master_bits, "gradients": gradients}
    given |= {name: True for name, is_on in switches.items() if is_on}
    try:
        options = text.settings(option or ()) | {k: x for k, x in given.items() if x is not None}
        patching.check_patch(tuple(only or ()), options)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UserError(str(error)) from None
    command, settings = _command(program, is_module), _settings(only or [], options)
    try:
        if sys.platform == "win32":
            code = run_to_its_end(command, _environment(settings))
            sitecustomize.report(settings)
            raise typer.Exit(code)
        else:
            _become(command, _environment(settings))
    except OSError as error:
        raise UserError(f"cannot run {program[0]!r}: {error.strerror}") from None


def _become(command: list[str], environment: dict[str, str]) -> NoReturn:
    """The program takes this process over, and with it the signals and the exit code."""
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in _IGNORED_SIGNALS}
    try:
        os.execve(command[0], command, environment)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _command(program: list[str], is_module: bool) -> list[str]:
    name, *arguments = program
    if is_module:
        return [sys.executable, "-m", *program]
    if name.endswith(".py") or not (command := which(name)):
        if not os.path.exists(name):
            raise UserError(f"cannot run {name!r}: there is no such file or command")
        return [sys.executable, "--", *program]
    return [command, *arguments]


def _settings(libraries: list[str], options: dict[str, Any]) -> dict[str, Any]:
    """`startup/sitecustomize.py` reads these."""
    return {
        "libraries": libraries,
        "modules": patching.watched_modules(tuple(libraries)),
        "provided": provided_packages(libraries),
        "options": options,
        "pid": os.getpid(),
        "mark": os.path.join(tempfile.gettempdir(), f"lowbit-run-{secrets.token_hex(16)}"),
        "if_idle": patching.NOTHING_REPLACED if patching.is_first_rank() else None,
    }


def _environment(settings: dict[str, Any]) -> dict[str, str]:
    paths = filter(None, [str(Path(sitecustomize.__file__).parent), os.environ.get("PYTHONPATH")])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "LOWBIT_RUN": json.dumps(settings)}
