"""The formats of a weight: as it is, rounded to half precision, or that with a residual.

With a residual, a half-precision weight is the nearest to the *master* weight, and the
residual is the rest of the master's size, as a signed fraction of the last place. It is
arithmetic on bit patterns, so a bf16 weight and 16 more bits are exactly an fp32 value.

The part "weight" is the parameter itself. Any other lies in its state, under the part's name.
"""

import math
from dataclasses import dataclass

import torch

from lowbit.formats.base import Context, Format, Part, Parts
from lowbit.formats.floats import MANTISSA_BITS, pattern, with_sign_of
from lowbit.ir.expr import Expr, Level, maximum, where
from lowbit.ir.noise import NEAREST, below

WEIGHT = "weight"
#: The name and the dtype of the residual, by the bits that it and the weight have together.
RESIDUAL_PARTS = {24: ("residual:8", torch.int8), 32: ("residual:16", torch.int16)}

#: The bits of fp32's mantissa that each half-precision type lacks.
LACKING_BITS = {torch.bfloat16: MANTISSA_BITS - 7, torch.float16: MANTISSA_BITS - 10}
# fp16's subnormals are spaced like its smallest normal octave, so they are lifted into that one.
_FP16_NORMAL = torch.finfo(torch.float16).smallest_normal


@dataclass(frozen=True)
class FullPrecision(Format):
    """An fp32 or float64 weight, which holds the step's result as it is."""

    dtype: torch.dtype

    family = "float"

    @property
    def parts(self) -> dict[str, Part]:
        return {WEIGHT: Part(self.dtype, Level.ELEMENT)}

    def decode(self, parts: Parts, root: Expr | None = None) -> Expr:
        return parts[WEIGHT]

    def encode(self, value: Expr, context: Context) -> Parts:
        return {WEIGHT: value}


@dataclass(frozen=True)
class HalfPrecision(FullPrecision):
    """A bf16 or fp16 weight. A value that it holds exactly does not move, whatever the noise."""

    def encode(self, value: Expr, context: Context) -> Parts:
        return {WEIGHT: self._rounded(value, self._patterns(value), context.noise)}

    def _patterns(self, value: Expr) -> Expr:
        """Bit patterns in which every place of the weight is equally far from the next."""
        if self.dtype == torch.bfloat16:
            return value.bits()  # rounding does not reach the sign, unless the value is NaN
        return (abs(value) + _lift(value)).bits()

    def _rounded(self, value: Expr, patterns: Expr, noise: Expr) -> Expr:
        lacking = LACKING_BITS[self.dtype]
        rounded = ((patterns + below(noise, lacking)) & -(1 << lacking)).from_bits()
        if self.dtype == torch.float16:
            rounded = with_sign_of(value.bits(), rounded - _lift(value))
        return where(value.equals(value), rounded, value)


@dataclass(frozen=True)
class WithResidual(HalfPrecision):
    """A half-precision weight and a residual, of `bits` together."""

    family = "master"

    @property
    def parts(self) -> dict[str, Part]:
        name, dtype = RESIDUAL_PARTS[self.bits]
        return {**super().parts, name: Part(dtype, Level.ELEMENT)}

    def decode(self, parts: Parts, root: Expr | None = None) -> Expr:
        weight, residual = (parts[name] for name in self.parts)
        spare = self._spare_bits
        offset = residual >> spare if spare > 0 else residual << -spare
        # Users may overwrite a weight. With any residual, it stays within half a last place.
        size = maximum(abs(weight).bits() + offset, 0).from_bits()
        if self.dtype == torch.float16:
            lifted = (abs(weight) + _FP16_NORMAL).bits() + offset
            small = maximum(lifted, pattern(_FP16_NORMAL)).from_bits() - _FP16_NORMAL
            size = where(size < _FP16_NORMAL, small, size)
        return where(abs(weight) < math.inf, with_sign_of(weight.bits(), size), weight)

    def encode(self, value: Expr, context: Context) -> Parts:
        patterns, lacking, spare = self._patterns(value), LACKING_BITS[self.dtype], self._spare_bits
        if spare < 0 and context.noise is NEAREST:  # ties go to even, or they would add up
            patterns = patterns + ((1 << (-spare - 1)) - 1) + ((patterns >> -spare) & 1)
        elif spare < 0:
            patterns = patterns + below(context.noise, -spare)
        rest = (patterns << (32 - lacking)) >> (32 - lacking - spare)
        values = self._rounded(value, patterns, NEAREST), where(value.equals(value), rest, 0)
        return dict(zip(self.parts, values, strict=True))

    @property
    def _spare_bits(self) -> int:
        """How many more the residual has than fp32 needs. If it has fewer, this is negative."""
        return self.bits - 16 - LACKING_BITS[self.dtype]


def weight_format(dtype: torch.dtype, master_bits: int | None) -> Format:
    """Each element stands alone, so the block size is 1."""
    if dtype not in LACKING_BITS:
        return FullPrecision(8 * dtype.itemsize, 1, dtype)
    return WithResidual(master_bits, 1, dtype) if master_bits else HalfPrecision(16, 1, dtype)


def _lift(value: Expr) -> Expr:
    return where(abs(value) < _FP16_NORMAL, _FP16_NORMAL, 0.0)
