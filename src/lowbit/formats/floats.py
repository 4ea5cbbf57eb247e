"""Arithmetic on the bit patterns of fp32 values, shared by the formats."""

import struct

from lowbit.ir.expr import Expr, block_max, block_min, maximum

MANTISSA_BITS = 23
SIGN = 1 << 31
TOP_HALF = 0xFFFF0000
#: Under this, a scale can be rounded up, inverted or added to another and stay a normal number.
LARGEST = 2.0**126


def pattern(value: float) -> int:
    """The bit pattern of a Python float as fp32."""
    return int(struct.unpack("<i", struct.pack("<f", value))[0])


def largest_below(patterns: Expr, limit: float) -> Expr:
    """The block's largest pattern under `limit`, or 0. Infinity and NaN never count.

    The offset makes the patterns to leave out wrap to negative: one add instead of a mask.
    """
    offset = SIGN - pattern(limit)
    return maximum(block_max(patterns + offset), offset) - offset


def smallest_from(patterns: Expr, floor: Expr) -> Expr:
    """The block's smallest pattern that is at least `floor`; if none is, some smaller one."""
    offset = SIGN - floor
    return block_min(patterns + offset) - offset


def bfloat16_above(patterns: Expr, mantissa_bits: int = 7) -> Expr:
    """The smallest bfloat16 value of so many bits that is not below a non-negative one."""
    unit = 1 << (MANTISSA_BITS - mantissa_bits)
    return ((patterns + (unit - 1)) & -unit).from_bits()


def with_sign_of(source: Expr, magnitude: Expr) -> Expr:
    """Give a non-negative float the sign of the int `source`."""
    return (magnitude.bits() | (source & SIGN)).from_bits()
