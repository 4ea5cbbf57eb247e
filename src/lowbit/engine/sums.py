"""Sums over each of many tensors, or over their rows and columns.

A kernel writes one sum for each block, or for each column of a band, into scratch memory. torch
adds those up in float64. Rounded to fp32, the result then does not show how threads shared the
work.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate

import torch
from torch import Tensor

from lowbit.backends.base import Kernel
from lowbit.backends.jobs import Column, Inputs, Region, Slices
from lowbit.backends.tensors import ints_on
from lowbit.formats.base import Per
from lowbit.ir.expr import Buffer, Level
from lowbit.ir.layout import Layout
from lowbit.sharding.shard import Shard

#: In one launch, unless one tensor has more. On a GPU, each launch costs host time.
_MOST_BLOCKS, _MOST_BLOCKS_ON_A_GPU = 1 << 18, 1 << 21


class _Launch:
    """For a run of the tensors, whose sums fit into the scratch memory."""

    def __init__(
        self, kernel: Kernel, layouts: Sequence[Layout], tensors: slice, share_launch: bool
    ) -> None:
        self._kernel, self._tensors = kernel, tensors
        self._regions = list(map(Region, layouts[tensors]))
        self._launcher = kernel.launcher(self._regions) if share_launch else None
        self._is_for_all = len(self._regions) == len(layouts)
        #: How many blocks each of its tensors has.
        self.sizes = [_blocks(kernel, layout) for layout in layouts[tensors]]

    def run(self, inputs: Inputs, outputs: Mapping[str, Column]) -> None:
        own = (inputs if self._is_for_all else inputs.only(self._tensors)).with_tensors(outputs)
        if self._launcher:
            self._launcher(own)
        else:
            self._kernel.run(own.jobs(self._regions))


def _blocks(kernel: Kernel, layout: Layout) -> int:
    assert kernel.graph.block_size is not None
    return torch.Size(layout.shape_of(kernel.graph.block_size)).numel()


def _launches(kernel: Kernel, layouts: Sequence[Layout], share_launch: bool) -> Iterator[_Launch]:
    most = _MOST_BLOCKS if kernel.device.type == "cpu" else _MOST_BLOCKS_ON_A_GPU
    start, total = 0, 0
    for i, count in enumerate(_blocks(kernel, layout) for layout in layouts):
        if total and total + count > most:
            yield _Launch(kernel, layouts, slice(start, i), share_launch)
            start, total = i, 0
        total += count
    yield _Launch(kernel, layouts, slice(start, len(layouts)), share_launch)


class BlockSums:
    """Runs a kernel that writes only sums per block, on tensors of these layouts."""

    def __init__(self, kernel: Kernel, layouts: Sequence[Layout], share_launch: bool) -> None:
        self._graph, self._device = kernel.graph, kernel.device
        self._launches = []
        for launch in _launches(kernel, layouts, share_launch):
            sizes = launch.sizes * len(self._graph.written)
            lengths = ints_on(self._device, sizes) if len(launch.sizes) > 1 else None
            self._launches.append((launch, list(accumulate(launch.sizes, initial=0)), lengths))

    def per_tensor(self, inputs: Inputs) -> Tensor:
        """This rank's sums: a row for each buffer that it writes, and a column for each tensor."""
        found = [self._run(inputs, *launch) for launch in self._launches]
        return torch.cat(found, 1) if len(found) > 1 else found[0]

    def _run(
        self, inputs: Inputs, launch: _Launch, edges: list[int], lengths: Tensor | None
    ) -> Tensor:
        names, wide = self._graph.written, widest_float(self._device)
        dtype = self._graph.float_dtype
        scratch = torch.zeros(len(names), edges[-1], dtype=dtype, device=self._device)
        outputs = (Slices(row, edges[:-1], launch.sizes) for row in scratch.unbind())
        launch.run(inputs, dict(zip(names, outputs, strict=True)))
        if lengths is None:
            return scratch.sum(1, keepdim=True, dtype=wide)
        sums = torch.segment_reduce(scratch.view(-1).to(wide), "sum", lengths=lengths, unsafe=True)
        return sums.view(len(names), -1)


class MatrixSums:
    """Runs a pass on `count` tensors of one shape. `pers` says what each buffer's sums are for."""

    def __init__(
        self, kernel: Kernel, pers: Mapping[Buffer, Per], shard: Shard, count: int, shares: bool
    ) -> None:
        layout, size, dims = shard.layout(), kernel.graph.block_size, len(shard.whole)
        self._device, self._launches = kernel.device, [*_launches(kernel, [layout] * count, shares)]
        self._shards = [shard.stacked(count, per.summed_dims(dims)) for per in pers.values()]
        #: For each buffer, one tensor's scratch memory, and the dimensions to sum in a stack of it.
        self._scratch = []
        for buffer, per in pers.items():
            is_spread = buffer.level == Level.ELEMENT and not buffer.per
            shape = shard.shape if is_spread else layout.shape_for(buffer, size)
            self._scratch.append((buffer, shape, [dim + 1 for dim in per.summed_dims(len(shape))]))

    def per_tensor(self, inputs: Inputs) -> list[Tensor]:
        """This rank's sums, stacked, in the whole tensor's dimensions. Other ranks' rows get 0."""
        parts = [self._run(inputs, launch) for launch in self._launches]
        found = []
        for shard, sums in zip(self._shards, zip(*parts, strict=True), strict=True):
            joined = torch.cat(sums) if len(sums) > 1 else sums[0]
            found.append(shard.in_zeros(joined.view(shard.shape)))
        return found

    def _run(self, inputs: Inputs, launch: _Launch) -> list[Tensor]:
        count, device, wide = len(launch.sizes), self._device, widest_float(self._device)
        scratch = {
            buffer.name: torch.empty(count, *shape, dtype=buffer.dtype, device=device)
            for buffer, shape, _ in self._scratch
        }
        launch.run(inputs, {name: Slices.of_each_row(x) for name, x in scratch.items()})
        return [
            values.sum(dims, dtype=wide) if dims else values.to(wide)
            for values, (_, _, dims) in zip(scratch.values(), self._scratch, strict=True)
        ]


@cache
def widest_float(device: torch.device) -> torch.dtype:
    """Apple's GPUs and some of Intel's have no float64."""
    lacks = device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64
    return torch.float32 if lacks or device.type == "mps" else torch.float64
