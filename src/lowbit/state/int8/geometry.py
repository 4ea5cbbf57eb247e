"""Which elements of a packed matrix a view shows, and how those divide into panels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor


class Geometry(NamedTuple):
    """A view's size, strides and offset, counted in elements of the whole matrix."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> Geometry:
        return Geometry(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @staticmethod
    def of_whole(shape: tuple[int, ...]) -> Geometry:
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return Geometry(tuple(shape), strides, 0)

    @property
    def numel(self) -> int:
        return math.prod(self.size)

    @property
    def span(self) -> int:
        """The length of the run from its first element to its last."""
        return 1 + sum((n - 1) * step for n, step in zip(self.size, self.stride, strict=True))

    @property
    def is_contiguous(self) -> bool:
        dims = zip(self.size, self.stride, Geometry.of_whole(self.size).stride, strict=True)
        return all(n == 1 or step == dense for n, step, dense in dims)

    def on_meta(self, dtype: torch.dtype) -> Tensor:
        """A tensor with this geometry and no memory, on which torch can work out shapes."""
        memory = torch.empty(self.offset + max(self.span, 0), dtype=dtype, device="meta")
        return memory.as_strided(*self)

    def entry(self, index: int) -> Geometry:
        """That of `view[index]`."""
        return Geometry(self.size[1:], self.stride[1:], self.offset + index * self.stride[0])

    def transposed(self) -> Geometry:
        """That of `view.mT`."""
        size, stride = ((*x[:-2], x[-1], x[-2]) for x in (self.size, self.stride))
        return Geometry(size, stride, self.offset)

    def panels(self, most: int) -> Iterator[tuple[tuple[slice, ...], Geometry]]:
        """Parts that each span at most that many elements, with the index that gives each."""
        sizes, left = list(self.size), self.span
        for dim in sorted(range(len(sizes)), key=lambda dim: -self.stride[dim]):
            if left > most:
                entry = left - (sizes[dim] - 1) * self.stride[dim]
                sizes[dim] = max((most - entry) // self.stride[dim] + 1, 1)
                left = entry + (sizes[dim] - 1) * self.stride[dim]
        cuts = [
            [slice(start, min(start + step, length)) for start in range(0, length, step)]
            for length, step in zip(self.size, sizes, strict=True)
        ]
        for index in itertools.product(*cuts):
            skipped = sum(x.start * step for x, step in zip(index, self.stride, strict=True))
            size = tuple(x.stop - x.start for x in index)
            yield index, Geometry(size, self.stride, self.offset + skipped)
