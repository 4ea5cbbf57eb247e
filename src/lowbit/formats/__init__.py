"""The formats, and which one each scheme gives each slot."""

from collections.abc import Callable
from typing import NamedTuple

from lowbit.formats.base import Format, Slot
from lowbit.formats.dynamic import SignedDynamic, UnsignedDynamic
from lowbit.formats.log import Log
from lowbit.formats.minifloat import Minifloat
from lowbit.formats.ratio import Ratio

BLOCK_SIZES = tuple(2**power for power in range(5, 13))


class Scheme(NamedTuple):
    """A choice of format for every kind of slot, with its defaults."""

    format_for: Callable[[Slot], type[Format]]
    bits: tuple[int, ...]
    block_size: int
    rounding: str


def _auto(slot: Slot) -> type[Format]:
    return Log if slot.squared else Ratio if slot.over else Minifloat


def _dynamic(slot: Slot) -> type[Format]:
    return SignedDynamic if slot.signed else UnsignedDynamic


SCHEMES = {
    "auto": Scheme(_auto, bits=(8, 16), block_size=128, rounding="stochastic"),
    "dynamic": Scheme(_dynamic, bits=(8,), block_size=256, rounding="nearest"),
}
