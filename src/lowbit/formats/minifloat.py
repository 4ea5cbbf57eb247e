"""A signed slot with no divisor: a tiny float whose exponent width each block chooses.

With no exponent bits the grid is linear, which has the least error for an ordinary block. A
block takes more of them only when its finest step would be too coarse for a typical value
that still gets a gradient. So the neighbours of an outlier keep their momentum, while values
that are merely decaying widen nothing, and reach zero.
"""

import math

import torch

from lowbit.formats.base import Context, Format, Part, Parts
from lowbit.formats.floats import (
    LARGEST,
    MANTISSA_BITS,
    bfloat16_above,
    pattern,
    with_sign_of,
)
from lowbit.ir.expr import Expr, Level, block_max, block_sum, const, fma, maximum, minimum, where
from lowbit.ir.noise import below

_SMALLEST = 2.0**-120
_ONE = pattern(1.0)
# Seven levels cannot reach from an outlier to its neighbours. Under this share of the finest
# one a value is dropped, since rounding it up, however rarely, would be a huge step.
_FAINTEST = 1 / 32


class Minifloat(Format):
    """The value is sign(code) * level(|code|) / level(top) * scale.

    With x the float of pattern 1.0 + (|code| << shift), the level is min(x - 1, x / 2): linear
    near zero like a float's subnormals, logarithmic above. Infinity and NaN are stored as zero.
    """

    family = "minifloat"

    @property
    def parts(self) -> dict[str, Part]:
        return {
            "codes": self._codes(signed=True),
            "scales": Part(torch.bfloat16, Level.BLOCK),
            "exponent_bits": Part(torch.uint8, Level.BLOCK),
        }

    def decode(self, parts: Parts, root: Expr | None = None) -> Expr:
        code, shift = parts["codes"], self._shift(parts["exponent_bits"] & 7)
        fraction = _twice_level(abs(code), shift) * (2.0 / _twice_level(self._top, shift))
        return with_sign_of(code, fraction * (parts["scales"] * 0.5))

    def encode(self, value: Expr, context: Context) -> Parts:
        size = where(abs(value) < LARGEST, abs(value), 0.0)
        largest = maximum(block_max(size.bits()), pattern(_SMALLEST))
        scale = bfloat16_above(largest)
        exponent_bits = self._exponent_bits(largest, size, dead=context.grad.equals(0.0))
        shift = self._shift(exponent_bits)
        level = size * (1.0 / scale) * (_twice_level(self._top, shift) * 0.5)
        if self.bits == 4:
            widest = exponent_bits.equals(self._most_exponent_bits)
            level = where(widest & (level < _FAINTEST), 0.0, level)
        x = level + maximum(level, 1.0)
        code = minimum((x.bits() - _ONE + below(context.noise, shift)) >> shift, self._top)
        return {
            "codes": where(value < 0.0, -code, code),
            "scales": scale,
            "exponent_bits": exponent_bits,
        }

    @property
    def takes_even_noise(self) -> bool:
        """With seven levels, many values lie far under the first."""
        return self.bits > 4

    def is_intact(self, part: str, tensor: torch.Tensor) -> bool:
        if part == "exponent_bits":
            return bool((tensor <= self._most_exponent_bits).all())
        if part == "codes" and tensor.numel():  # the lowest has no level
            halves = (tensor, tensor << 4) if self.bits == 4 else (tensor,)
            shift = 4 * (self.bits == 4)
            return all(int(half.min()) >> shift >= -self._top for half in halves)
        return super().is_intact(part, tensor)

    @property
    def _margin(self) -> float:
        """Octaves from the finest step up to a typical value. Seven levels have none to spare."""
        return -1.0 if self.bits == 4 else 3.0

    @property
    def _most_exponent_bits(self) -> int:
        """One octave per code at most: coarser levels would not be rounded without bias."""
        return min(self.bits - 1, 7)

    def _shift(self, exponent_bits: Expr) -> Expr:
        return exponent_bits + (MANTISSA_BITS - (self.bits - 1))

    def _exponent_bits(self, largest: Expr, size: Expr, dead: Expr) -> Expr:
        """The fewest that reach from the largest value to the geometric mean of the live ones."""
        exponent = where(dead, 0, size.bits() >> MANTISSA_BITS)
        count = block_sum(where(dead, 0, 1))
        typical = block_sum(exponent).to_float() / maximum(count, 1).to_float()
        spread = (largest >> MANTISSA_BITS).to_float() - typical
        needed = where(count > 0, spread + self._margin, 0.0)
        chosen = const(0)  # 0 and 1 are both linear
        for bits in range(1, self._most_exponent_bits):
            octaves = (2**bits - 2) + (self.bits - 1 - bits)  # from the top to the finest step
            chosen = where(needed > float(octaves), bits + 1, chosen)
        return chosen


class GradientMinifloat(Minifloat):
    """For gradients. The spare lowest code stands for infinity and NaN, and decodes to NaN.

    It reaches further down, since a rule may divide a small gradient by its own size.
    """

    family = "gradient"

    def decode(self, parts: Parts, root: Expr | None = None) -> Expr:
        return where(parts["codes"] < -self._top, math.nan, super().decode(parts))

    def encode(self, value: Expr, context: Context) -> Parts:
        parts = super().encode(value, context)
        return {**parts, "codes": where(abs(value) < LARGEST, parts["codes"], -self._top - 1)}

    @property
    def _margin(self) -> float:
        return 7.0


def _twice_level(code: Expr | int, shift: Expr) -> Expr:
    """Doubled, it takes one instruction less."""
    x = ((code << shift) + _ONE).from_bits()
    return minimum(fma(x, 2.0, -2.0), x)
