"""Move one parameter's slots from one storage to another."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import torch

from lowbit.backends import kernel_for
from lowbit.backends.jobs import Job
from lowbit.backends.tensors import plain_tensor
from lowbit.ir.expr import Graph
from lowbit.ir.layout import real_view
from lowbit.sharding.shard import Shard
from lowbit.state.storage import EPS, Storage

_SINGLE = {False: torch.float32, True: torch.complex64}


@torch.inference_mode(False)
@torch.no_grad()
def recode(
    tensors: Mapping[str, torch.Tensor],
    source: Storage,
    target: Storage,
    shard: Shard,
    device: torch.device,
    backend: str = "auto",
    eps: float | torch.Tensor = 0.0,
    noise_key: int | None = None,
) -> dict[str, torch.Tensor]:
    """New tensors on `device` that share no memory with the old. No key: round to nearest."""
    if source.small_slots:
        dtype = target.dtype.to_real()
        small = {key: plain_tensor(tensors[key], dtype, device, True) for key in source.small_slots}
        source, target = (replace(x, slots=x.element_slots) for x in (source, target))
        return recode(tensors, source, target, shard, device, backend, eps, noise_key) | small
    same = source.buffers == target.buffers
    double = target.dtype.to_real() == torch.float64
    if source.encoding and not same and (target.encoding or double):
        # A graph has one block size, and formats work in fp32: go through fp32 values.
        single = Storage(source.slots, None, _SINGLE[target.dtype.is_complex])
        tensors = recode(tensors, source, single, shard, device, backend)
        return recode(tensors, replace(target, encoding=None), target, shard, device, backend, eps)
    specs = source.specs(shard)
    inputs = {spec.key: plain_tensor(tensors[spec.key], spec.dtype, device, same) for spec in specs}
    if same:
        return inputs
    outputs = target.zeros(shard, device)
    job = Job(
        {key: real_view(tensor) for key, tensor in (inputs | outputs).items()},
        shard.layout(source.dtype.is_complex),
        {EPS: eps},
        noise_key or 0,
    )
    graph = _recode_graph(source, target, "nearest" if noise_key is None else "stochastic")
    kernel_for(graph, device, backend, job.layout.row_length).run([job])
    return outputs


@cache
def _recode_graph(source: Storage, target: Storage, rounding: str) -> Graph:
    """Quantize or dequantize: one side is unquantized."""
    stores = target.encode(source.decode(), None, rounding)
    block_size = source.block_size or target.block_size
    return Graph(stores, block_size, (*source.buffers, *target.buffers), source.samples())
