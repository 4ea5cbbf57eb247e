"""What the paper's method does with any table of levels between -1 and 1."""

import math
from abc import abstractmethod
from dataclasses import dataclass

import torch

from lowbit.formats.base import Context, Format, Part, Parts
from lowbit.formats.floats import largest_below
from lowbit.ir.expr import Expr, Level, maximum, where


@dataclass(frozen=True)
class Scaled(Format):
    """The value is level(code) * scale, where the scale is the block's largest finite size.

    Signed, infinity and NaN are stored as zero, and so is a value whose divisor is one of
    those. Unsigned, they are stored as the block's largest value, and code 0 is zero.
    """

    signed: bool

    @property
    def name(self) -> str:
        return super().name if self.signed else f"u{super().name}"

    @property
    def parts(self) -> dict[str, Part]:
        return {"codes": self._codes(signed=False), "scales": Part(torch.float32, Level.BLOCK)}

    @abstractmethod
    def level(self, code: Expr) -> Expr: ...

    @abstractmethod
    def code(self, size: Expr, negative: Expr, noise: Expr) -> Expr:
        """The code for a size from 0 to 1, with that sign if the format is signed."""

    def decode(self, parts: Parts, root: Expr | None = None) -> Expr:
        return self.level(self._unsigned(parts["codes"])) * parts["scales"]

    def encode(self, value: Expr, context: Context) -> Parts:
        size = where(context.is_usable(value), abs(value), 0.0) if self.signed else abs(value)
        scale = largest_below(size.bits(), math.inf).from_bits()
        fraction = where(size < math.inf, size / where(scale > 0.0, scale, 1.0), 1.0)
        code = self.code(fraction, value < 0.0, context.noise)
        if context.squared:
            # Under a momentum that survived, a second moment of zero gives a step of m / eps.
            code = where(value > 0.0, maximum(code, 1), code)
        return {"codes": self._stored(code), "scales": scale}
