"""A mean beside its mean square: store the mean over the standard deviation.

A rule takes the variance as a difference of the two. Were they rounded apart, it could come
out as nothing, or negative. This way it keeps the mean square's own relative precision.
"""

from dataclasses import dataclass

import torch

from lowbit.formats.base import Context, Format, Part, Parts
from lowbit.ir.expr import Expr, fma, maximum

# The variance stays at least this share of the mean square: far above fp32's cancellation.
_LEAST_VARIANCE = 2.0**-16


@dataclass(frozen=True)
class Tangent(Format):
    """The value is root * t / sqrt(1 + t**2), with t in the format `inner`."""

    inner: Format

    family = "tangent"

    @property
    def parts(self) -> dict[str, Part]:
        return self.inner.parts

    def decode(self, parts: Parts, root: Expr | None = None) -> Expr:
        assert root is not None
        tangent = self.inner.decode(parts)
        return root * (tangent / fma(tangent, tangent, 1.0).sqrt())

    def encode(self, value: Expr, context: Context) -> Parts:
        square = context.divisor
        assert square is not None
        variance = maximum(square * _LEAST_VARIANCE, square - value * value)
        return self.inner.encode(value / variance.sqrt(), context._replace(divisor=None))

    def is_intact(self, part: str, tensor: torch.Tensor) -> bool:
        return self.inner.is_intact(part, tensor)
