"""Reading and writing whole checkpoint files."""

import os
import secrets
import shutil
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch


def read(path: Path) -> Any:
    """With `weights_only`, so that no file runs code. Raises OSError, or ValueError if unfit."""
    path.open("rb").close()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of the pickle's version, before it refuses the file
            if zipped := zipfile.is_zipfile(path):
                _check_sums(path)
            return torch.load(path, "cpu", weights_only=True, mmap=zipped)
    except Exception as error:  # a damaged pickle can fail in any way at all
        if "GLOBAL" in str(error):
            raise ValueError("it holds objects that weights_only=True does not load") from None
        raise ValueError("it is cut short or damaged, or is no file of torch.save") from None


def _check_sums(path: Path) -> None:
    """torch does not, and what we write would have fresh ones. It can be told to save none."""
    with zipfile.ZipFile(path) as archive:
        if any(entry.CRC for entry in archive.infolist()) and archive.testzip():
            raise zipfile.BadZipFile


def write(contents: Any, path: Path) -> None:
    """The path then has all of it, or else what it had. Raises OSError."""
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise OSError(0, "it is no ordinary file")
    scratch = path.with_name(f".lowbit-{secrets.token_hex(8)}")
    try:
        with scratch.open("xb") as file:
            if path.exists():
                shutil.copymode(path, scratch)
            try:
                torch.save(contents, file)
            except RuntimeError as error:  # torch's word for a full disk
                raise OSError(0, str(error.__context__ or error).partition("\n")[0]) from None
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
