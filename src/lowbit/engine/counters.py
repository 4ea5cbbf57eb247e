"""Reading and writing many step counters, each of which is a tensor of its own."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Sequence
from itertools import repeat
from operator import attrgetter

_value_of = attrgetter("value")


class Counters:
    """It goes straight to their memory, because torch takes a microsecond to add to one.

    Args:
        addresses: of int64 tensors on the CPU. Use this only while they are known to be there.
    """

    def __init__(self, addresses: array[int]) -> None:
        self.addresses = addresses
        self._cells = list(map(ctypes.c_int64.from_address, addresses))

    def read(self) -> list[int]:
        return list(map(_value_of, self._cells))

    def write(self, values: Sequence[int]) -> None:
        list(map(setattr, self._cells, repeat("value"), values))
