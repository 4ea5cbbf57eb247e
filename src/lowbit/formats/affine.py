"""Evenly spaced levels from the block's smallest value to its largest."""

import torch

from lowbit.formats.base import Context, Format, Part, Parts
from lowbit.formats.floats import LARGEST, bfloat16_above, pattern
from lowbit.ir.expr import Expr, Level, block_max, block_min, clamp, fma, maximum, minimum, where
from lowbit.ir.noise import round_down

_FINEST = 2.0**-126


class Affine(Format):
    """The value is low + code * step.

    Where a block has both signs, `low` is a whole number of steps, so that zero is a level.
    Otherwise a weight with no gradient would get a momentum. A step has the digits of a
    bfloat16, which makes every multiple of it exact.

    Infinity and NaN are stored as zero, or in a squared slot as the block's largest value.
    """

    family = "affine"

    @property
    def parts(self) -> dict[str, Part]:
        return {
            "codes": self._codes(signed=False),
            "lows": Part(torch.float32, Level.BLOCK),
            "steps": Part(torch.bfloat16, Level.BLOCK),
        }

    def decode(self, parts: Parts, root: Expr | None = None) -> Expr:
        return fma(self._unsigned(parts["codes"]).to_float(), parts["steps"], parts["lows"])

    def encode(self, value: Expr, context: Context) -> Parts:
        last = 2**self.bits - 1
        usable = context.is_usable(value) & (abs(value) < LARGEST)
        finite = where(usable, value, 0.0)
        low, high = (_flip(f(_flip(finite.bits()))).from_bits() for f in (block_min, block_max))
        if context.squared:
            # No positive second moment is stored as less than about a step. The momentum's
            # rounding error, divided by a far smaller one, would be a huge update.
            low = where(low > 0.0, maximum(low, high * (1 / last)), 0.0)
            finite = where(usable, finite, high)
        both_signs = (low < 0.0) & (high >= 0.0)  # moving `low` then takes up to one step
        step = (high - low) / where(both_signs, last - 1.0, float(last))
        step = bfloat16_above(maximum(step.bits(), pattern(_FINEST)))
        zero = minimum(last - (last - -low / step).to_int(), last).to_float()  # rounded up
        low = where(both_signs, -zero * step, low)
        position = clamp((finite - low) / step, 0.0, float(last))
        code = round_down(position, context.noise, self.bits)
        if context.squared:
            code = where((finite > 0.0) & low.equals(0.0), maximum(code, 1), code)
        return {"codes": self._stored(code), "lows": low, "steps": step}

    def is_intact(self, part: str, tensor: torch.Tensor) -> bool:
        return super().is_intact(part, tensor.abs() if part == "lows" else tensor)


def _flip(patterns: Expr) -> Expr:
    """To ints that order as the floats of either sign do, and back."""
    return patterns ^ (patterns >> 31).logical_shift(1)
