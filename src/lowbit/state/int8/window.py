"""Reading an 8-bit weight, or a view of one, with no more scratch memory than one panel."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from lowbit.ir.layout import ceil_div
from lowbit.state.int8 import packing
from lowbit.state.int8.geometry import Geometry

#: The most that a panel takes, in bytes.
PANEL_BYTES = 64_000_000
#: In elements, a panel that a processor's cache holds. Smaller ones cost more in launches.
CACHED_PANEL = 1 << 20


def panel_size(device: torch.device, element_bytes: int, wanted: int = 0) -> int:
    """The elements of a panel. On a CPU it outgrows the cache only if that many are `wanted`."""
    most = PANEL_BYTES // element_bytes
    return min(max(wanted, CACHED_PANEL), most) if device.type == "cpu" else most


class Window(NamedTuple):
    """What an `Int8Weight` shows: a geometry, on the rows of codes and scales of its matrix."""

    codes: Tensor
    scales: Tensor
    geometry: Geometry
    dtype: torch.dtype

    def showing(self, geometry: Geometry) -> Window:
        return Window(self.codes, self.scales, geometry, self.dtype)

    def rows(self) -> tuple[Tensor, Tensor] | None:
        """Its own codes and scales, if it is just a run of whole rows in their order."""
        first, skipped = divmod(self.geometry.offset, self.codes.shape[1])
        count, rest = divmod(self.geometry.numel, self.codes.shape[1])
        if skipped or rest or not count or not self.geometry.is_contiguous:
            return None
        return self.codes[first : first + count], self.scales[first : first + count]

    def values(self) -> Tensor:
        """A plain tensor to read from. It may be a view of somewhat more."""
        geometry, length = self.geometry, self.codes.shape[1]
        if not geometry.numel or geometry.span > max(geometry.numel, self.panel_size):
            return self.copy_to(self.codes.new_empty(geometry.size, dtype=self.dtype))
        first, skipped = divmod(geometry.offset, length)
        rows = slice(first, ceil_div(geometry.offset + geometry.span, length))
        values: Tensor = packing.decode(self.codes[rows], self.scales[rows], self.dtype)
        return values.as_strided(geometry.size, geometry.stride, skipped)

    def copy_to(self, out: Tensor) -> Tensor:
        """Fill a tensor of its size, of any dtype and on any device."""
        if self.geometry.numel and not out.is_meta:
            for index, panel in self.geometry.panels(self.panel_size):
                out[index].copy_(self.showing(panel).values())
        return out

    @property
    def panel_size(self) -> int:
        """A panel may begin and end inside rows, and those are decoded whole."""
        size = panel_size(self.codes.device, max(self.dtype.itemsize, 4))
        return max(size - 2 * self.codes.shape[1], self.codes.shape[1])
