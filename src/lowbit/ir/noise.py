"""Rounding noise: a function of seed, parameter, step, stream and element index.

Nothing here has state, so replicas agree, a resume is bit-exact, results do not depend on
threads or chunks, and torch's generators are never touched.

The noise of different elements is unrelated, but that of one element is spread evenly over
time. Independent draws would make a slowly moving value take a random walk around its true
path. With even ones, the times that it is rounded up and down cancel within a few steps.

The price is that one rounding is not quite independent of the last. A value far under one level
is biased towards zero, and under gradients with an exact, short period errors cancel more slowly.
An 8-bit weight's fed-back error depends on its earlier draws, and with even ones the weight would
move about a fifth too far. So it gets independent draws, as do the formats where that bias counts.
"""

import hashlib

from lowbit.ir.expr import Expr, const, element_index, noise_key

#: Adding half a step before rounding down is rounding to nearest.
NEAREST = const(1 << 31)

#: The stream that rounds half-precision weights. Slots use 0, 1, 2 and so on.
WEIGHT_STREAM = -1

_GOLDEN = 0x9E3779B1
# With this multiplier, the noise down a column is as uniform as independent draws would be, for
# the usual lengths of rows. With most others it is not, for some length.
_BETWEEN_ELEMENTS = 0xAF9D9515
_BETWEEN_PAIRS = 0x85EBCA6B
# Successive multiples of a fraction cover the interval from 0 to 1 evenly, at every length, if
# the terms of its continued fraction are small. They are at most 3 for this number over 2**32,
# and also for its low half over 2**16.
_STRIDE = 0xB87F61B7


def key_for(seed: int, number: int, step: int, micro_batch: int = 0) -> int:
    """The 32-bit key of one parameter. It rises by one from step to step.

    With micro-batches, which count from 1, it is the key for summing that step's gradients.
    Those keys are unrelated, which makes the noise independent. A sum never forgets and its
    grid keeps moving, so the slight bias of even noise would add up in it.
    """
    mixed = seed * 0xD1342543DE82EF95 + number * 0xAF251AF3B0F025B5
    if micro_batch:
        digest = hashlib.blake2s(f"{mixed} {step} {micro_batch}".encode(), digest_size=4).digest()
        return int.from_bytes(digest, "little")
    return ((mixed >> 32) + step) & 0xFFFFFFFF


def uniform(stream: int, even: bool = True) -> Expr:
    """Uniform fractions of 2**32. Streams 2n and 2n + 1 share a product, one half for each.

    An element's counter starts far from its neighbours', and rises with the key. Folding it
    keeps every aligned run of 2, 4, 8... counts together, but in an order of the element's own.
    So over each such run of steps the element gets successive multiples of the stride, and yet
    its noise has no period that a periodic gradient could fall in with.

    Without `even`, the key is hashed first, and one step's draw says nothing about the next.
    """
    pair, half = divmod(stream, 2)
    key = noise_key() if even else _hashed(noise_key())
    counter = element_index() * _BETWEEN_ELEMENTS + (key + pair * _BETWEEN_PAIRS)
    product = _fold(counter) * _STRIDE
    return product if half else product << 16


def hashed_with_index(bits: Expr) -> Expr:
    """A hash of each int and its position. The sum of these changes if any element does."""
    return _hashed(_fold(bits) + element_index() * _GOLDEN)


def _hashed(x: Expr) -> Expr:
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        x = _fold(x * multiplier)
    return x


def below(noise: Expr, shift: Expr | int) -> Expr:
    """Rescale noise to lie in [0, 2**shift), to add before dropping 1 to 31 low bits."""
    return noise.logical_shift(32 - shift)


def round_down(position: Expr, noise: Expr, bits: int) -> Expr:
    """Add noise in [0, 1) to a float of at most 2**bits in size, and round down to an int."""
    fraction = min(16, 30 - bits)  # fixed point, with room for the noise
    return ((position * float(1 << fraction)).to_int() + below(noise, fraction)) >> fraction


def _fold(x: Expr) -> Expr:
    return x ^ x.logical_shift(16)
