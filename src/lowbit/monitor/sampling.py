"""Read single elements of a step's tensors in fp32, however they are stored."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from lowbit.backends import kernel_for
from lowbit.backends.base import Job
from lowbit.ir.expr import WHOLE_TENSOR, Buffer
from lowbit.ir.layout import Layout, ceil_div
from lowbit.state.recode import recode
from lowbit.state.shard import Shard
from lowbit.state.storage import Storage
from lowbit.state.weight import Weight, join_graph


def read_weight(
    weight: Weight, tensors: Sequence[Tensor], positions: Tensor, out: Tensor, backend: str
) -> None:
    """With its residual, if it has one."""
    if not weight.residual:
        out.copy_(tensors[0].take(positions))
        return
    layout = Layout.of(out.shape)
    parts = [tensors[0].take(positions), _entries(tensors[1], weight.buffers[1], positions)]
    kernel = kernel_for(join_graph(weight), out.device, backend, layout.row_length)
    kernel.run([Job([*parts, out], layout, {}, 0)])


def read_slots(
    storage: Storage, tensors: Sequence[Tensor], layout: Layout, positions: Tensor, backend: str
) -> list[Tensor]:
    """Each element becomes a row of its own, with its block's scales, and is decoded so."""
    if storage.encoding is None:
        return [x.take(positions.to(x.device)).to(positions.device) for x in tensors]
    rows, columns = positions // layout.row_length, positions % layout.row_length
    shard, picked = Shard((len(positions), 1)), {}
    for buffer, spec, tensor in zip(storage.buffers, storage.specs(shard), tensors, strict=True):
        if (span := buffer.span(storage.block_size)) != WHOLE_TENSOR:
            entries = rows * ceil_div(layout.row_length, span) + columns // span
            tensor = _entries(tensor, buffer, entries)
        if bits := buffer.packed_bits:
            tensor = (tensor >> (columns % span * bits).to(tensor.dtype)) & (2**bits - 1)
        picked[spec.key] = tensor.view(spec.dtype).view(spec.shape)
    dense = recode(
        picked, storage, replace(storage, encoding=None), shard, positions.device, backend
    )
    return [values.view(-1) for values in dense.values()]


def _entries(tensor: Tensor, buffer: Buffer, positions: Tensor) -> Tensor:
    """The tensor may be on the host."""
    flat = tensor.view(-1).view(buffer.dtype)
    return flat.take(positions.to(flat.device)).to(positions.device)
