"""Where each of many tensors is, and a 64-bit hash of what kind of tensor it is.

A step asks this of every weight, gradient and state tensor, since other code may have changed
any of them. In Python that would be most of the step's time on the host, so it is compiled.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor


class Fingerprints(NamedTuple):
    addresses: array[int]
    #: Equal for tensors of the same type, dtype, device, shape and strides.
    kinds: array[int]


def fingerprints(tensors: list[Any]) -> Fingerprints | None:
    """None if any is not a dense tensor with memory of its own."""
    try:
        return Fingerprints(*_quickest()(tensors))
    except (AttributeError, RuntimeError, TypeError):
        return None


@cache
def _quickest() -> Callable[[list[Any]], tuple[array[int], array[int]]]:
    try:
        from lowbit.backends.cpu.dlpack import Fingerprinter

        return Fingerprinter()
    except Exception:  # an older torch, or no working llvmlite: either costs only time
        return _in_python


def _in_python(tensors: list[Any]) -> tuple[array[int], array[int]]:
    described = map(attrgetter("dtype", "device", "shape"), tensors)
    kinds = zip(map(type, tensors), described, map(Tensor.stride, tensors), strict=True)
    return array("Q", map(Tensor.data_ptr, tensors)), array("q", map(hash, kinds))
