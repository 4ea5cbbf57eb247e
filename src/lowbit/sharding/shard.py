"""Which part of a tensor a rank holds. This is geometry alone; `dtensors` has the rest."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeAlias

import torch

from lowbit.ir.expr import WHOLE_TENSOR
from lowbit.ir.layout import Layout, ceil_div

#: The indices that a rank holds along one dimension, as ranges that are neither empty nor adjacent.
Segments: TypeAlias = tuple[range, ...]


class Cut(NamedTuple):
    """Of the `parts` that `torch.chunk` makes along `dim`, the one at `position`.

    A packed weight, such as a fused gate and up projection, has several `sections` along that
    dimension. Each section is then cut by itself, and the rank joins its parts of them all.
    """

    dim: int
    parts: int
    position: int
    sections: int = 1


class Run(NamedTuple):
    """Rows that lie at equal distances in the whole tensor, so that one job can number them."""

    where: tuple[int | slice, ...]  # for `view_for_run`; empty if the run is the shard as it is
    layout: Layout
    first_element: int  # in the whole tensor
    row_gap: int  # elements of the whole tensor between one row's end and the next one's start


def view_for_run(
    tensor: torch.Tensor, where: tuple[int | slice, ...], layout: Layout
) -> torch.Tensor:
    """A run's part of the shard, or of a tensor with entries for each of the shard's rows."""
    part = tensor[where]
    # A kernel reads contiguous memory in any shape, but needs the layout's shape otherwise.
    return part if part.is_contiguous() else part.view(layout.leading + layout.trailing)


@dataclass(frozen=True)
class Shard:
    """What is left of the shape `whole` after each cut in turn. With no cuts, it is all of it.

    >>> Shard((5, 256), (Cut(dim=0, parts=2, position=1),)).segments
    ((range(3, 5),), (range(0, 256),))
    >>> Shard((8,), (Cut(dim=0, parts=2, position=1, sections=2),)).segments
    ((range(2, 4), range(6, 8)),)
    """

    whole: tuple[int, ...]
    cuts: tuple[Cut, ...] = ()

    @cached_property
    def segments(self) -> tuple[Segments, ...]:
        """The indices that this rank holds along each dimension."""
        return tuple(
            _left_after(size, [cut for cut in self.cuts if cut.dim == dim])
            for dim, size in enumerate(self.whole)
        )

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(sum(map(len, segments)) for segments in self.segments)

    @property
    def size(self) -> int:
        """Of the whole."""
        return math.prod(self.whole)

    @property
    def has_plain_rows(self) -> bool:
        """Are a kernel's rows the last dimension, and is each rank's part one of its `runs`?"""
        last = len(self.whole) - 1
        is_one_run = all(cut.sections == 1 and cut.dim in (0, last) for cut in self.cuts)
        return is_one_run and len(Layout.of(self.whole).trailing) == 1

    def of(self, whole: tuple[int, ...]) -> Shard:
        """The same cuts of a tensor of another shape."""
        return replace(self, whole=tuple(whole))

    def stacked(self, count: int, summed_dims: Sequence[int]) -> Shard:
        """The same part of that many such tensors in a stack, each summed along some dimensions."""
        sizes = (1 if dim in summed_dims else size for dim, size in enumerate(self.whole))
        cuts = (cut._replace(dim=cut.dim + 1) for cut in self.cuts if cut.dim not in summed_dims)
        return Shard((count, *sizes), tuple(cuts))

    def select(self, tensor: torch.Tensor) -> torch.Tensor:
        """This rank's part of a whole tensor. It is a view, unless segments must be joined."""
        for dim in {cut.dim for cut in self.cuts}:
            parts = [tensor.narrow(dim, x.start, len(x)) for x in self.segments[dim] or [range(0)]]
            tensor = torch.cat(parts, dim) if len(parts) > 1 else parts[0]
        return tensor

    def in_zeros(self, part: torch.Tensor) -> torch.Tensor:
        """This rank's part in its place in the whole, with zeros for the other ranks' parts."""
        for dim in {cut.dim for cut in self.cuts}:
            whole = part.new_zeros(*part.shape[:dim], self.whole[dim], *part.shape[dim + 1 :])
            for local, segment in _with_local_slices(self.segments[dim]):
                own = part.narrow(dim, local.start, len(segment))
                whole.narrow(dim, segment.start, len(segment)).copy_(own)
            part = whole
        return part

    def layout(self, is_complex: bool = False) -> Layout:
        """Its part of the whole's rows. A cut further inside those makes shorter ones."""
        start = max([len(Layout.of(self.whole, is_complex).leading), *(c.dim for c in self.cuts)])
        return Layout(self.shape[:start], self.shape[start:] + (2,) * is_complex)

    def has_block_over_gap(self, block_size: int, is_complex: bool = False) -> bool:
        """Are its rows joined from segments that such blocks do not fit? No run can hold those."""
        row_dim = len(self.layout(is_complex).leading)
        is_packed = any(cut.dim == row_dim and cut.sections > 1 for cut in self.cuts)
        return is_packed and not self.respects(block_size, is_complex)

    def runs(self, is_complex: bool = False) -> tuple[Run, ...]:
        """Runs that cover the shard, and give each element its index in the whole tensor.

        There are several only for packed weights, and for three or more dimensions that are
        cut in the middle.
        """
        layout, dims = self.layout(is_complex), self.whole + (2,) * is_complex
        if not self.cuts or not layout.size:
            return (Run((), layout, 0, 0),)
        strides = [math.prod(dims[dim + 1 :]) for dim in range(len(self.whole))]
        row_dim = len(layout.leading)
        in_row = self.segments[row_dim]
        # A run takes one index in each dimension before `sliced`, and one segment of that one.
        if row_dim and _is_evenly_spaced(in_row, dims[row_dim]):
            sliced = max((cut.dim for cut in self.cuts if cut.dim < row_dim), default=0)
            gap = (dims[row_dim] // len(in_row) - len(in_row[0])) * strides[row_dim]
            if len(in_row) > 1:  # each segment of a row counts as a row of its own
                trailing = (len(in_row[0]), *layout.trailing[1:])
                layout = Layout((*layout.leading, len(in_row)), trailing)
        else:
            sliced, gap = row_dim, 0
        shape, split = layout.leading + layout.trailing, len(layout.leading) - sliced
        inner = sum(self.segments[d][0].start * strides[d] for d in range(sliced + 1, len(strides)))
        is_one_box = not sliced and all(len(segments) == 1 for segments in self.segments)

        runs = []
        for outer, start in self._outer_indices(sliced, strides):
            for local, segment in _with_local_slices(self.segments[sliced]):
                sizes = (len(segment), *shape[sliced + 1 :])
                first = start + segment.start * strides[sliced] + inner
                where: tuple[int | slice, ...] = () if is_one_box else (*outer, local)
                runs.append(Run(where, Layout(sizes[:split], sizes[split:]), first, gap))
        return tuple(runs)

    def respects(self, span: int, is_complex: bool = False) -> bool:
        """Take a tensor with an entry for every `span` elements of each row, and cut it alike.
        Does every rank then hold the entries of its own elements? All ranks get one answer.
        """
        layout = Layout.of(self.whole, is_complex)
        dim = len(layout.leading)
        if span == WHOLE_TENSOR or not dim or any(cut.dim > dim for cut in self.cuts):
            return not self.cuts
        cuts, length = [cut for cut in self.cuts if cut.dim == dim], layout.row_length
        stride = math.prod(layout.trailing[1:])
        for positions in itertools.product(*(range(cut.parts) for cut in cuts)):
            of_rank = [cut._replace(position=at) for cut, at in zip(cuts, positions, strict=True)]
            held = _left_after(self.whole[dim], of_rank)
            entries = _left_after(ceil_div(length, span), of_rank)
            elements = [(x.start * stride, x.stop * stride) for x in held]
            covered = [(x.start * span, min(x.stop * span, length)) for x in entries]
            # `runs` slices a row of uneven segments by elements, and so cannot slice its scales.
            if elements != covered or not _is_evenly_spaced(held, self.whole[dim]):
                return False
        return True

    def _outer_indices(
        self, count: int, strides: Sequence[int]
    ) -> Iterator[tuple[tuple[int, ...], int]]:
        """Each index into the shard's first `count` dimensions, with its offset in the whole."""
        in_shard = itertools.product(*map(range, self.shape[:count]))
        in_whole = itertools.product(*(itertools.chain(*x) for x in self.segments[:count]))
        for local, index in zip(in_shard, in_whole, strict=True):
            yield local, sum(at * stride for at, stride in zip(index, strides, strict=False))


def _left_after(size: int, cuts: Sequence[Cut]) -> Segments:
    """What each cut in turn leaves of a dimension of that size."""
    held: Segments = (range(size),) if size else ()
    for cut in cuts:
        kept: list[range] = []
        for i in range(cut.sections):
            section = _chunk(range(sum(map(len, held))), cut.sections, i)
            part = _chunk(section, cut.parts, cut.position)
            for local, segment in _with_local_slices(held):
                piece = segment[max(part.start - local.start, 0) : max(part.stop - local.start, 0)]
                if piece and kept and kept[-1].stop == piece.start:
                    kept[-1] = range(kept[-1].start, piece.stop)
                elif piece:
                    kept.append(piece)
        held = tuple(kept)
    return held


def _chunk(indices: range, parts: int, position: int) -> range:
    """One of the parts that `torch.chunk` makes. The last ones may be short or empty."""
    size = ceil_div(len(indices), parts)
    return indices[position * size : (position + 1) * size]


def _with_local_slices(segments: Segments) -> Iterator[tuple[slice, range]]:
    """Each segment, after the place that it has once all are joined."""
    edges = itertools.accumulate(map(len, segments), initial=0)
    return zip(itertools.starmap(slice, itertools.pairwise(edges)), segments, strict=True)


def _is_evenly_spaced(segments: Segments, size: int) -> bool:
    """Are they equally long, and equally far apart, also from one row's last to the next row?"""
    return all(
        len(segment) == len(segments[0])
        and (segment.start - segments[0].start) * len(segments) == i * size
        for i, segment in enumerate(segments)
    )
