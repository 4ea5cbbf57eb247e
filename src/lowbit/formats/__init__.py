"""The formats, and which one each scheme gives each slot."""

from collections.abc import Callable
from typing import NamedTuple

from lowbit.formats.affine import Affine
from lowbit.formats.base import FineSlot, Format, GradientSlot, MeanSlot, RatioSlot, Slot
from lowbit.formats.codebook import Codebook, Tabled
from lowbit.formats.dynamic import Dynamic
from lowbit.formats.four_levels import FourLevels
from lowbit.formats.linear import Linear
from lowbit.formats.log import Log
from lowbit.formats.minifloat import GradientMinifloat, Minifloat
from lowbit.formats.ratio import Ratio
from lowbit.formats.scaled import Scaled
from lowbit.formats.tangent import Tangent
from lowbit.formats.uniform import Uniform
from lowbit.ir.expr import WHOLE_TENSOR

#: Each block size, by the option's value for it. State keys show that value too.
BLOCK_SIZES: dict[int | str, int] = {2**n: 2**n for n in range(5, 13)} | {"tensor": WHOLE_TENSOR}


class Scheme(NamedTuple):
    """A choice of format for every kind of slot, with its defaults."""

    format_for: Callable[[Slot, int, int], Format]  # from the bits and the block size
    bits: tuple[int, ...]  # where state fits several, it is taken for the first
    block_size: int
    rounding: str
    compensated_bits: tuple[int, ...] = ()  # see Rule.compensate
    codebook: Codebook | None = None


def _auto(slot: Slot, bits: int, size: int) -> Format:
    if isinstance(slot, GradientSlot):
        return GradientMinifloat(bits, size)
    if slot.over or isinstance(slot, RatioSlot):
        ratio = FourLevels(bits, size) if bits == 2 else Uniform(bits, size, slot.slow)
        return Ratio(bits, size, ratio) if slot.over else ratio
    # Both moments get equal bits: 5 for m and 3 for v drift more, and 3 and 5 make noisy steps.
    # A 2-bit second moment takes steps that are too large.
    return (Log if slot.squared else Minifloat)(max(bits, 4), size)


def format_for(scheme: str, slot: Slot, bits: int, size: int) -> Format:
    """The scheme's choice, unless the slot needs what not every scheme has."""
    if isinstance(slot, MeanSlot):
        return Tangent(bits, size, Minifloat(bits, size))
    if isinstance(slot, FineSlot):
        return Uniform(16, size, steady=True)
    if slot.slow and bits < 8:
        return _auto(slot, 8, size)
    return SCHEMES[scheme].format_for(slot, bits, size)


def _scaled(family: type[Scaled]) -> Callable[[Slot, int, int], Format]:
    return lambda slot, bits, size: family(bits, size, slot.signed)


SCHEMES = {
    "auto": Scheme(_auto, (4, 8, 16, 2), 128, "stochastic", compensated_bits=(2, 4)),
    "dynamic": Scheme(_scaled(Dynamic), (4, 8), 256, "nearest"),
    "linear": Scheme(_scaled(Linear), (4, 8, 16), 256, "stochastic"),
    "affine": Scheme(lambda _, bits, size: Affine(bits, size), (4, 8, 16), 256, "stochastic"),
}


def register(codebook: Codebook) -> str:
    """Make a codebook's name a scheme: "auto", with these levels for all but squared slots."""

    def with_levels(slot: Slot, bits: int, size: int) -> Format:
        if slot.squared:
            return Log(bits, size)
        if slot.signed and not codebook.signed:
            raise ValueError(
                f"{slot.name!r} can be negative, and {codebook.name} has no negative level; "
                "fit it to samples of both signs"
            )
        table = Tabled(bits, size, codebook.signed, codebook)
        return Ratio(bits, size, table) if slot.over else table

    auto = SCHEMES["auto"]
    learned = auto._replace(format_for=with_levels, bits=(codebook.bits,), codebook=codebook)
    SCHEMES.setdefault(codebook.name, learned)
    return codebook.name
