"""Average blocks of gradients over ranks, sending about a byte per value each way.

Every block has an owner, which gets each rank's codes for it, averages them, and sends the
result's codes to all. So a rank sends its gradient's size twice at most, however many there are.
"""

from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from lowbit.engine.tracing import gradient_storage
from lowbit.sharding.shard import Shard
from lowbit.state.recode import recode
from lowbit.state.storage import Encoding

BLOCK = 128

_PACKED = gradient_storage(torch.float32, Encoding("auto", 8, BLOCK))
_DENSE = replace(_PACKED, encoding=None)


def average(blocks: Tensor, group: "dist.ProcessGroup") -> tuple[Tensor, Future[Tensor]]:
    """Start to average fp32 blocks of shape (ranks * n, BLOCK). Each rank owns n in turn.

    Returns what this rank's rounding lost, in the units of its own gradient, and the average.
    """
    ranks, rank = group.size(), group.rank()
    sent = _encode(blocks)
    lost = blocks.sub_(_decode(sent))
    received = torch.empty_like(sent)
    # Not chained to a future: ranks could then start the buckets' collectives in different orders.
    dist.all_to_all_single(received, sent, group=group)
    mean = _decode(received).div_(ranks).unflatten(0, (ranks, -1)).sum(0)
    own = _encode(mean)
    lost.unflatten(0, (ranks, -1))[rank].add_(mean.sub_(_decode(own)), alpha=ranks)
    work = dist.all_gather(list(received.chunk(ranks)), own, group=group, async_op=True)

    def decoded(gathered: Future[list[Tensor]]) -> Tensor:
        gathered.wait()  # raises if it failed
        if not received.is_cpu:  # a callback has a stream of its own, and outlives this memory
            received.record_stream(torch.accelerator.current_stream(received.device))
        return _decode(received)

    return lost, work.get_future().then(decoded)


def _encode(blocks: Tensor) -> Tensor:
    """A row of bytes for each block: its codes, then its scale."""
    [slot] = _DENSE.slots
    parts = recode({slot.name: blocks}, _DENSE, _PACKED, Shard(blocks.shape), blocks.device)
    return torch.cat([part.view(torch.uint8) for part in parts.values()], 1)


def _decode(rows: Tensor) -> Tensor:
    specs = _PACKED.specs(shard := Shard((len(rows), BLOCK)))
    columns = rows.split([spec.shape[1] * spec.dtype.itemsize for spec in specs], 1)
    parts = {
        spec.key: part.clone(memory_format=torch.contiguous_format).view(spec.dtype)
        for spec, part in zip(specs, columns, strict=True)
    }
    [blocks] = recode(parts, _PACKED, _DENSE, shard, rows.device).values()
    return blocks
