"""How a tensor divides into rows and blocks. A block never crosses a row.

So codes and scales can be cut wherever their parameter is cut between rows, and a rare
embedding row never shares a scale with a busy one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from lowbit.ir.expr import WHOLE_TENSOR, Buffer

_MIN_ROW = 128
#: The rows of a matrix that make a band. Its last band may have fewer.
BAND = 128


class Piece(NamedTuple):
    """Whole rows, or whole blocks of one row: either way a run in logical order."""

    where: tuple[int | slice, ...]  # indexes a tensor of the layout's shape
    rows: int
    row_length: int
    first_element: int


@dataclass(frozen=True)
class Layout:
    """A shape, split into the dimensions that count rows and those that make up a row.

    The rows along the last of the `leading` dimensions make up one matrix.

    >>> Layout.of((64, 32, 3, 3))
    Layout(leading=(64,), trailing=(32, 3, 3))
    >>> Layout.of((1001, 300)).shape_of(128)
    (1001, 3)
    """

    leading: tuple[int, ...]
    trailing: tuple[int, ...]

    @staticmethod
    def of(shape: tuple[int, ...], is_complex: bool = False) -> Layout:
        """A row is the last dimension, with earlier ones merged in while it is short.

        Dimension 0 is merged only when it is the sole one. A complex number is two elements.
        """
        dims = (*shape, 2) if is_complex else tuple(shape)
        cut = len(shape) - 1 if len(shape) > 1 else 0
        while cut > 1 and math.prod(dims[cut:]) < _MIN_ROW:
            cut -= 1
        return Layout(dims[:cut], dims[cut:])

    @cached_property
    def rows(self) -> int:
        return math.prod(self.leading)

    @cached_property
    def row_length(self) -> int:
        return math.prod(self.trailing)

    @cached_property
    def size(self) -> int:
        return self.rows * self.row_length

    @cached_property
    def matrix_rows(self) -> int:
        return self.leading[-1] if self.leading else 1

    @cached_property
    def matrices(self) -> int:
        return math.prod(self.leading[:-1])

    @cached_property
    def bands(self) -> int:
        """In each matrix."""
        return ceil_div(self.matrix_rows, BAND)

    def shape_for(self, buffer: Buffer, block_size: int | None) -> tuple[int, ...]:
        """The shape of that buffer's tensor."""
        if buffer.per is None:
            return self.shape_of(buffer.span(block_size))
        if buffer.per == "row":
            return (*self.leading, 1)
        return (*self.leading[:-1], self.bands if buffer.per == "band" else 1, self.row_length)

    def shape_of(self, span: int) -> tuple[int, ...]:
        """The shape of a tensor with one entry for every `span` elements of each row."""
        return (1,) if span == WHOLE_TENSOR else (*self.leading, ceil_div(self.row_length, span))

    def of_piece(self, piece: Piece) -> Layout:
        """A piece has some whole matrices, or lies inside one."""
        matrices = piece.rows // self.matrix_rows
        leading = (matrices, self.matrix_rows) if matrices > 1 else (piece.rows,)
        return Layout(leading, (piece.row_length,))

    def entries_of(self, piece: Piece, buffer: Buffer, block_size: int | None) -> slice:
        """Where a piece lies in that buffer's tensor, once flattened."""
        if (span := buffer.span(block_size)) == WHOLE_TENSOR:
            return slice(0, 1)
        row, column = divmod(piece.first_element, self.row_length)
        matrix, in_matrix = divmod(row, self.matrix_rows)
        first = {
            None: row * ceil_div(self.row_length, span) + column // span,
            "row": row,
            "column": matrix * self.row_length + column,
            "band": (matrix * self.bands + in_matrix // BAND) * self.row_length,
        }[buffer.per]
        return slice(first, first + math.prod(self.of_piece(piece).shape_for(buffer, block_size)))

    def pieces(self, limit: int, block_size: int, whole_bands: bool = False) -> Iterator[Piece]:
        """Cover the tensor with pieces of about `limit` elements, cut between blocks or bands."""
        if whole_bands:
            limit = max(limit // (BAND * self.row_length), 1) * BAND * self.row_length
        dims = self.leading + self.trailing
        if self.size <= limit:
            yield Piece((), self.rows, self.row_length, 0)
            return
        # Slice the first dimension whose entries are small enough, and loop over earlier ones.
        in_row = len(self.leading)
        axis = next((i for i in range(in_row) if math.prod(dims[i + 1 :]) <= limit), in_row)
        entry = math.prod(dims[axis + 1 :])
        stride = limit // entry
        if axis == in_row:
            stride = max(stride // block_size, 1) * block_size
        first = 0
        for outer in itertools.product(*map(range, dims[:axis])):
            for start in range(0, dims[axis], stride):
                size = min(stride, dims[axis] - start) * entry
                length = min(size, self.row_length)
                where: tuple[int | slice, ...] = (*outer, slice(start, start + stride))
                yield Piece(where, size // length, length, first)
                first += size


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def real_view(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as its layout sees it: complex numbers become a last dimension of two."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
