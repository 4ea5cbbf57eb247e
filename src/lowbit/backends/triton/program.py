"""A graph as a Triton function, with the shape of its tiles."""

import hashlib
import linecache
from typing import Any

import triton
import triton.language as tl

from lowbit.backends.triton.source import NAME, Style, print_kernel
from lowbit.backends.variants import Variant, vector_length
from lowbit.ir.expr import Graph, Level
from lowbit.ir.layout import BAND

_TILE_SIZE = 2048  # elements, or one block if that is larger
# Each thread finds its tensor and scales anew. At 8, that costs a third more instructions.
_PER_THREAD = 16
# Unaligned, a thread holds an address for each element and buffer. With more buffers than this, or
# more bytes for an element, it takes half as many elements. That costs a tenth more instructions,
# and spills no register.
_MOST_UNALIGNED_BUFFERS, _MOST_UNALIGNED_BYTES = 7, 16
_FEWEST_LANES = 32  # so that neighbouring threads cover whole cache lines of the weight
# After the lanes, older versions spread the first axis over threads, and newer ones the second.
# The wrong order computes the same, with a quarter more instructions.
_BLOCKS_FIRST = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 7)


class Program:
    """One variant, for rows of at most `width` elements, or any rows if that is a whole block.

    Attributes:
        function: Triton compiles it when it is first called.
        constants: its arguments that are known by then.
    """

    def __init__(self, graph: Graph, width: int, variant: Variant, for_nvidia: bool) -> None:
        self.width, self.block_size = width, graph.block_size or width
        self.tile_blocks = max(_TILE_SIZE // width, 1)
        if graph.has_bands:
            self.tile_blocks = min(self.tile_blocks, BAND)
        style = Style(_BLOCKS_FIRST, for_nvidia, full_blocks=variant is Variant.FULL_BLOCKS)
        text, self.levels = print_kernel(graph, self.block_size, style)
        self.function = triton.jit(_define(text), do_not_specialize=["first_changing"])
        self._is_compiled = isinstance(self.function, triton.JITFunction)
        vector = 1 if variant is Variant.UNALIGNED else vector_length(graph)
        is_crowded = variant is Variant.UNALIGNED and _has_much_to_load(graph)
        is_crowded &= width <= _TILE_SIZE  # more than 256 threads would each get fewer registers
        self._per_thread = _PER_THREAD // 2 if is_crowded else _PER_THREAD
        # Left to itself, NVIDIA's assembler would then spill a little in order to stay at 128.
        self._registers = {"maxnreg": 255} if is_crowded and for_nvidia else {}
        lanes = max(width * vector // self._per_thread, min(width, _FEWEST_LANES))
        shape = {"CHUNKS": width // lanes, "BLOCKS": self.tile_blocks, "LANES": lanes}
        self.constants = {**shape, "VECTOR": vector}

    def options(self, warp_size: int) -> dict[str, Any]:
        return {
            "num_warps": self.tile_blocks * self.width // (self._per_thread * warp_size),
            # Fusing at will could differ between the variants, and so between equal runs.
            "enable_fp_fusion": False,
            # Hashes wrap around. Under TRITON_DEBUG=1, an assertion would end the CUDA context.
            # The interpreter of Triton 3.2 does not know this option.
            **({"sanitize_overflow": False} if self._is_compiled else {}),
            **self._registers,
        }


def _has_much_to_load(graph: Graph) -> bool:
    element_bytes = sum(x.dtype.itemsize for x in graph.buffers if x.level == Level.ELEMENT)
    return len(graph.buffers) > _MOST_UNALIGNED_BUFFERS or element_bytes > _MOST_UNALIGNED_BYTES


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
