"""Which part of a tensor a rank holds. This is geometry alone; `dtensors` has the rest."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from lowbit.expr import WHOLE_TENSOR
from lowbit.layout import Layout, ceil_div


class Cut(NamedTuple):
    """Of the `parts` that `torch.chunk` makes along `dim`, the one at `position`."""

    dim: int
    parts: int
    position: int


class Run(NamedTuple):
    """Rows that follow each other in the whole tensor too."""

    where: tuple[int, ...]  # indexes the shard, or a tensor with entries for each of its rows
    layout: Layout
    first_element: int  # in the whole tensor
    row_gap: int  # elements of the whole tensor between one row's end and the next one's start


@dataclass(frozen=True)
class Shard:
    """What is left of the shape `whole` after each cut in turn. With no cuts, it is all of it.

    >>> Shard((5, 256), (Cut(dim=0, parts=2, position=1),)).box
    (slice(3, 5, None), slice(0, 256, None))
    """

    whole: tuple[int, ...]
    cuts: tuple[Cut, ...] = ()

    @cached_property
    def box(self) -> tuple[slice, ...]:
        box = []
        for dim in range(len(self.whole)):
            position = 0
            for cut in self.cuts:
                position = position * cut.parts + cut.position if cut.dim == dim else position
            box.append(slice(*self._edges(dim)[position : position + 2]))
        return tuple(box)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(side.stop - side.start for side in self.box)

    def of(self, whole: tuple[int, ...]) -> Shard:
        """The same cuts of a tensor of another shape."""
        return replace(self, whole=tuple(whole))

    def layout(self, is_complex: bool = False) -> Layout:
        """Its part of the whole's rows. A cut further inside those makes shorter ones."""
        start = max([len(Layout.of(self.whole, is_complex).leading), *(c.dim for c in self.cuts)])
        return Layout(self.shape[:start], self.shape[start:] + (2,) * is_complex)

    def runs(self, is_complex: bool = False) -> tuple[Run, ...]:
        """There is more than one only where three or more dimensions are cut in the middle."""
        layout, dims = self.layout(is_complex), self.whole + (2,) * is_complex
        rows = len(layout.leading)
        outer = max((cut.dim for cut in self.cuts if cut.dim < rows), default=0)
        strides = [math.prod(dims[dim + 1 :]) for dim in range(len(self.whole))]
        first = sum(side.start * stride for side, stride in zip(self.box, strides, strict=True))
        gap = math.prod(dims[rows:]) - layout.row_length if rows else 0
        inner = replace(layout, leading=layout.leading[outer:])
        return tuple(
            Run(where, inner, first + sum(map(math.prod, zip(where, strides, strict=False))), gap)
            for where in itertools.product(*map(range, self.shape[:outer]))
        )

    def respects(self, span: int, is_complex: bool = False) -> bool:
        """Take a tensor with an entry for every `span` elements of each row, and cut it alike.
        Does every rank then hold the entries of its own elements? All ranks get one answer.
        """
        layout = Layout.of(self.whole, is_complex)
        dim = len(layout.leading)
        if span == WHOLE_TENSOR or not dim or any(cut.dim > dim for cut in self.cuts):
            return not self.cuts
        entry = math.prod(layout.trailing[1:])
        theirs = self.of(layout.shape_of(span))._edges(dim)
        ours = [edge * entry for edge in self._edges(dim)]
        return ours == [min(edge * span, layout.row_length) for edge in theirs]

    def _edges(self, dim: int) -> list[int]:
        """Where each part starts, and where the last one ends."""
        edges = [0, self.whole[dim]]
        for parts in (cut.parts for cut in self.cuts if cut.dim == dim):
            edges = [0] + [
                min(start + (i + 1) * ceil_div(stop - start, parts), stop)
                for start, stop in itertools.pairwise(edges)
                for i in range(parts)
            ]
        return edges
