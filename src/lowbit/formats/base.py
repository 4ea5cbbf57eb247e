"""What a format is: how one slot of state, or a weight, is laid out, decoded and encoded."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import ClassVar, NamedTuple, TypeAlias

import torch

from lowbit.ir.expr import Expr, Level, const

Parts: TypeAlias = Mapping[str, Expr]


class Part(NamedTuple):
    """One of the tensors that a format stores."""

    dtype: torch.dtype
    level: Level
    packed_bits: int | None = None  # see `Buffer`


class Per(Enum):
    """How much of a parameter one value stands for. Rows and columns are its last two dimensions.

    Examples:
        >>> [per.shape_for((8, 3, 5)) for per in Per]
        [(8, 3, 5), (8, 3, 1), (8, 1, 5), (1,)]
    """

    ELEMENT = "element"
    ROW = "row"
    COLUMN = "column"
    TENSOR = "tensor"

    def summed_dims(self, dim_count: int) -> tuple[int, ...]:
        """The dimensions that such a value spans, in a parameter with that many."""
        dims = tuple(range(dim_count))
        return {"element": (), "row": dims[-1:], "column": dims[-2:-1], "tensor": dims}[self.value]

    def shape_for(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of all such values of a parameter."""
        summed = self.summed_dims(len(shape))
        kept = tuple(1 if dim in summed else size for dim, size in enumerate(shape))
        return (1,) if self is Per.TENSOR else kept


@dataclass(frozen=True)
class Slot:
    """Values that a rule carries from step to step: by default, one for each weight.

    Attributes:
        name: its state key, which should be torch's where torch has the algorithm.
        signed: False promises that it is never negative.
        squared: it accumulates squares, and its root divides the update.
        over: the squared slot whose root divides this one in the update, if there is one.
        accumulates: False for a running maximum, which is always rounded to nearest. It would
            draw stochastic rounding again at every step, and keep the first draw that went up.
        slow: it is `over` another, and remembers thousands of steps, whose rounding errors add
            up. It never gets under 8 bits, and its format is one that rounds less often.
        per: a slot per row, column or tensor is small. So it is never quantized, and every rank
            holds all of it. A rule computes its new value with `mean` or `rms`.
        keepdim: False drops from a small slot's shape the dimensions that its values span.
    """

    name: str
    signed: bool = True
    squared: bool = False
    over: str | None = None
    accumulates: bool = True
    slow: bool = False
    per: Per = Per.ELEMENT
    keepdim: bool = True

    def shape_for(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of its values, for a parameter of that shape."""
        if self.keepdim:
            return self.per.shape_for(shape)
        summed = self.per.summed_dims(len(shape))
        return tuple(size for dim, size in enumerate(shape) if dim not in summed)


class MeanSlot(Slot):
    """The mean of the values whose mean square it is `over`. A rule takes their variance."""


class RatioSlot(Slot):
    """A momentum that the rule keeps divided by its root + eps, so that it is the update itself."""


class WeightCopySlot(Slot):
    """Values near the weight, where the difference is all that matters. It is never quantized."""


class FineSlot(Slot):
    """It gets 16 bits in every scheme: it holds weights, or the sum of a whole run's steps."""


class GradientSlot(Slot):
    """A sum of gradients, which a step has yet to use."""


class Context(NamedTuple):
    """What a format may use to encode a value, beside the value itself."""

    noise: Expr  # see lowbit.ir.noise
    grad: Expr  # the value itself, where there is no gradient
    eps: Expr = const(0.0)  # what the rule adds to the root of a squared slot
    squared: bool = False  # of the slot
    divisor: Expr | None = None  # the new value of the slot that this one is `over`
    in_step: bool = True  # False for values from elsewhere, which no rule need have produced
    old: Parts | None = None  # what is stored now, where the value is a weight

    def is_usable(self, value: Expr) -> Expr:
        """False for infinity and NaN, and for a value whose divisor is one of those."""
        finite = abs(value) < math.inf
        return finite if self.divisor is None else finite & (self.divisor < math.inf)


@dataclass(frozen=True)
class Format(ABC):
    """A way to store a slot or a weight. Tensors of zeros must decode to zero."""

    bits: int
    block_size: int

    family: ClassVar[str]

    @property
    def name(self) -> str:
        """Names the stored layout in state keys, so its meaning can never change."""
        return f"{self.family}{self.bits}"

    @property
    @abstractmethod
    def parts(self) -> dict[str, Part]: ...

    @abstractmethod
    def decode(self, parts: Parts, root: Expr | None = None) -> Expr:
        """The value, from its parts and the `root` of the slot that it is `over`."""

    @abstractmethod
    def encode(self, value: Expr, context: Context) -> Parts: ...

    def root(self, parts: Parts) -> Expr:
        """The square root of a squared slot's value."""
        return self.decode(parts).sqrt()

    def lost(self, value: Expr, context: Context) -> Expr:
        """What `encode` rounds away."""
        return value - self.decode(self.encode(value, context))

    def rounded_eps(self, eps: Expr) -> Expr:
        """The nearest eps that this format can work with. The rule then uses that one too."""
        return eps

    @property
    def takes_even_noise(self) -> bool:
        """Even noise has less error, but biases values of much less than a level towards zero."""
        return True

    def is_intact(self, part: str, tensor: torch.Tensor) -> bool:
        """Could `encode` have written this? Every code is valid; scales are finite and >= 0."""
        if not tensor.is_floating_point():
            return True
        return bool(((tensor >= 0) & tensor.isfinite()).all())

    @property
    def _top(self) -> int:
        """The largest signed code."""
        return (1 << (self.bits - 1)) - 1

    def _unsigned(self, stored: Expr) -> Expr:
        return stored & 0xFFFF if self.bits == 16 else stored

    def _stored(self, unsigned: Expr) -> Expr:
        return (unsigned << 16) >> 16 if self.bits == 16 else unsigned

    def _codes(self, signed: bool) -> Part:
        """Codes of this format's width. torch has few uint16 operations, so 16 bits are signed."""
        dtype = torch.int16 if self.bits == 16 else torch.int8 if signed else torch.uint8
        return Part(dtype, Level.ELEMENT, self.bits if self.bits < 8 else None)
