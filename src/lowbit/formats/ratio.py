"""A slot that is divided by the root of another: store that ratio, on a linear grid.

The ratio is the update, so it is the thing whose error matters, and it has the same spread
all over a block however much the gradients differ. Rounding the two slots apart can make it
explode.
"""

import torch

from lowbit.expr import Expr, Level, clamp, maximum, where
from lowbit.formats.base import Context, Format, Part, Parts
from lowbit.formats.floats import bfloat16_above, largest_below, pattern
from lowbit.formats.log import Log
from lowbit.noise import NOISE_BITS

# Between these, a scale and its reciprocal stay normal numbers through every step below.
_SMALLEST, _LARGEST = 2.0**-96, 2.0**96


class Ratio(Format):
    """The value is code / top * scale * unit, where the unit comes from the divisor's `Log`.

    An overflowed or NaN ratio is stored as zero.
    """

    family = "ratio"

    @property
    def parts(self) -> dict[str, Part]:
        return {"codes": self._codes(signed=True), "scales": Part(torch.bfloat16, Level.BLOCK)}

    @property
    def divisor_format(self) -> Log:
        return Log(self.bits, self.block_size)

    @property
    def _top(self) -> int:
        return (1 << (self.bits - 1)) - 1

    def decode(self, parts: Parts, divisor: Parts | None) -> Expr:
        assert divisor is not None
        ratio = parts["codes"].to_float() * (parts["scales"] * (1 / self._top))
        return ratio * self.divisor_format.stored_unit(divisor)

    def encode(self, value: Expr, context: Context) -> Parts:
        assert context.divisor is not None
        ratio = value / self.divisor_format.unit(context.divisor, context)
        largest = largest_below(abs(ratio).bits(), _LARGEST)
        scale = bfloat16_above(maximum(largest, pattern(_SMALLEST)))
        fraction = min(NOISE_BITS, 30 - self.bits)  # fixed point, with room for the noise
        finite = where(abs(ratio) < _LARGEST, ratio, 0.0)
        fixed = (finite * (float(self._top << fraction) / scale)).to_int()
        code = (fixed + (context.noise >> (NOISE_BITS - fraction))) >> fraction
        return {"codes": clamp(code, -self._top - 1, self._top), "scales": scale}
