"""Squared slots: the root, on a logarithmic grid that spans the block's own range.

Float bit patterns serve as the logarithm, so the grid is "every 2**shift-th fp32 value" from
a base up. Each block takes the finest such grid that covers it. These grids are nested: when
a block's range moves, its values stay on the grid, and only a real change is ever rounded.
A grid stretched between the exact extremes would round every value again at every step, and
a slot with a memory of a thousand steps would add those errors up.

The coarsest grid covers all of fp32, so no outlier can push its neighbours out of range.
"""

import math

import torch

from lowbit.formats.base import Context, Format, Part, Parts
from lowbit.formats.floats import MANTISSA_BITS, largest_below, pattern, smallest_from
from lowbit.ir.expr import Expr, Level, Operand, clamp, maximum, minimum, where
from lowbit.ir.noise import below

# Roots between these two have a square that is a normal fp32 value.
_SMALLEST, _LARGEST = 2.0**-63, 2.0**63
# A root under this share of eps is stored as zero, so that dead values stop widening the
# grid. It is a step's inflow that must clear it: at beta2 = 0.999, a gradient of eps / 64.
_FLOOR = 2.0**-11
_BASE_SHIFT = MANTISSA_BITS - 3  # bases are eighths of an octave


class Log(Format):
    """Code 0 is zero. Code c is the root with the pattern base + ((c - 1) << shift).

    A block's grid is an int16: the base in eighths of an octave above 2**-63, then five bits
    of shift. An overflowed or NaN value is stored as the block's largest.
    """

    family = "log"

    @property
    def parts(self) -> dict[str, Part]:
        return {"codes": self._codes(signed=False), "grids": Part(torch.int16, Level.BLOCK)}

    def decode(self, parts: Parts, root: Expr | None = None) -> Expr:
        return self.root(parts) * self.root(parts)

    def root(self, parts: Parts) -> Expr:
        code = self._unsigned(parts["codes"])
        shift = parts["grids"] & 31
        base = ((parts["grids"] >> 5) << _BASE_SHIFT) + pattern(_SMALLEST)
        return where(code.equals(0), 0, (code << shift) + (base - (1 << shift))).from_bits()

    def encode(self, value: Expr, context: Context) -> Parts:
        root = value.sqrt()
        # The base is never above a value that reaches the floor, so none can round to zero.
        floor = clamp(context.eps * _FLOOR, _SMALLEST, _LARGEST).bits() & -(1 << MANTISSA_BITS)
        high = maximum(largest_below(root.bits(), _LARGEST), floor)
        low = clamp(smallest_from(root.bits(), floor), floor, high) & -(1 << _BASE_SHIFT)
        # Of 2**bits - 2 intervals, aligning the base may waste one.
        interval = (high - low).to_float() * (1.0001 / (2**self.bits - 3))
        shift = maximum((interval.bits() >> MANTISSA_BITS) - 126, 1)
        base = (low >> shift) << shift
        finite = where(root < high.from_bits(), root, high.from_bits()).bits()
        code = (finite + ((1 << shift) - base) + below(context.noise, shift)) >> shift
        last: Operand = 2**self.bits - 1
        if self._widest_shift > MANTISSA_BITS:  # the level above `high` may then have no square
            last = minimum(last, ((pattern(_LARGEST) - base) >> shift) + 1)
        code = clamp(code, 0, last)
        return {
            "codes": self._stored(code),
            "grids": (((base - pattern(_SMALLEST)) >> _BASE_SHIFT) << 5) | shift,
        }

    def is_intact(self, part: str, tensor: torch.Tensor) -> bool:
        return part != "grids" or bool(((tensor >= 0) & (tensor & 31 <= self._widest_shift)).all())

    @property
    def _widest_shift(self) -> int:
        """That of a grid over all 126 octaves."""
        return MANTISSA_BITS + math.ceil(math.log2(126 / (2**self.bits - 3)))
