"""`lowbit convert`: shrink, expand or recode the optimizers in a checkpoint."""

import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from lowbit import conversion, text
from lowbit.checkpoint import files, folders
from lowbit.cli.errors import UserError
from lowbit.cli.flags import AsJson
from lowbit.conversion import Change
from lowbit.state.options import DEFAULTS, FACTORED, check

#: In a folder, the names that Trainer and Accelerate give to an optimizer's file.
_OPTIMIZERS_FILE = re.compile(r"optimizer(_\d+)?\.(pt|bin)")


def convert(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="IN", help="A file of torch.save, or a trainer's or distributed checkpoint."
        ),
    ],
    target: Annotated[Path, typer.Argument(metavar="OUT", help="The file or folder to write.")],
    bits: Annotated[
        int | None, typer.Option(help="2, 4, 8 or 16. Without it, torch's gets 8 and ours expands.")
    ] = None,
    factored: Annotated[
        bool,
        typer.Option("--factored", help="Factor Adam's second moments, which changes its steps."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Shrink a torch optimizer's checkpoint, expand lowbit's for torch.optim, or change its bits.

    The optimizer may be anywhere in a file. All else is kept, and the input is never changed.
    """
    options: dict[str, Any] = {} if bits is None else {"bits": bits}
    options |= {FACTORED: True} if factored else {}
    with _reading(source):
        check({**DEFAULTS, **options})
        if os.path.exists(target) and target.samefile(source):
            raise ValueError(
                "the output is the same file, and the input is never overwritten; give OUT "
                "another name"
            )
        if source.is_dir() and Path(os.path.realpath(target)).is_relative_to(source.resolve()):
            raise ValueError(
                "the output is inside it, and the input is never changed; put OUT elsewhere"
            )
    if source.is_dir():
        with _writing(target), folders.new_folder(target) as scratch:
            if not (changes := _convert_folder(source, scratch, options)):
                raise UserError(
                    f"cannot convert {str(source)!r}: it holds no optimizer.pt or optimizer.bin, "
                    "and no distributed checkpoint with an optimizer"
                )
    else:
        changes = _convert_file(source, target, options)
    _print_sizes(source, target, changes, as_json)


def _convert_file(source: Path, target: Path, options: dict[str, Any]) -> list[Change]:
    with _reading(source):
        contents, changes = conversion.convert(files.read(source), options)
    with _writing(target):
        files.write(contents, target)
    return changes


def _convert_folder(source: Path, target: Path, options: dict[str, Any]) -> list[Change]:
    """Fill the empty target with a copy, in which links are followed and optimizers converted."""
    changes: list[Change] = []
    if folders.is_distributed(source):
        with _reading(source), suppress(conversion.NoOptimizerError):
            contents, changes = conversion.convert(folders.read_distributed(source), options)
        if changes:
            folders.write_distributed(contents, target)
    is_rewritten = bool(changes)
    with _reading(source):
        paths = sorted(source.iterdir())
    for path in paths:
        if not path.exists():  # a link that leads nowhere
            (target / path.name).symlink_to(path.readlink())
        elif path.is_dir():
            (target / path.name).mkdir()
            changes += _convert_folder(path, target / path.name, options)
        elif _OPTIMIZERS_FILE.fullmatch(path.name):
            changes += _convert_file(path, target / path.name, options)
        elif not (is_rewritten and folders.is_distributed_part(path)):
            with _reading(path):
                path.open("rb").close()
            shutil.copyfile(path, target / path.name)
    return changes


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise UserError(f"cannot convert {str(path)!r}: {reason}") from None


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write {str(path)!r}: {error.strerror}") from None


def _size_of(path: Path) -> int:
    if path.is_dir():
        return sum(map(_size_of, path.iterdir()))
    return path.stat().st_size if path.exists() else 0


def _print_sizes(source: Path, target: Path, changes: list[Change], as_json: bool) -> None:
    before, after = _size_of(source), _size_of(target)
    if any(change.dropped_residuals for change in changes):
        print("lowbit: torch.optim has no master_bits, so those are left out", file=sys.stderr)
    if as_json:
        optimizers = [change._asdict() for change in changes]
        print(
            json.dumps(
                {"bytes_before": before, "bytes_after": after, "optimizers": optimizers}, indent=2
            )
        )
        return
    rows = [(f"{x.optimizer} state, {x.direction}", x.bytes_before, x.bytes_after) for x in changes]
    rows.append(("folder" if source.is_dir() else "file", before, after))
    print(text.table(("", "before", "after"), [(x, *map(text.size, sizes)) for x, *sizes in rows]))
