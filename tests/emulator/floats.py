"""A GPU's floating-point arithmetic, where it differs from NumPy's.

The bounds on estimates are those of the PTX ISA's pages for `rcp`, `div` and `sqrt`. Errors in
last places are counted from the correctly rounded result, which is the wider of two readings.
"""

import ctypes
import ctypes.util

import numpy as np

_RECIPROCAL_ULPS = 1  # rcp.approx
_QUOTIENT_ULPS = 2  # div.full
_ROOT_RELATIVE_ERROR = 2.0**-23  # sqrt.approx

_LARGEST_BITS = np.finfo(np.float32).max.view(np.int32)
_libm = ctypes.CDLL(ctypes.util.find_library("m"))
_fma_of_doubles = np.frompyfunc(ctypes.CFUNCTYPE(*[ctypes.c_double] * 4)(("fma", _libm)), 3, 1)


def estimate_reciprocal(x, errors):
    shares = errors.of_quotients * _scatter(errors.seed, x)
    return _moved(1 / x, _RECIPROCAL_ULPS * shares)


def estimate_quotient(x, y, errors):
    shares = errors.of_quotients * _scatter(errors.seed, x, y)
    return _moved(x / y, _QUOTIENT_ULPS * shares)


def estimate_root(x, errors):
    exact, shares = np.sqrt(x.astype(np.float64)), errors.of_roots * _scatter(errors.seed, x)
    found = (exact * (1 + _ROOT_RELATIVE_ERROR * shares)).astype(np.float32)
    is_rounded_too_far = abs(found - exact) > _ROOT_RELATIVE_ERROR * exact
    return np.where(is_rounded_too_far, np.nextafter(found, exact.astype(np.float32)), found)


def _scatter(seed, *operands):
    if seed is None:
        return 1.0
    hashed = np.uint32(seed + 1)
    for operand in operands:
        hashed = (hashed + operand.view(np.uint32)) * np.uint32(0x9E3779B1)
        hashed = (hashed ^ hashed >> 15) * np.uint32(0x85EBCA6B)
    return hashed.view(np.int32) / 2**31


def _moved(x, ulps):
    """The floats that are about so many places further from zero. Special values stay exact."""
    bits = abs(x).view(np.int32) + np.rint(ulps).astype(np.int32)
    moved = np.copysign(bits.clip(0, _LARGEST_BITS).view(np.float32), x)
    return np.where(np.isfinite(x) & (x != 0), moved, x)


def fma(a, b, c):
    """`a * b + c`, rounded once."""
    if a.dtype == np.float64:
        return _fma_of_doubles(a, b, c).astype(np.float64)
    product, c = a.astype(np.float64) * b, c.astype(np.float64)  # both are exact
    total = product + c
    part_of_c = total - product
    lost = (product - (total - part_of_c)) + (c - part_of_c)
    # If an inexact sum is given an odd last bit, rounding it a second time does no harm.
    needs_odd_bit = (abs(lost) > 0) & (total.view(np.int64) & 1 == 0)
    if needs_odd_bit.any():
        total = np.where(needs_odd_bit, np.nextafter(total, lost * np.inf), total)
    return total.astype(np.float32)


def with_nvidias_nans(x):
    """NVIDIA's NaN in 16 and 32 bits has every bit set but the sign, unlike x86's and NumPy's."""
    if x.dtype == np.float64 or not (is_nan := np.isnan(x)).any():
        return x
    bits = x.view(f"i{x.itemsize}")
    return np.where(is_nan, np.iinfo(bits.dtype).max, bits).view(x.dtype)


def without_subnormals(x):
    return np.where(abs(x) < np.finfo(x.dtype).tiny, np.copysign(x.dtype.type(0), x), x)
