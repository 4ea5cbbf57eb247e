"""A parameter's noise id, which keeps its rounding noise from repeating.

The noise follows from the seed, this id and the step. An optimizer that is rebuilt or
cleared counts its steps from 1 again. If it drew the same noise again too, the same elements
would be rounded up every time, and half-precision weights would run away.

So a parameter starts with its index as its id, and the first step that needs noise mixes
in a checksum of the weight. Replicas and shards agree on that, and it is saved with the state,
under the key "number".
"""

from collections.abc import Mapping

import torch

from lowbit.backends import kernel_for
from lowbit.backends.jobs import Job
from lowbit.engine.tracing import CHECKSUMS, DEFAULT_BLOCK_SIZE, checksum_graph
from lowbit.formats.weights import WEIGHT
from lowbit.sharding import dtensors
from lowbit.sharding.sharded_jobs import with_global_indices
from lowbit.state.weight import Weight

#: Ids that include a checksum lie from here to twice this. Indices are far smaller.
_FIRST_MIXED = 1 << 52
# Among this many elements with a gradient, some move at every step of any usual size.
_MAY_STAND_STILL = 1 << 16


def needs_mixing(noise_id: int, steps_taken: int) -> bool:
    """It does again if other code has set the step counter back to zero."""
    return noise_id < _FIRST_MIXED or steps_taken == 0


def may_stand_still(param: torch.Tensor, weight: Weight) -> bool:
    """Might rounding leave the whole tensor as it was? Its checksum would then repeat for good."""
    return weight.is_rounded and param.numel() < _MAY_STAND_STILL


def mixed_noise_id(
    noise_id: int,
    param: torch.Tensor,
    weight: Weight,
    tensors: Mapping[str, torch.Tensor],
    grad: torch.Tensor | None,
    backend: str,
) -> int:
    """The id with a checksum mixed in. This waits for the device.

    Every rank that holds a shard must call it.

    Args:
        noise_id: the parameter's id so far.
        param: the parameter.
        weight: how it is stored.
        tensors: by the names of its buffers, this rank's part of the weight, as real values.
        grad: this rank's part of the gradient, for a weight that `may_stand_still`. Only its
            signs count, because replicas' gradients can differ in their last bits.
        backend: the optimizer's option.
    """
    if param.is_meta:
        return noise_id
    total = _checksum(param, weight, tensors, backend)
    if grad is not None:
        signs = (grad > 0).to(param.dtype)
        total = total + 3 * _checksum(param, Weight(param.dtype), {WEIGHT: signs}, backend)
    checksum = int(dtensors.sum_over_parts(total, param)) % 2**32
    return _FIRST_MIXED + (noise_id * 0x9E3779B97F4A7C15 + checksum) % _FIRST_MIXED


def _checksum(
    param: torch.Tensor, weight: Weight, tensors: Mapping[str, torch.Tensor], backend: str
) -> torch.Tensor:
    """Of this rank's part. Its low 32 bits add up over the parts, however those are cut."""
    graph, shard = checksum_graph(weight), dtensors.shard_of(param)
    layout = shard.layout(param.is_complex())
    inputs = {buffer.name: tensors[buffer.name].to(param.device) for buffer in weight.buffers}
    jobs = []
    for job in with_global_indices(graph, Job(inputs, layout), shard, param.is_complex()):
        shape = job.layout.shape_of(DEFAULT_BLOCK_SIZE)
        sums = torch.zeros(shape, dtype=torch.int32, device=param.device)
        jobs.append(job._replace(tensors={**job.tensors, CHECKSUMS: sums}))
    kernel_for(graph, param.device, backend, layout.row_length).run(jobs)
    return torch.stack([job.tensors[CHECKSUMS].sum(dtype=torch.int32) for job in jobs]).sum()
