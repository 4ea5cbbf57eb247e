"""Reading and writing whole checkpoint files."""

import argparse
import os
import pickle
import re
import secrets
import shutil
import stat
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from lowbit.checkpoint import numpy_values

_DAMAGED = "it is cut short or damaged, or is no file of torch.save"
_DEFAULT_PROTOCOL = 2  # torch.save's, and the only one that weights_only=True reads in full
#: A file in torch's format from before zip archives starts with a pickle of this number.
_LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER
#: Trainers save their arguments in these, and building them runs nothing.
_PLAIN_VALUES = (argparse.Namespace, type(Path()))


def admitting_plain_values() -> AbstractContextManager[None]:
    """Inside it, `weights_only=True` also loads what programs commonly save beside tensors."""
    return torch.serialization.safe_globals([*_PLAIN_VALUES, *numpy_values.stand_ins()])


def check_readable(path: Path) -> None:
    """Raises OSError. Opening a pipe would wait for its writer, and a device may never end."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(0, "it is no ordinary file", os.fspath(path))
    path.open("rb").close()


def read(path: Path) -> Any:
    """With `weights_only`, so that no file runs code. Raises OSError, or ValueError if unfit."""
    check_readable(path)
    try:
        zipped = zipfile.is_zipfile(path)
        protocol = _protocol_of_archive(path) if zipped else _protocol_of_legacy_file(path)
    except Exception:  # a damaged archive can fail in any way at all
        raise ValueError(_DAMAGED) from None
    try:
        with warnings.catch_warnings(), admitting_plain_values():
            warnings.simplefilter("ignore")  # of the pickle's version, before it refuses the file
            return torch.load(path, "cpu", weights_only=True, mmap=zipped and _can_be_mapped(path))
    except Exception as error:  # and so can a damaged pickle
        raise ValueError(_why_not_loaded(error, protocol)) from None


def unloadable_class(error: BaseException) -> str | None:
    """What to tell the user, if `weights_only=True` has refused a class."""
    if not (found := re.search(r"GLOBAL (\S+)", str(error))):
        return None
    if found[1].startswith("numpy.") and not numpy_values.stand_ins():
        return "it holds values of NumPy's, such as its generator's state: pip install numpy"
    return f"it holds a {found[1]}, which weights_only=True does not load; save it without that"


def _why_not_loaded(error: Exception, protocol: int | None) -> str:
    if reason := unloadable_class(error):
        return reason
    if isinstance(error, MemoryError) or "allocate memory" in str(error):
        return "there is not enough memory to load it"
    if protocol not in (None, _DEFAULT_PROTOCOL):
        return (
            f"it was saved with pickle protocol {protocol or '0 or 1'}, which weights_only=True "
            "does not load; save it again with torch.save's default protocol"
        )
    return _DAMAGED


def _can_be_mapped(path: Path) -> bool:
    """torch maps a file by its name, which it takes in UTF-8 only."""
    return os.fsencode(path) == str(path).encode(errors="replace")


def _protocol_of_archive(path: Path) -> int | None:
    """The pickle protocol, or None if torch did not write the archive. Raises if it is damaged."""
    with zipfile.ZipFile(path) as archive:
        # torch does not verify checksums, and what we write would have fresh ones. It can be
        # told to save none, and zipfile then refuses to read any entry.
        if not any(entry.CRC for entry in archive.infolist()):
            return None
        if archive.testzip():
            raise zipfile.BadZipFile
        for name in archive.namelist():
            if name.endswith("/data.pkl"):
                with archive.open(name) as pickled:
                    start = pickled.read(2)
                return start[1] if start.startswith(pickle.PROTO) else 0
    return None


def _protocol_of_legacy_file(path: Path) -> int | None:
    with path.open("rb") as file:
        start = file.read(64)
    protocols = range(pickle.HIGHEST_PROTOCOL + 1)
    return next((x for x in protocols if start.startswith(pickle.dumps(_LEGACY_MAGIC, x))), None)


def scratch_beside(path: Path) -> Path:
    """A new hidden name in the same folder, from which one rename puts a result in place."""
    return path.with_name(f".lowbit-{secrets.token_hex(8)}")


def copy_permissions(source: Path, target: Path) -> None:
    """As `cp` does, it respects the umask. The owner can always write the target."""
    os.umask(umask := os.umask(0o077))
    owners = 0o700 if target.is_dir() else 0o600
    mode = target.stat().st_mode & ~0o777 | source.stat().st_mode & 0o777 & ~umask | owners
    with suppress(OSError):  # some file systems have no permissions
        target.chmod(stat.S_IMODE(mode))


def write(contents: Any, path: Path, source: Path) -> None:
    """Save with torch. See `new_file`."""
    with new_file(path, source) as scratch, scratch.open("wb") as file:
        try:
            torch.save(contents, file)
        except RuntimeError as error:  # torch's word for a full disk
            raise OSError(0, str(error.__context__ or error).partition("\n")[0]) from None


@contextmanager
def new_file(path: Path, source: Path) -> Iterator[Path]:
    """Where to write a file. The path then has all of it, or else what it had. Raises OSError.

    A file that is replaced keeps its permissions, and a new one gets those of `source`.
    """
    path = Path(os.path.realpath(path))
    if path.exists() and not path.is_file():
        raise OSError(0, "it is no ordinary file")
    scratch = scratch_beside(path)
    try:
        scratch.mkdir(0o700)  # it also holds any scratch file of the writer's own
        yield (new := scratch / "new")
        with new.open("r+b") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, new)
        else:
            copy_permissions(source, new)
        new.replace(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
