"""Evenly spaced signed levels under a bfloat16 scale: the format with the least arithmetic."""

from dataclasses import dataclass

import torch

from lowbit.formats.base import Context, Format, Part, Parts
from lowbit.formats.floats import bfloat16_above, largest_below, pattern
from lowbit.ir.expr import Expr, Level, clamp, maximum
from lowbit.ir.noise import below

# Between these, a scale and its reciprocal stay normal numbers through every step below.
SMALLEST_SCALE, LARGEST_SCALE = 2.0**-96, 2.0**96


@dataclass(frozen=True)
class Uniform(Format):
    """The value is code / top * scale.

    It is for updates. One that is not finite has made its weight so too: it gets any code, and
    no say in the scale. A `steady` scale moves in quarters of an octave, and so rarely: each
    move rounds the whole block again.
    """

    steady: bool = False

    family = "uniform"

    @property
    def parts(self) -> dict[str, Part]:
        return {"codes": self._codes(signed=True), "scales": Part(torch.bfloat16, Level.BLOCK)}

    def decode(self, parts: Parts, root: Expr | None = None) -> Expr:
        return parts["codes"].to_float() * (parts["scales"] * (1 / self._top))

    def encode(self, value: Expr, context: Context) -> Parts:
        largest = largest_below(abs(value).bits(), LARGEST_SCALE)
        scale = bfloat16_above(maximum(largest, pattern(SMALLEST_SCALE)), 2 if self.steady else 7)
        codes = clamp(self._rounded(scale, value, context.noise), -self._top - 1, self._top)
        return {"codes": codes, "scales": scale}

    def _rounded(self, scale: Expr, value: Expr, noise: Expr) -> Expr:
        """The value in steps of that scale's grid. It may lie beyond the codes' range."""
        fraction = min(16, 30 - self.bits)  # fixed point, with room for the noise
        fixed = (value * (float(self._top << fraction) / scale)).to_int()
        return (fixed + below(noise, fraction)) >> fraction
