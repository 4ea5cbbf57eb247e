"""Move one parameter's slots from one storage to another."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from lowbit.backends import kernel_for
from lowbit.backends.base import Job
from lowbit.backends.tensors import plain_tensor
from lowbit.engine.tracing import recode_graph
from lowbit.ir.layout import real_view
from lowbit.state.shard import Shard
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
        [real_view(tensor) for tensor in (*inputs.values(), *outputs.values())],
        shard.layout(source.dtype.is_complex),
        {EPS: eps},
        noise_key or 0,
    )
    graph = recode_graph(source, target, "nearest" if noise_key is None else "stochastic")
    kernel_for(graph, device, backend, job.layout.row_length).run([job])
    return outputs
