"""Read single elements of a step's tensors in fp32, however they are stored."""

from dataclasses import replace

from torch import Tensor

from lowbit.backends import kernel_for
from lowbit.backends.jobs import Job
from lowbit.formats.int8_weight import INT8_WEIGHT, SCALES
from lowbit.formats.weights import WEIGHT
from lowbit.ir.expr import WHOLE_TENSOR, Buffer, Level
from lowbit.ir.layout import Layout, ceil_div
from lowbit.sharding.shard import Shard
from lowbit.state.int8 import packing
from lowbit.state.recode import recode
from lowbit.state.storage import Storage
from lowbit.state.weight import MASTER, Weight, join_graph


def read_weight(weight: Weight, job: Job, positions: Tensor, out: Tensor, backend: str) -> None:
    """Write the job's weight at those positions to `out`, with its residual if it has one."""
    picked = {WEIGHT: job.tensors[WEIGHT].take(positions)}
    if weight.is_int8:  # each element becomes a row of its own
        blocks = _entries_of(job.layout, positions, INT8_WEIGHT.block_size)
        scales = job.tensors[SCALES].take(blocks)
        out.copy_(packing.decode(picked[WEIGHT][:, None], scales[:, None], out.dtype)[:, 0])
        return
    if not weight.residual:
        out.copy_(picked[WEIGHT])
        return
    picked |= {x.name: _entries(job.tensors[x.name], x, positions) for x in weight.buffers[1:]}
    layout = Layout.of(out.shape)
    kernel = kernel_for(join_graph(weight), out.device, backend, layout.row_length)
    kernel.run([Job({**picked, MASTER.name: out}, layout)])


def read_input(buffer: Buffer, job: Job, positions: Tensor) -> Tensor:
    """What an earlier phase has given the elements at those positions, or the whole tensor."""
    values, layout = job.tensors[buffer.name], job.layout
    if buffer.level == Level.TENSOR:
        return values
    rows, columns = positions // layout.row_length, positions % layout.row_length
    in_all_columns = rows // layout.matrix_rows * layout.row_length + columns
    return values.take({None: positions, "row": rows, "column": in_all_columns}[buffer.per])


def read_slots(storage: Storage, job: Job, positions: Tensor, backend: str) -> dict[str, Tensor]:
    """Each element becomes a row of its own, with its block's scales, and is decoded so."""
    layout = job.layout
    if storage.encoding is None:
        held = {slot.name: job.tensors[slot.name] for slot in storage.slots}
        return {k: x.take(positions.to(x.device)).to(positions.device) for k, x in held.items()}
    columns = positions % layout.row_length
    shard, picked = Shard((len(positions), 1)), {}
    for buffer, spec in zip(storage.buffers, storage.specs(shard), strict=True):
        tensor = job.tensors[buffer.name]
        if (span := buffer.span(storage.block_size)) != WHOLE_TENSOR:
            tensor = _entries(tensor, buffer, _entries_of(layout, positions, span))
        if bits := buffer.packed_bits:
            tensor = (tensor >> (columns % span * bits).to(tensor.dtype)) & (2**bits - 1)
        picked[spec.key] = tensor.view(spec.dtype).view(spec.shape)
    dense = recode(
        picked, storage, replace(storage, encoding=None), shard, positions.device, backend
    )
    return {name: values.view(-1) for name, values in dense.items()}


def _entries_of(layout: Layout, positions: Tensor, span: int) -> Tensor:
    """Where those elements are in a tensor with one entry for every `span` elements of a row."""
    rows, columns = positions // layout.row_length, positions % layout.row_length
    return rows * ceil_div(layout.row_length, span) + columns // span


def _entries(tensor: Tensor, buffer: Buffer, positions: Tensor) -> Tensor:
    """The tensor may be on the host."""
    flat = tensor.view(-1).view(buffer.dtype)
    return flat.take(positions.to(flat.device)).to(positions.device)
