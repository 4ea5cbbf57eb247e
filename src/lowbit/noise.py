"""Rounding noise: a stateless hash of seed, parameter, step, stream and element index.

Nothing here has state, so replicas agree, a resume is bit-exact, results do not depend on
threads or chunks, and torch's generators are never touched.
"""

from lowbit.expr import Expr, const, element_index, noise_key

#: Adding half a step before rounding down is rounding to nearest.
NEAREST = const(1 << 31)

#: The stream that rounds half-precision weights. Slots use 0, 1, 2 and so on.
WEIGHT_STREAM = -1

_GOLDEN = 0x9E3779B1


def key_for(seed: int, number: int, step: int, micro_batch: int = 0) -> int:
    """The 32-bit key of one parameter at one step. The kernel scrambles it further.

    Micro-batches count from 1, and 0 is the step itself.
    """
    mixed = seed * 0xD1342543DE82EF95 + number * 0xAF251AF3B0F025B5 + step * 0x9E3779B97F4A7C15
    return ((mixed + micro_batch * 0xDA942042E4DD58B5) >> 32) & 0xFFFFFFFF


def uniform(stream: int) -> Expr:
    """Uniform fractions of 2**32. Streams 2n and 2n + 1 share a hash, half each for the top bits.

    The key is mixed thoroughly, once per tensor. For any one element the hash is a bijection
    of that key, so its noise is uniform and independent from step to step, which is what
    makes rounding unbiased. One cheap round per element then decorrelates neighbours.
    """
    pair, half = divmod(stream, 2)
    key = noise_key() + pair * _GOLDEN
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        key = _fold(key) * multiplier
    hashed = _fold(element_index() * _GOLDEN + _fold(key)) * 0x7FEB352D
    return hashed if half else hashed << 16


def below(noise: Expr, shift: Expr | int) -> Expr:
    """Rescale noise to lie in [0, 2**shift), to add before dropping 1 to 31 low bits."""
    return noise.logical_shift(32 - shift)


def round_down(position: Expr, noise: Expr, bits: int) -> Expr:
    """Add noise in [0, 1) to a float of at most 2**bits in size, and round down to an int."""
    fraction = min(16, 30 - bits)  # fixed point, with room for the noise
    return ((position * float(1 << fraction)).to_int() + below(noise, fraction)) >> fraction


def _fold(x: Expr) -> Expr:
    return x ^ x.logical_shift(16)
