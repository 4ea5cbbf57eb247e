"""The text that `lowbit compare` trains on."""

import codecs
from pathlib import Path

from lowbit.cli.errors import UserError

_SHORTEST = 2000  # bytes: a tenth of it must still fill a few held-out windows
_LONGEST = 1 << 26  # more than a run reads, so the rest of a huge file can stay on disk

_MARKS = {  # UTF-32's first, because its little-endian mark starts with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def built_in_text() -> bytes:
    """The language reference that Python's `help()` shows."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise UserError("this Python has no pydoc_data; give a file with --text") from None
    return "\n".join(topics.values()).encode()


def read_text(path: Path) -> bytes:
    """The file's bytes with Unix line ends. The model reads bytes, so any encoding will do."""
    try:
        with path.open("rb") as file:
            data = file.read(_LONGEST)
    except OSError as error:
        raise UserError(f"cannot read {str(path)!r}: {error.strerror}") from None
    if encoding := next((name for mark, name in _MARKS.items() if data.startswith(mark)), None):
        data = data.decode(encoding, errors="replace").encode()
    data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if not data.strip():
        raise UserError(f"{str(path)!r} is empty; give a file with text to train on")
    if len(data) < _SHORTEST:
        raise UserError(
            f"{str(path)!r} is too short: it has {len(data)} bytes of text, "
            f"and training needs at least {_SHORTEST}"
        )
    return data
