"""The dynamic tree codes of Dettmers et al. (arXiv 2110.02861), with one scale per block.

A code reads like a float with a movable exponent: a run of zeros for the decade, a marker
bit, then a linear fraction. Decade i = 0..6 has the n levels

    10^(i - 6) * (0.1 + 0.9 * (j + 0.5) / n),  j < n,

with n = 2^i for each sign, or n = 2^(i + 1) unsigned. 0 and 1 complete the table; -1 is absent.
"""

import math
from functools import cache
from itertools import pairwise
from typing import ClassVar

import torch

from lowbit.expr import Expr, Level, fma, lookup, maximum, minimum, where
from lowbit.formats.base import Context, Format, Part, Parts
from lowbit.formats.floats import largest_below
from lowbit.noise import below

_DECADES = 7
_FRACTION_BITS = 16


@cache
def _magnitudes(signed: bool) -> tuple[float, ...]:
    """The levels from 0 to 1. Worked out in fp32, they equal bitsandbytes' to the last bit."""
    found = [0.0]
    for decade in range(_DECADES):
        count = 1 << (decade if signed else decade + 1)
        edges = torch.linspace(0.1, 1, count + 1, dtype=torch.float32, device="cpu")
        found += (edges.unfold(0, 2, 1).mean(1) * 10.0 ** (decade - 6)).tolist()
    return (*found, 1.0)


def levels(signed: bool) -> tuple[float, ...]:
    """The 256 levels in ascending order. A code is a position in this table."""
    positive = _magnitudes(signed)
    return (*(-x for x in positive[-2:0:-1]), *positive) if signed else positive


class _Dynamic(Format):
    """The value is levels[code] * scale, where the scale is the block's largest finite size."""

    signed: ClassVar[bool]

    @property
    def parts(self) -> dict[str, Part]:
        return {"codes": self._codes(signed=False), "scales": Part(torch.float32, Level.BLOCK)}

    def decode(self, parts: Parts, divisor: Parts | None) -> Expr:
        return lookup(levels(self.signed), parts["codes"]) * parts["scales"]

    def _round(self, size: Expr, noise: Expr) -> tuple[Expr, Expr]:
        """The block's scale, and each size's position among the levels from 0 to 1."""
        scale = largest_below(size.bits(), math.inf).from_bits()
        fraction = where(size < math.inf, size / where(scale > 0.0, scale, 1.0), 1.0)
        fixed = _position(fraction, _magnitudes(self.signed)).to_int()
        last = len(_magnitudes(self.signed)) - 1
        return scale, minimum((fixed + below(noise, _FRACTION_BITS)) >> _FRACTION_BITS, last)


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


class SignedDynamic(_Dynamic):
    """Infinity and NaN are stored as zero, and so is a value whose divisor is one of those."""

    family = "dynamic"
    signed = True

    def encode(self, value: Expr, context: Context) -> Parts:
        usable = abs(value) < math.inf
        if context.divisor is not None:
            usable = usable & (context.divisor < math.inf)
        scale, position = self._round(where(usable, abs(value), 0.0), context.noise)
        zero = levels(True).index(0.0)
        code = where(value < 0.0, maximum(zero - position, 0), zero + position)
        return {"codes": code, "scales": scale}


class UnsignedDynamic(_Dynamic):
    """Infinity and NaN are stored as the block's largest value."""

    family = "udynamic"
    signed = False

    def encode(self, value: Expr, context: Context) -> Parts:
        scale, position = self._round(abs(value), context.noise)
        if context.squared:
            # Under a momentum that survived, a second moment of zero gives a step of m / eps.
            position = where(value > 0.0, maximum(position, 1), position)
        return {"codes": position, "scales": scale}
