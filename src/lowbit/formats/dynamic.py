"""The dynamic tree codes of Dettmers et al. (arXiv 2110.02861), with one scale per block.

A code reads like a float with a movable exponent: a run of zeros for the decade, a marker
bit, then a linear fraction. Of d = bits - 1 decades, number i has the n levels

    10^(i + 1 - d) * (0.1 + 0.9 * (j + 0.5) / n),  j < n,

with n = 2^i for each sign, or n = 2^(i + 1) unsigned. 0 and 1 complete the table; -1 is absent.
"""

import math
from functools import cache
from itertools import pairwise

import torch

from lowbit.formats.scaled import Scaled
from lowbit.ir.expr import Expr, fma, lookup, maximum, minimum, where
from lowbit.ir.noise import below

_FRACTION_BITS = 16


@cache
def _magnitudes(signed: bool, bits: int) -> tuple[float, ...]:
    """The levels from 0 to 1. Worked out in fp32, they equal bitsandbytes' to the last bit."""
    found = [0.0]
    for decade in range(bits - 1):
        count = 1 << (decade if signed else decade + 1)
        edges = torch.linspace(0.1, 1, count + 1, dtype=torch.float32, device="cpu")
        found += (edges.unfold(0, 2, 1).mean(1) * 10.0 ** (decade + 2 - bits)).tolist()
    return (*found, 1.0)


def levels(signed: bool, bits: int) -> tuple[float, ...]:
    """The 2**bits levels in ascending order."""
    positive = _magnitudes(signed, bits)
    return (*(-x for x in positive[-2:0:-1]), *positive) if signed else positive


class Dynamic(Scaled):
    """A code is a position in `levels`."""

    family = "dynamic"

    def level(self, code: Expr) -> Expr:
        return lookup(levels(self.signed, self.bits), code)

    def code(self, size: Expr, negative: Expr, noise: Expr) -> Expr:
        table = _magnitudes(self.signed, self.bits)
        fixed = _position(size, table).to_int() + below(noise, _FRACTION_BITS)
        position = minimum(fixed >> _FRACTION_BITS, len(table) - 1)
        if not self.signed:
            return position
        return where(negative, maximum(self._top - position, 0), self._top + position)


def _position(x: Expr, table: tuple[float, ...]) -> Expr:
    """Invert the table, interpolating between levels, in fixed point and without a search.

    Levels are evenly spaced in runs, each wider than the one before, so the inverse is the
    least of those runs' lines. Only the last gap, up to 1, is narrower again.
    """
    gaps = [b - a for a, b in pairwise(table)]
    bends = [k for k in range(1, len(gaps)) if not math.isclose(gaps[k], gaps[k - 1], rel_tol=0.01)]
    lines = []
    for first, last in pairwise([0, *bends, len(gaps)]):
        slope = (last - first) / (table[last] - table[first])
        offset = first - slope * table[first]
        lines.append(fma(x, slope * 2**_FRACTION_BITS, offset * 2**_FRACTION_BITS))
    return maximum(_least(lines[:-1]), lines[-1])


def _least(values: list[Expr]) -> Expr:
    """As a tree, whose branches the processor can work on side by side."""
    half = len(values) // 2
    return minimum(_least(values[:half]), _least(values[half:])) if half else values[0]
