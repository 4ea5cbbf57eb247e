"""A graph as a Triton function, with the shape of its tiles."""

import hashlib
import linecache
from enum import Enum
from typing import Any

import triton
import triton.language as tl

from lowbit.backends.triton.source import NAME, Style, print_kernel
from lowbit.ir.expr import Graph, Level
from lowbit.ir.layout import BAND

_TILE_SIZE = 2048  # elements, or one block if that is larger
# Each thread finds its tensor and scales anew. At 8, that costs a third more instructions.
_PER_THREAD = 16
_FEWEST_LANES = 32  # so that neighbouring threads cover whole cache lines of the weight
_LOAD_BYTES = 16
# After the lanes, older versions spread the first axis over threads, and newer ones the second.
# The wrong order computes the same, with a quarter more instructions.
_BLOCKS_FIRST = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 7)


class Variant(Enum):
    """Each job runs with the first of these that it can."""

    FULL_BLOCKS = "aligned, with no gaps, and with rows that are multiples of the tile's width"
    ALIGNED = "with rows and addresses that are multiples of a 128-bit load of the weight"
    UNALIGNED = "any other"


class Program:
    """For rows of at most `width` elements, or any rows if that is a whole block.

    Attributes:
        vector: the elements in one 128-bit load of the weight.
        functions: for each variant. Triton compiles one when it is first called.
    """

    def __init__(self, graph: Graph, width: int, for_nvidia: bool) -> None:
        self.width, self.block_size = width, graph.block_size or width
        self.tile_blocks = max(_TILE_SIZE // width, 1)
        if graph.has_bands:
            self.tile_blocks = min(self.tile_blocks, BAND)
        first = next(x for x in graph.buffers if x.level == Level.ELEMENT and not x.per)
        self.vector = min(_LOAD_BYTES // first.dtype.itemsize, 8)
        self.functions = {}
        for variant in Variant:
            full_blocks = variant is Variant.FULL_BLOCKS and not graph.has_matrices
            style = Style(_BLOCKS_FIRST, for_nvidia, full_blocks)
            text, self.levels = print_kernel(graph, self.block_size, style)
            self.functions[variant] = triton.jit(
                _define(text), do_not_specialize=["first_changing"]
            )

    def options(self, warp_size: int) -> dict[str, Any]:
        return {
            "num_warps": self.tile_blocks * self.width // (_PER_THREAD * warp_size),
            # Fusing at will could differ between the variants, and so between equal runs.
            "enable_fp_fusion": False,
        }

    def constants(self, variant: Variant) -> dict[str, int]:
        vector = 1 if variant is Variant.UNALIGNED else self.vector
        lanes = max(self.width * vector // _PER_THREAD, min(self.width, _FEWEST_LANES))
        shape = {"CHUNKS": self.width // lanes, "BLOCKS": self.tile_blocks, "LANES": lanes}
        return {**shape, "VECTOR": vector}


def is_interpreted() -> bool:
    """Does Triton run the functions that are made now in its interpreter?"""
    return not isinstance(triton.jit(_define(f"def {NAME}(): pass\n")), triton.JITFunction)


def _define(text: str) -> Any:
    """Triton reads a function's source back through `inspect`, which looks in `linecache`."""
    filename = f"<lowbit-{hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    scope: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(text, filename, "exec"), scope)
    return scope[NAME]
