"""Squared slots: the root, on a logarithmic grid that spans the block's own range.

Float bit patterns serve as the logarithm, so the grid is "every 2**shift-th fp32 value" from
a base up. Each block takes the finest such grid that covers it. These grids are nested: when
a block's range moves, its values stay on the grid, and only a real change is ever rounded.
A grid stretched between the exact extremes would round every value again at every step, and
a slot with a memory of a thousand steps would add those errors up.

The coarsest grid covers all of fp32, so no outlier can push its neighbours out of range.
"""

import torch

from lowbit.expr import Expr, Level, clamp, maximum, minimum, where
from lowbit.formats.base import Context, Format, Part, Parts
from lowbit.formats.floats import MANTISSA_BITS, TOP_HALF, largest_below, pattern, smallest_from
from lowbit.noise import below

# Roots between these two have a square that is a normal fp32 value.
_SMALLEST, _LARGEST = 2.0**-63, 2.0**63


class Log(Format):
    """Code 0 is zero, for roots under the floor. Code c is the pattern base + ((c - 1) << shift).

    A block's grid is one int32: the top half of `base`, the floor's exponent, then `shift`.
    An overflowed or NaN value is stored as the block's largest.
    """

    family = "log"

    @property
    def parts(self) -> dict[str, Part]:
        return {"codes": self._codes(signed=False), "grids": Part(torch.int32, Level.BLOCK)}

    def decode(self, parts: Parts, divisor: Parts | None) -> Expr:
        root = self._root(parts)
        return root * root

    def encode(self, value: Expr, context: Context) -> Parts:
        floor = _power_of_two(context.floor)
        root = value.sqrt().bits()
        high = maximum(largest_below(root, _LARGEST), floor)
        low = clamp(smallest_from(root, floor), floor, high) & TOP_HALF
        # Of 2**bits - 2 intervals, aligning the base may waste one.
        interval = (high - low).to_float() * (1.0001 / (2**self.bits - 3))
        shift = maximum((interval.bits() >> MANTISSA_BITS) - 126, 0)
        first = low >> shift
        code = (root + below(context.noise, shift)).logical_shift(shift) - (first - 1)
        last = ((high + (1 << shift) - 1) >> shift) - (first - 1)
        return {
            "codes": self._narrow(minimum(maximum(code, 0), last)),
            "grids": (first << shift) | (floor >> (MANTISSA_BITS - 8)) | shift,
        }

    def stored_unit(self, parts: Parts) -> Expr:
        """The decoded root, raised to the floor: never zero, so that it can divide."""
        floor = (parts["grids"] & 0xFF00) << (MANTISSA_BITS - 8)
        return maximum(floor.from_bits(), self._root(parts))

    def unit(self, value: Expr, context: Context) -> Expr:
        """What `stored_unit` will return on average, once `value` is encoded."""
        return maximum(_power_of_two(context.floor).from_bits(), value.sqrt())

    def is_intact(self, part: str, tensor: torch.Tensor) -> bool:
        if part != "grids":
            return True
        in_range = (tensor >= 0) & (tensor >> 16 <= pattern(_LARGEST) >> 16)
        return bool((in_range & (tensor & 0xFF <= MANTISSA_BITS)).all())

    def _narrow(self, code: Expr) -> Expr:
        """16-bit codes are stored as the int16 with the same bits."""
        return (code << 16) >> 16 if self.bits == 16 else code

    def _root(self, parts: Parts) -> Expr:
        code, grid = parts["codes"] & (2**self.bits - 1), parts["grids"]
        shift = grid & 31
        root = (code << shift) + ((grid & TOP_HALF) - (1 << shift))
        return where(code.equals(0), 0.0, root.from_bits())


def _power_of_two(floor: Expr) -> Expr:
    """The floor as a pattern that lies on every grid."""
    return clamp(floor, _SMALLEST, _LARGEST / 2).bits() & (0xFF << MANTISSA_BITS)
