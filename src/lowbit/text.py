"""Plain tables for reports."""

from collections.abc import Collection, Iterable, Sequence


def printable(value: object) -> str:
    """A user's name stays text: it cannot start a line, or send the terminal a command."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], left: Collection[int] = (0,)
) -> str:
    """Columns are aligned to the right, apart from those at the positions in `left`."""
    lines = [list(map(printable, row)) for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    aligns = [str.ljust if i in left else str.rjust for i in range(len(widths))]
    return "\n".join(
        "  ".join(
            align(cell, n) for align, cell, n in zip(aligns, line, widths, strict=True)
        ).rstrip()
        for line in lines
    )


def size(count: int) -> str:
    """
    >>> size(999), size(1_234_567)
    ('999 B', '1.23 MB')
    """
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.2f} {' kMGT'[power]}B" if power else f"{count} B"
