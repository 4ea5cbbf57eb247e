"""Two bits for a momentum: four evenly spaced levels, none of which is zero."""

import torch

from lowbit.formats.base import Context, Format, Part, Parts
from lowbit.formats.floats import bfloat16_above, largest_below, pattern
from lowbit.ir.expr import Expr, Level, block_sum, maximum, minimum, where

# Between these, a scale and its reciprocal stay normal numbers through every step below.
_SMALLEST, _LARGEST = 2.0**-96, 2.0**96
# Values above this share of the block's largest get an outer level. For 128 normal values that is
# about one standard deviation, which has the least error.
_OUTER = 0.4
_UNITS = float(1 << 14)  # in the largest value. Sums of ints are exact in any order.


class FourLevels(Format):
    """The value is (code - 1.5) * scale, with the scale that has the least squared error.

    It always rounds to nearest, and what it loses has to be compensated. Stochastic rounding on
    so few levels would add more noise in each step than the momentum's decay removes.
    """

    family = "levels"

    @property
    def parts(self) -> dict[str, Part]:
        return {"codes": self._codes(signed=False), "scales": Part(torch.bfloat16, Level.BLOCK)}

    def decode(self, parts: Parts, root: Expr | None = None) -> Expr:
        return (parts["codes"].to_float() - 1.5) * parts["scales"]

    def encode(self, value: Expr, context: Context) -> Parts:
        largest = largest_below(abs(value).bits(), _LARGEST)
        largest = maximum(largest, pattern(_SMALLEST)).from_bits()
        size = where(abs(value) < _LARGEST, abs(value), 0.0)
        units = minimum((size * (_UNITS / largest)).to_int(), int(_UNITS))
        is_outer = units > int(_OUTER * _UNITS)
        # In halves of the scale, the levels' sizes are 1 and 3.
        products = block_sum(where(is_outer, 3 * units, units)).to_float()
        squares = block_sum(where(is_outer, 9, 1)).to_float()
        scale = products / maximum(squares, 1.0) * (largest * (2 / _UNITS))
        return {
            "codes": where(value < 0.0, where(is_outer, 0, 1), where(is_outer, 3, 2)),
            "scales": bfloat16_above(scale.bits()),
        }
