"""Sums over each of many tensors, and over the ranks that hold their shards.

A kernel writes one sum for each block into scratch memory, and torch adds those up in float64.
Rounded to fp32, the result then does not show how threads or ranks shared the work.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from lowbit.backends.base import Kernel
from lowbit.backends.jobs import Inputs, Region, Slices
from lowbit.backends.tensors import ints_on
from lowbit.ir.layout import Layout

_MOST_BLOCKS = 1 << 18  # in one launch, unless one tensor has more


class BlockSums:
    """Runs a kernel that writes only sums per block, on tensors of these layouts."""

    def __init__(self, kernel: Kernel, layouts: Sequence[Layout], share_launch: bool) -> None:
        size = kernel.graph.block_size
        assert size is not None
        blocks = [torch.Size(layout.shape_of(size)).numel() for layout in layouts]
        self._launches = [
            _Launch(kernel, layouts, blocks, tensors, share_launch) for tensors in _split(blocks)
        ]

    def per_tensor(self, inputs: Inputs) -> Tensor:
        """This rank's sums: a row for each buffer that it writes, and a column for each tensor."""
        found = [launch.per_tensor(inputs) for launch in self._launches]
        return torch.cat(found, 1) if len(found) > 1 else found[0]


def _split(blocks: Sequence[int]) -> Iterator[slice]:
    """Runs of tensors whose sums fit into one launch's scratch memory."""
    start, total = 0, 0
    for i, count in enumerate(blocks):
        if total and total + count > _MOST_BLOCKS:
            yield slice(start, i)
            start, total = i, 0
        total += count
    yield slice(start, len(blocks))


class _Launch:
    def __init__(
        self,
        kernel: Kernel,
        layouts: Sequence[Layout],
        blocks: Sequence[int],
        tensors: slice,
        share_launch: bool,
    ) -> None:
        self._kernel, self._tensors, self._sizes = kernel, tensors, blocks[tensors]
        self._is_for_all = len(self._sizes) == len(blocks)
        *self._starts, self._total = accumulate(self._sizes, initial=0)
        self._regions = list(map(Region, layouts[tensors]))
        self._launcher = kernel.launcher(self._regions) if share_launch else None
        self._lengths = None
        if len(self._sizes) > 1:
            lengths = [*self._sizes] * len(kernel.graph.written)
            self._lengths = ints_on(kernel.device, lengths)

    def per_tensor(self, inputs: Inputs) -> Tensor:
        graph, device = self._kernel.graph, self._kernel.device
        scratch = torch.zeros(
            len(graph.written), self._total, dtype=graph.float_dtype, device=device
        )
        own = inputs if self._is_for_all else inputs.only(self._tensors)
        outputs = (Slices(row, self._starts, self._sizes) for row in scratch.unbind())
        own = own.with_tensors(dict(zip(graph.written, outputs, strict=True)))
        own = own._replace(skip=None)  # a skipped step's norm must not look like zero
        if self._launcher:
            self._launcher(own)
        else:
            self._kernel.run(own.jobs(self._regions))
        if self._lengths is None:
            return scratch.sum(1, keepdim=True, dtype=widest_float(device))
        wide = scratch.view(-1).to(widest_float(device))
        sums = torch.segment_reduce(wide, "sum", lengths=self._lengths, unsafe=True)
        return sums.view(len(graph.written), -1)


@cache
def widest_float(device: torch.device) -> torch.dtype:
    """Apple's GPUs and some of Intel's have no float64."""
    lacks = device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64
    return torch.float32 if lacks or device.type == "mps" else torch.float64
