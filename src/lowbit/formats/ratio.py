"""A slot that is divided by the root of another: store that ratio, on a linear grid.

The ratio is the update, so it is the thing whose error matters, and it has the same spread
all over a block however much the gradients differ. Rounding the two slots apart can make it
explode.
"""

import torch

from lowbit.expr import Expr, Level, clamp, maximum
from lowbit.formats.base import Context, Format, Part, Parts
from lowbit.formats.floats import TOP_HALF, bfloat16_above, largest_below, pattern
from lowbit.formats.log import Log
from lowbit.noise import below

# Between these, a scale and its reciprocal stay normal numbers through every step below.
_SMALLEST, _LARGEST = 2.0**-96, 2.0**96


class Ratio(Format):
    """The value is code / top * scale * (root + eps), with the root of the divisor's `Log`.

    Each block holds the eps it was divided by, so the state needs nothing else to decode. A
    rule that divides by the same root + eps shares that division with this format. A ratio
    that is not finite has made its weight so too: it gets any code, and no say in the scale.
    """

    family = "ratio"

    @property
    def parts(self) -> dict[str, Part]:
        per_block = Part(torch.bfloat16, Level.BLOCK)
        return {"codes": self._codes(signed=True), "scales": per_block, "eps": per_block}

    def rounded_eps(self, eps: Expr) -> Expr:
        return ((eps.bits() + 0x8000) & TOP_HALF).from_bits()

    def decode(self, parts: Parts, divisor: Parts | None) -> Expr:
        assert divisor is not None
        ratio = parts["codes"].to_float() * (parts["scales"] * (1 / self._top))
        return ratio * (Log(self.bits, self.block_size).root(divisor) + parts["eps"])

    def encode(self, value: Expr, context: Context) -> Parts:
        assert context.divisor is not None
        ratio = value / (context.divisor.sqrt() + context.eps)
        largest = largest_below(abs(ratio).bits(), _LARGEST)
        scale = bfloat16_above(maximum(largest, pattern(_SMALLEST)))
        fraction = min(16, 30 - self.bits)  # fixed point, with room for the noise
        fixed = (ratio * (float(self._top << fraction) / scale)).to_int()
        code = (fixed + below(context.noise, fraction)) >> fraction
        code = clamp(code, -self._top - 1, self._top)
        return {"codes": code, "scales": scale, "eps": context.eps}
