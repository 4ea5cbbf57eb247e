"""The dynamic tree codes of Dettmers et al. (arXiv 2110.02861), with one scale per block.

A code reads like a float with a movable exponent: a run of zeros for the decade, a marker
bit, then a linear fraction. Decade i = 0..6 has the n levels

    10^(i - 6) * (0.1 + 0.9 * (j + 0.5) / n),  j < n,

with n = 2^i for each sign, or n = 2^(i + 1) unsigned. 0 and 1 complete the table; -1 is absent.
"""

import math
from functools import cache, reduce
from itertools import pairwise
from typing import ClassVar

import torch

from lowbit.expr import Expr, Level, fma, lookup, maximum, minimum, where
from lowbit.formats.base import Context, Format, Part, Parts
from lowbit.formats.floats import largest_below
from lowbit.noise import NEAREST, NOISE_BITS

_DECADES = 7


def _levels_in(decade: int, signed: bool) -> int:
    return 1 << (decade if signed else decade + 1)


@cache
def _magnitudes(signed: bool) -> tuple[float, ...]:
    """The levels from 0 to 1. Worked out in fp32, they equal bitsandbytes' to the last bit."""
    found = [0.0]
    for decade in range(_DECADES):
        count = _levels_in(decade, signed)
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
        lower = self._position(fraction).to_int()
        table = _magnitudes(self.signed)
        if noise is NEAREST:
            threshold = lookup([(a + b) / 2 for a, b in pairwise(table)], lower)
        else:
            gap = lookup([b - a for a, b in pairwise(table)], lower)
            threshold = fma(gap, (noise.to_float() + 0.5) * 2.0**-NOISE_BITS, lookup(table, lower))
        return scale, where(fraction > threshold, lower + 1, lower)

    def _position(self, fraction: Expr) -> Expr:
        """A rising function that is k at level k, in place of a search through the table.

        It is linear within a decade and flatter in each next one, so it is the least of 7 lines.
        """
        lines, first = [], 1
        for decade in range(_DECADES):
            count = _levels_in(decade, self.signed)
            slope = count / (0.9 * 10.0 ** (decade - 6))
            lines.append(fma(fraction, slope, first - 0.5 - count / 9))
            first += count
        return reduce(minimum, lines)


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
