"""Evenly spaced levels up to the block's largest size, symmetric about zero if signed."""

from lowbit.formats.scaled import Scaled
from lowbit.ir.expr import Expr, minimum, where
from lowbit.ir.noise import round_down


class Linear(Scaled):
    """Signed, code c is the level (c - top) / top. Unsigned, it is c / (2**bits - 1)."""

    family = "linear"

    @property
    def _steps(self) -> int:
        return self._top if self.signed else 2**self.bits - 1

    def level(self, code: Expr) -> Expr:
        return (code - self._top if self.signed else code).to_float() / float(self._steps)

    def code(self, size: Expr, negative: Expr, noise: Expr) -> Expr:
        steps = minimum(round_down(size * float(self._steps), noise, self.bits), self._steps)
        return self._top + where(negative, -steps, steps) if self.signed else steps
