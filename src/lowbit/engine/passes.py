"""Splitting a traced rule into what kernels compute, and what is computed between them.

A rule writes `mean(x, per)` as if it were an ordinary operation. Each mean of values per element
needs a *pass*: a kernel that reads the parameter and writes sums. Means that do not depend on
each other share a pass. The *small values*, which are those per row, column or tensor, are computed
between kernels (see `small_values`), and reach later ones as inputs.
"""

from collections.abc import Mapping
from enum import Flag
from typing import NamedTuple

import torch

from lowbit.formats.base import Per, Slot
from lowbit.ir.expr import Buffer, Expr, Graph, Level, block_sum, in_order, load, with_args


class Extent(Flag):
    """The dimensions of a parameter along which a value can vary."""

    NONE = 0
    STACK = 1  # all but the last two
    ROWS = 2
    COLUMNS = 4
    ALL = 7


EXTENTS = {
    Per.TENSOR: Extent.NONE,
    Per.ROW: Extent.STACK | Extent.ROWS,
    Per.COLUMN: Extent.STACK | Extent.COLUMNS,
    Per.ELEMENT: Extent.ALL,
}


class Input(NamedTuple):
    """A small value that a kernel reads."""

    buffer: Buffer
    node: Expr
    per: Per


class Pass(NamedTuple):
    graph: Graph
    means: Mapping[Buffer, Expr]  # by the buffer that gets its sums


class Splitter:
    """Rewrites the expressions of one trace, so that kernels can compute them.

    Args:
        small_slots: by name.
        dtype: of small values.
        spreads: has every element its own copy of the values of its row and column? That takes
            scratch memory, and is for tensors whose rows a kernel cannot see.

    Attributes:
        inputs: by node, those that the rewritten expressions read.
    """

    def __init__(self, small_slots: Mapping[str, Slot], dtype: torch.dtype, spreads: bool) -> None:
        self._small_slots, self._dtype, self._spreads = small_slots, dtype, spreads
        self._extents: dict[Expr, Extent] = {}
        self._rewritten: dict[Expr, Expr] = {}
        self.inputs: dict[Expr, Input] = {}

    def extent(self, node: Expr) -> Extent:
        if node not in self._extents:
            found = Extent.ALL if not node.args and node.level > Level.TENSOR else Extent.NONE
            for arg in node.args:
                found |= self.extent(arg)
            if node.op == "mean":
                found &= EXTENTS[node.detail.per]
            elif self._is_small_slot(node):
                found = EXTENTS[self._small_slots[node.detail.name].per]
            self._extents[node] = found
        return self._extents[node]

    def for_kernel(self, node: Expr) -> Expr:
        """Arithmetic on values per tensor stays in the kernel, where it costs next to nothing."""
        if node not in self._rewritten:
            is_small = node.kind == "float" and self.extent(node) not in (Extent.NONE, Extent.ALL)
            if is_small or node.op == "mean" or self._is_small_slot(node):
                self._rewritten[node] = load(self._new_input(node))
            elif node.args:
                self._rewritten[node] = with_args(node, list(map(self.for_kernel, node.args)))
            else:
                self._rewritten[node] = node
        return self._rewritten[node]

    def means_by_pass(self, roots: list[Expr]) -> list[list[Expr]]:
        """The means of values per element, each in the earliest pass that can compute it."""
        passes_before: dict[Expr, int] = {}
        passes: dict[int, list[Expr]] = {}
        for node in in_order(roots):
            count = max((passes_before[arg] for arg in node.args), default=0)
            if node.op == "mean" and self.extent(node.args[0]) is Extent.ALL:
                passes.setdefault(count, []).append(node)
                count += 1
            passes_before[node] = count
        return [passes[pass_index] for pass_index in sorted(passes)]

    def store_for(self, mean: Expr, name: str) -> tuple[Buffer, Expr]:
        """What a pass writes, for torch to add up to that mean."""
        terms = self.for_kernel(mean.args[0])
        if self._spreads and mean.detail.per is not Per.TENSOR:
            return Buffer(name, self._dtype), terms
        if mean.detail.per is Per.COLUMN:
            return Buffer(name, self._dtype, per="band"), terms
        return Buffer(name, self._dtype, Level.BLOCK), block_sum(terms)

    def _is_small_slot(self, node: Expr) -> bool:
        return node.op == "load" and node.detail.name in self._small_slots

    def _new_input(self, node: Expr) -> Buffer:
        name, extent = f"small value {len(self.inputs)}", self.extent(node)
        if extent is Extent.NONE:
            per, buffer = Per.TENSOR, Buffer(name, self._dtype, Level.TENSOR)
        elif self._spreads:
            per, buffer = Per.ELEMENT, Buffer(name, self._dtype)
        elif Extent.COLUMNS in extent:
            per, buffer = Per.COLUMN, Buffer(name, self._dtype, per="column")
        else:
            per, buffer = Per.ROW, Buffer(name, self._dtype, Level.BLOCK, per="row")
        self.inputs[node] = Input(buffer, node, per)
        return buffer
