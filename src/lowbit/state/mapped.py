"""Large tensors in mapped temporary files, whose pages the system can drop and read again."""

import math
import mmap
import os
import shutil
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

#: A tensor of fewer bytes is not worth a file.
SMALLEST = 2**20
#: Elements in a piece. Larger ones leave holes in the C library's heap, which add up over a model.
PIECE = 2**18
_CHUNK = 2**18  # bytes that are written at once
_LEFT_FREE = 2**30  # bytes on the disk, for other programs


def tensor_of(pieces: Iterable[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A plain tensor on the host, with the elements of these pieces one after the other.

    Its file has no name, and goes when the tensor does.
    """
    count = math.prod(shape)
    size = count * dtype.itemsize
    if size < SMALLEST or (folder := _folder_for(size)) is None:
        values, start = torch.empty(count, dtype=dtype, device="cpu"), 0
        for piece in pieces:
            values[start : start + piece.numel()] = piece.flatten()
            start += piece.numel()
        return values.view(*shape).detach()
    # Writing through the map would turn a full disk into SIGBUS, where this raises OSError.
    with tempfile.NamedTemporaryFile(prefix=".lowbit-", dir=folder) as file:
        buffer = bytearray(_CHUNK)
        window = torch.frombuffer(buffer, dtype=torch.uint8)
        for piece in pieces:
            for chunk in piece.contiguous().view(-1).view(torch.uint8).split(_CHUNK):
                window[: len(chunk)] = chunk
                file.write(memoryview(buffer)[: len(chunk)])
        file.flush()
        return _mapped(file, count, dtype).view(*shape).detach()


def pieces_of(values: Tensor) -> Iterator[Tensor]:
    """Views that cover it in order, whatever its strides, so that none needs a large copy."""
    if values.numel() <= PIECE:
        yield values
    elif (count := PIECE // values[0].numel()) > 0:
        yield from values.split(count)
    else:
        for part in values:
            yield from pieces_of(part)


def _mapped(file: IO[bytes], count: int, dtype: torch.dtype) -> Tensor:
    if sys.platform == "win32":  # where torch cannot open a file that is to be deleted
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=dtype)
    # Python's map would keep a descriptor open, and a process may have only about a thousand.
    return torch.from_file(file.name, shared=False, size=count, dtype=dtype, device="cpu")


def _folder_for(size: int) -> str | None:
    """The first usual place that is on a disk with room."""
    for folder in (tempfile.gettempdir(), "/var/tmp", os.curdir):
        with suppress(OSError):
            has_room = shutil.disk_usage(folder).free > size + _LEFT_FREE
            if has_room and os.access(folder, os.W_OK) and not _is_in_memory(folder):
                return folder
    warnings.warn(
        "no temporary folder is on a disk with room for the floats of 8-bit weights, so they are "
        "held in memory; set TMPDIR to one that is",
        stacklevel=1,
    )
    return None


def _is_in_memory(folder: str) -> bool:
    mounts = Path("/proc/self/mountinfo")
    if sys.platform != "linux" or not mounts.exists():
        return False
    device = os.stat(folder).st_dev
    number = f"{os.major(device)}:{os.minor(device)}".encode()
    lines = (x for x in mounts.read_bytes().splitlines() if x.split()[2] == number)
    return any(x.partition(b" - ")[2].startswith((b"tmpfs", b"ramfs")) for x in lines)
