"""A graph as a Triton function, with the shape of its tiles."""

import hashlib
import linecache
from typing import Any

import triton
import triton.language as tl

from lowbit.backends.triton.source import NAME, print_kernel
from lowbit.ir.expr import Graph, Level

_TILE_SIZE = 2048  # elements, or one block if that is larger
# Each thread finds its tensor and scales anew. At 8, that costs a third more instructions.
_PER_THREAD = 16
_FEWEST_LANES = 32  # so that neighbouring threads cover whole cache lines of the weight
_LOAD_BYTES = 16
# After the lanes, older versions spread the first axis over threads, and newer ones the second.
# The wrong order computes the same, with a quarter more instructions.
_BLOCKS_FIRST = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 7)


class Program:
    """For rows of at most `width` elements, or any rows if that is a whole block.

    Attributes:
        vector: the elements in one 128-bit load of the weight. The wide variant of the kernel
            needs rows and addresses that are multiples of it.
    """

    def __init__(self, graph: Graph, width: int) -> None:
        self.width, self.block_size = width, graph.block_size or width
        self.tile_blocks = max(_TILE_SIZE // width, 1)
        first = next(buffer for buffer in graph.buffers if buffer.level == Level.ELEMENT)
        self.vector = min(_LOAD_BYTES // first.dtype.itemsize, 8)
        source = print_kernel(graph, self.block_size, _BLOCKS_FIRST)
        self.levels = source.levels
        self.function = triton.jit(_define(source.text), do_not_specialize=["jobs"])

    def options(self, warp_size: int) -> dict[str, Any]:
        return {
            "num_warps": self.tile_blocks * self.width // (_PER_THREAD * warp_size),
            # Fusing at will could differ between the variants, and so between equal runs.
            "enable_fp_fusion": False,
        }

    @property
    def is_interpreted(self) -> bool:
        return not isinstance(self.function, triton.JITFunction)

    def constants(self, wide: bool) -> dict[str, int]:
        vector = self.vector if wide else 1
        lanes = max(self.width * vector // _PER_THREAD, min(self.width, _FEWEST_LANES))
        shape = {"CHUNKS": self.width // lanes, "BLOCKS": self.tile_blocks, "LANES": lanes}
        return {**shape, "VECTOR": vector}


def _define(text: str) -> Any:
    """Triton reads a function's source back through `inspect`, which looks in `linecache`."""
    filename = f"<lowbit-{hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    scope: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(text, filename, "exec"), scope)
    return scope[NAME]
