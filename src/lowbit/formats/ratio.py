"""A slot that is divided by the root of another: store that ratio.

The ratio is the update, so it is the thing whose error matters, and it has the same spread
all over a block however much the gradients differ. Rounding the two slots apart can make it
explode.
"""

from dataclasses import dataclass

import torch

from lowbit.formats.base import Context, Format, Part, Parts
from lowbit.formats.floats import LARGEST, TOP_HALF, bfloat16_above, largest_below
from lowbit.formats.uniform import Uniform
from lowbit.ir.expr import Expr, Level, maximum, where

# Adam's own ratio stays under about 7.
_LARGEST_LIKELY = 32.0


@dataclass(frozen=True)
class Ratio(Format):
    """The value is ratio * (root + eps), with the ratio in the format `inner`.

    Each block holds the eps it was divided by, so the state needs nothing else to decode. A
    rule that divides by the same root + eps shares that division with this format.
    """

    inner: Format

    family = "ratio"

    @property
    def name(self) -> str:
        return super().name if type(self.inner) is Uniform else f"ratio-{self.inner.name}"

    @property
    def parts(self) -> dict[str, Part]:
        return {**self.inner.parts, "eps": Part(torch.bfloat16, Level.BLOCK)}

    def rounded_eps(self, eps: Expr) -> Expr:
        return ((eps.bits() + 0x8000) & TOP_HALF).from_bits()

    def decode(self, parts: Parts, root: Expr | None = None) -> Expr:
        assert root is not None
        return self.inner.decode(parts) * (root + parts["eps"])

    def encode(self, value: Expr, context: Context) -> Parts:
        if not context.in_step:
            context = context._replace(eps=_eps_for_lost_divisors(value, context))
        return {**self.inner.encode(*_divided(value, context)), "eps": context.eps}

    def lost(self, value: Expr, context: Context) -> Expr:
        """Of the ratio."""
        return self.inner.lost(*_divided(value, context))


def _eps_for_lost_divisors(value: Expr, context: Context) -> Expr:
    """Other code may zero a divisor and keep its momentum, as pruning each slot apart does.

    That ratio would take over the block's scale, and round all others to zero. So such a block
    is stored with an eps as large as that momentum, which holds until its next step.
    """
    ratio, _ = _divided(value, context)
    lost = where(abs(ratio) > _LARGEST_LIKELY, abs(value), 0.0)
    return maximum(context.eps, bfloat16_above(largest_below(lost.bits(), LARGEST)))


def _divided(value: Expr, context: Context) -> tuple[Expr, Context]:
    assert context.divisor is not None
    return value / (context.divisor.sqrt() + context.eps), context._replace(divisor=None)
