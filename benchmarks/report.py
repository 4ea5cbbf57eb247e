"""The benchmarks' output. It needs no package, since a GPU machine may have only torch."""

import math
import sys


def print_table(headings, rows):
    """As Markdown, ready for the docs."""
    lines = [[str(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|")


def deviation(values):
    """The sample standard deviation. Unlike the library's, it takes a diverged run's infinity."""
    mean = sum(values) / len(values)
    return math.sqrt(sum((value - mean) ** 2 for value in values) / max(len(values) - 1, 1))


def mean_and_deviation(values, digits, sign=""):
    mean = f"{sum(values) / len(values):{sign}.{digits}f}"
    return f"{mean} ± {deviation(values):.{digits}f}" if len(values) > 1 else mean


def finish(checks):
    """Print each (text, met) pair, and exit with 1 if a target was missed."""
    for text, met in checks:
        print(f"{'met   ' if met else 'MISSED'} {text}")
    sys.exit(0 if all(met for _, met in checks) else 1)
