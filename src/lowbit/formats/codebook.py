"""Any table of levels, such as one that `fit_codebook` has learned."""

import hashlib
import struct
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from lowbit.formats.scaled import Scaled
from lowbit.ir.expr import Expr, const, lookup, where
from lowbit.ir.noise import round_down

BITS = (4, 8)
#: Levels lie at least this far apart, so that the way between two can be divided by.
NARROWEST_GAP = 2.0**-40


@dataclass(frozen=True, repr=False)
class Codebook:
    """The result of `fit_codebook`. Give it, or its `name`, as `scheme`."""

    levels: tuple[float, ...]

    def __post_init__(self) -> None:
        levels = self.levels
        if not (
            isinstance(levels, tuple)
            and len(levels) in [2**bits for bits in BITS]
            and all(type(level) is float for level in levels)
            and all(b - a >= NARROWEST_GAP for a, b in pairwise(levels))
            and (levels[0] in (-1, 0) and 0 in levels and levels[-1] == 1)
            and struct.unpack(f"<{len(levels)}f", self._bytes) == levels
        ):
            raise ValueError(
                "a codebook is 16 or 256 ascending fp32 levels from -1 or 0 to 1, with 0 among them"
            )

    @property
    def bits(self) -> int:
        return len(self.levels).bit_length() - 1

    @property
    def signed(self) -> bool:
        return self.levels[0] < 0

    @cached_property
    def name(self) -> str:
        """Made from the levels, so that one name can never mean two tables."""
        return f"codebook{self.bits}-{hashlib.sha256(self._bytes).hexdigest()[:16]}"

    @property
    def _bytes(self) -> bytes:
        return struct.pack(f"<{len(self.levels)}f", *self.levels)

    def __repr__(self) -> str:
        return f"Codebook({self.name})"


@dataclass(frozen=True)
class Tabled(Scaled):
    """A code is a position in the codebook."""

    codebook: Codebook

    @property
    def name(self) -> str:
        return self.codebook.name

    def level(self, code: Expr) -> Expr:
        return lookup(self.codebook.levels, code)

    def code(self, size: Expr, negative: Expr, noise: Expr) -> Expr:
        x, levels = where(negative, -size, size), self.codebook.levels
        starts = (*levels[:-1], 2.0)  # of the gaps: 1 itself is the end of the last one
        below = const(0)
        for bit in reversed(range(self.bits)):  # a binary search
            below = where(x >= lookup(starts, below + (1 << bit)), below + (1 << bit), below)
        start = lookup(starts, below)
        return below + round_down((x - start) / (self.level(below + 1) - start), noise, 1)
