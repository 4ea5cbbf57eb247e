"""The variants of a GPU kernel, which is quicker the more it may assume of its jobs."""

from enum import IntEnum

from lowbit.backends.jobs import Region
from lowbit.backends.table import rows_of
from lowbit.ir.expr import Graph, Level

_LOAD_BYTES = 16


class Variant(IntEnum):
    """Each can run all the jobs that an earlier one can. A kernel for the CPU runs any."""

    FULL_BLOCKS = 0  # aligned, with no gaps, and with rows that are multiples of the tile's width
    ALIGNED = 1  # with rows and addresses that are multiples of a 128-bit load of the weight
    UNALIGNED = 2  # any job


def vector_length(graph: Graph) -> int:
    """The elements in one 128-bit load of the weight."""
    first = next(x for x in graph.buffers if x.level == Level.ELEMENT and not x.per)
    return min(_LOAD_BYTES // first.dtype.itemsize, 8)


def quickest_variant(graph: Graph, width: int, region: Region) -> Variant:
    """The first one that can run a job of that shape, if its addresses are aligned."""
    _, length = rows_of(graph, region)
    if length % vector_length(graph):
        return Variant.UNALIGNED
    is_full = not region.row_gap and not length % width and not graph.has_matrices
    return Variant.FULL_BLOCKS if is_full else Variant.ALIGNED
