"""A trainable weight in one byte: `Uniform` codes, under a scale that moves only when it must.

Each move of a scale rounds the whole block again, which adds noise that no gradient asked for.
"""

import math
from dataclasses import dataclass

from lowbit.formats.base import Context, Part, Parts
from lowbit.formats.floats import bfloat16_above, pattern
from lowbit.formats.uniform import LARGEST_SCALE, SMALLEST_SCALE, Uniform
from lowbit.formats.weights import WEIGHT
from lowbit.ir.expr import Expr, block_max, clamp, const, maximum, where

#: The part beside the codes, which are `WEIGHT`.
SCALES = "weight:scales"

_HEADROOM = 1.1  # a new scale, over the block's largest weight
# A scale stays while the largest weight has at least this code, 0.7 of the top one. It is a whole
# number, so that rounding alone never takes a block out of its range.
_LOWEST_KEPT_CODE = 89.0


@dataclass(frozen=True)
class Int8WeightFormat(Uniform):
    """Codes cannot hold infinity or NaN. Such a weight makes its whole block NaN, so it shows."""

    family = "weight"

    @property
    def parts(self) -> dict[str, Part]:
        codes, scales = super().parts.values()
        return {WEIGHT: codes, SCALES: scales}

    def grid_step(self, parts: Parts) -> Expr:
        """The distance from one level of a block to the next."""
        return parts[SCALES] * (1 / self._top)

    def decode(self, parts: Parts, root: Expr | None = None) -> Expr:
        return super().decode({"codes": parts[WEIGHT], "scales": parts[SCALES]})

    def encode(self, value: Expr, context: Context) -> Parts:
        """Given `context.old`, a weight that has not changed keeps its code, whatever the noise."""
        patterns, old = block_max(abs(value).bits()), context.old
        largest, is_finite = patterns.from_bits(), patterns < pattern(LARGEST_SCALE)
        scale = bfloat16_above(maximum(SMALLEST_SCALE, largest * _HEADROOM).bits())
        # Conditions on a block go into its own values, so that its elements need no masks.
        nan = const(pattern(math.nan) & 0x7FFF0000).from_bits()
        if old:
            step = self.grid_step(old)
            stays = (largest >= _LOWEST_KEPT_CODE * step) & (largest <= float(self._top) * step)
            stays = stays & (step > 0.0) & is_finite
            scale = where(stays, old[SCALES], scale)
        top = where(is_finite, self._top, 0)
        codes = clamp(self._rounded(scale, value, context.noise), -top, top)
        if old:
            is_unchanged = value.equals(old[WEIGHT].to_float() * where(stays, step, nan))
            codes = where(is_unchanged, old[WEIGHT], codes)
        return {WEIGHT: codes, SCALES: where(is_finite, scale, nan)}


INT8_WEIGHT = Int8WeightFormat(8, 128)
