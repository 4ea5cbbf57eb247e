"""Plain tables for reports, and settings that users give as text."""

import ast
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any


def printable(value: object) -> str:
    """A user's name stays text: it cannot start a line, or send the terminal a command."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def summarised(by_name: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each distinct value, after the first name that has it and a count of the others."""
    examples = {value: name for name, value in reversed(list(by_name.items()))}
    for value, count in Counter(by_name.values()).items():
        yield printable(examples[value]) + f" and {count - 1} more" * (count > 1), value


def settings(assignments: Iterable[str]) -> dict[str, Any]:
    """Each value is a Python literal, or else a word. Raises ValueError without a "=".

    >>> settings(["bits=4", "scheme = dynamic", "offload=True"])
    {'bits': 4, 'scheme': 'dynamic', 'offload': True}
    """
    found = {}
    for assignment in assignments:
        name, equals, value = map(str.strip, assignment.partition("="))
        if not equals:
            raise ValueError(f"a setting is NAME=VALUE, not {assignment!r}")
        try:
            found[name] = ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
        except (ValueError, SyntaxError, TypeError):
            found[name] = value
    return found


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
