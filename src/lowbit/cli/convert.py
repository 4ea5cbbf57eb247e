"""`lowbit convert`: shrink, expand or recode a checkpoint's optimizers, and decode its weights."""

import json
import os
import re
import shutil
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from lowbit import conversion, text
from lowbit.checkpoint import files, folders, pretrained
from lowbit.cli.errors import UserError
from lowbit.cli.flags import AsJson
from lowbit.conversion import Change, DecodedWeight
from lowbit.state.options import DEFAULTS, FACTORED, check

#: In a folder, the names that Trainer and Accelerate give to an optimizer's file.
_OPTIMIZERS_FILE = re.compile(r"optimizer(_\d+)?\.(pt|bin)")
_TORCH_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
_ENDING_SIGNALS = ("SIGTERM", "SIGHUP", "SIGBREAK")  # the last is Windows' Ctrl-Break
_Changes = list[Change | DecodedWeight]


def convert(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="IN", help="A file of torch.save or safetensors, or a folder of checkpoints."
        ),
    ],
    out: Annotated[str, typer.Argument(metavar="OUT", help="The file or folder to write.")],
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

    The optimizer may be anywhere in a file. With no option, 8-bit weights become floats too. All
    else is kept, and the input is never changed.
    """
    options: dict[str, Any] = {} if bits is None else {"bits": bits}
    options |= {FACTORED: True} if factored else {}
    target = Path(out)  # this drops a slash at the end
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
        if source.is_file() and os.path.basename(out) in ("", "."):
            raise ValueError(
                f"it is a file, and {out!r} names a folder; give OUT a file's name, such as "
                f"{str(target / source.name)!r}"
            )
        paths = list(folders.paths_in(source)) if source.is_dir() else [source]
        before = _size_of(paths)
    with _cleaning_up_if_terminated():
        if source.is_dir():
            changes = _convert_folder(source, paths, target, options)
        else:
            changes = _convert_file(source, target, options)
    _print_sizes(before, target, changes, as_json)


def _convert_file(source: Path, target: Path, options: dict[str, Any]) -> _Changes:
    if source.suffix == pretrained.SAFETENSORS:
        changes = [] if options else _decode_safetensors(source, target)
    else:
        with _reading(source):
            contents, changes = conversion.convert(files.read(source), options)
        if changes:
            with _writing(target):
                files.write(contents, target, source)
    if not changes:
        raise _nothing_in(source, "no optimizer's state dict", options)
    return changes


def _convert_folder(
    source: Path, paths: list[Path], target: Path, options: dict[str, Any]
) -> _Changes:
    """Copy the source's paths, with links followed, and optimizers and weights converted."""
    for folder in filter(Path.is_dir, paths):
        with _reading(folder):
            folders.check_not_saved_rank_by_rank(folder)
    changes: dict[Path, _Changes] = {}
    with _writing(target), folders.new_folder(target) as scratch:
        for path in paths:
            copy = scratch / path.relative_to(source)
            if not path.exists():  # a link that leads nowhere
                copy.symlink_to(path.readlink())
            elif path.is_dir():
                copy.mkdir()
                files.copy_permissions(path, copy)
                changes[path] = _convert_distributed(path, copy, options)
            elif _OPTIMIZERS_FILE.fullmatch(path.name):
                changes[path] = _convert_file(path, copy, options)
            elif not options and (decoded := _decode_weights(path, copy)):
                changes[path] = decoded
            elif not (changes[path.parent] and folders.is_distributed_part(path)):
                shutil.copyfile(path, copy)
                files.copy_permissions(path, copy)
        if not any(changes.values()):
            missing = (
                "no optimizer.pt or optimizer.bin, no distributed checkpoint with an optimizer"
            )
            raise _nothing_in(source, missing, options)
        for index in filter(pretrained.is_index, paths):
            with _reading(index):
                growth = {path: _growth(found) for path, found in changes.items()}
                if updated := pretrained.updated_index(index, growth):
                    (scratch / index.relative_to(source)).write_text(updated, "utf-8")
    return [change for found in changes.values() for change in found]


def _nothing_in(source: Path, missing: str, options: dict[str, Any]) -> UserError:
    rest = "; to decode 8-bit weights, give no option" if options else ", and no 8-bit weights"
    return UserError(f"cannot convert {str(source)!r}: it holds {missing}{rest}")


def _growth(changes: _Changes) -> int:
    return sum(x.bytes_after - x.bytes_before for x in changes)


def _decode_weights(source: Path, target: Path) -> _Changes:
    """For any file of a folder. It writes nothing unless the file holds 8-bit weights."""
    if source.suffix == pretrained.SAFETENSORS:
        return _decode_safetensors(source, target)
    with _reading(source):
        try:
            contents = files.read(source) if source.suffix in _TORCH_SUFFIXES else None
        except ValueError:  # as for Trainer's pickled arguments
            return []
        contents, changes = conversion.decode_weights(contents, pretrained.dtype_beside(source))
    if changes:
        files.write(contents, target, source)
    return [*changes]


def _decode_safetensors(source: Path, target: Path) -> _Changes:
    with _reading(source):
        tensors, metadata = pretrained.read_if_it_holds_bytes(source)
        tensors, changes = conversion.decode_weights(tensors, pretrained.dtype_beside(source))
    if changes:
        with _writing(target):
            pretrained.write(tensors, metadata, target, source)
    return [*changes]


def _convert_distributed(source: Path, target: Path, options: dict[str, Any]) -> _Changes:
    """It writes nothing unless the folder is a distributed checkpoint with something to convert."""
    changes: _Changes = []
    if folders.is_distributed(source):
        with _reading(source):
            contents, changes = conversion.convert(folders.read_distributed(source), options)
        if changes:
            folders.write_distributed(contents, target, source)
    return changes


@contextmanager
def _cleaning_up_if_terminated() -> Iterator[None]:
    """A signal that would end the process at once does so after the `finally` blocks have run."""
    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        received.append(number)
        if len(received) == 1:  # a second one must not cut the cleaning short
            raise SystemExit(128 + number)

    on_main = threading.current_thread() is threading.main_thread()
    ending = [x for x in signal.Signals if on_main and x.name in _ENDING_SIGNALS]
    ending = [x for x in ending if signal.getsignal(x) is signal.SIG_DFL]  # nohup ignores one
    try:
        for number in ending:
            signal.signal(number, unwind)
        yield
    finally:
        for number in ending:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        name = str(error.filename or path)
        raise UserError(f"cannot convert {name!r}: {error.strerror}") from None
    except ValueError as error:
        raise UserError(f"cannot convert {str(path)!r}: {error}") from None


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write {str(path)!r}: {error.strerror}") from None


def _size_of(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())


def _print_sizes(before: int, target: Path, changes: _Changes, as_json: bool) -> None:
    after = _size_of(target.rglob("*") if target.is_dir() else [target])
    states = [x for x in changes if isinstance(x, Change)]
    weights = [x for x in changes if isinstance(x, DecodedWeight)]
    if any(change.dropped_residuals for change in states):
        print("lowbit: torch.optim has no master_bits, so those are left out", file=sys.stderr)
    if as_json:
        report = {
            "bytes_before": before,
            "bytes_after": after,
            "optimizers": [change._asdict() for change in states],
            "decoded_weights": len(weights),
        }
        print(json.dumps(report, indent=2))
        return
    rows = [(f"{x.optimizer} state, {x.direction}", x.bytes_before, x.bytes_after) for x in states]
    if weights:
        packed = sum(x.bytes_before for x in weights)
        rows.append(("8-bit weights, decoded", packed, sum(x.bytes_after for x in weights)))
    rows.append(("folder" if target.is_dir() else "file", before, after))
    print(text.table(("", "before", "after"), [(x, *map(text.size, sizes)) for x, *sizes in rows]))
