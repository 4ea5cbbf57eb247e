"""The number that keeps a parameter's rounding noise from repeating.

The noise follows from the seed, this number and the step. An optimizer that is rebuilt or
cleared counts its steps from 1 again. If it drew the same noise again too, the same elements
would be rounded up every time, and half-precision weights would run away.

So a parameter starts with its position as its number, and the first step that needs noise mixes
in a checksum of the weight. Replicas and shards agree on that, and it is saved with the state.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from lowbit.backends import kernel_for
from lowbit.backends.base import Job
from lowbit.engine.plan import numbered_in_whole
from lowbit.engine.tracing import DEFAULT_BLOCK_SIZE, checksum_graph
from lowbit.ir.layout import real_view
from lowbit.state import dtensors
from lowbit.state.weight import Weight

#: Numbers that include a checksum lie from here to twice this. Positions are far smaller.
_FIRST_MIXED = 1 << 52
# Among this many elements with a gradient, some move at every step of any usual size.
_MAY_STAND_STILL = 1 << 16
_LOADS_FOR_A_WARNING = 5


def needs_mixing(number: int, steps_taken: int) -> bool:
    """It does again if other code has set the step counter back to zero."""
    return number < _FIRST_MIXED or steps_taken == 0


def may_stand_still(param: torch.Tensor, weight: Weight) -> bool:
    """Might rounding leave the whole tensor as it was? Its checksum would then repeat for good."""
    return weight.is_rounded and param.numel() < _MAY_STAND_STILL


def mixed_number(
    number: int,
    param: torch.Tensor,
    weight: Weight,
    tensors: Sequence[torch.Tensor],
    grad: torch.Tensor | None,
    backend: str,
) -> int:
    """This waits for the device, and every rank that holds a shard must call it.

    Args:
        number: the parameter's number so far.
        param: the parameter.
        weight: how it is stored.
        tensors: this rank's part of the weight, and of its residual if it has one.
        grad: this rank's part of the gradient, for a weight that `may_stand_still`. Only its
            signs count, because replicas' gradients can differ in their last bits.
        backend: the optimizer's option.
    """
    if param.is_meta:
        return number
    total = _checksum(param, weight, tensors, backend)
    if grad is not None:
        signs = (grad > 0).to(weight.dtype)
        total = total + 3 * _checksum(param, Weight(weight.dtype), [signs], backend)
    checksum = int(dtensors.sum_over_parts(total, param)) % 2**32
    return _FIRST_MIXED + (number * 0x9E3779B97F4A7C15 + checksum) % _FIRST_MIXED


class ReplayWatch(NamedTuple):
    """Warns of a program that keeps going back to one saved state.

    A resume is exact, so each such round draws the same noise. That is right if the weights go
    back too, and we cannot tell whether they do.
    """

    noise: tuple[Any, ...] = ()  # where the noise of rounded weights stood after the last load
    loads: int = 0

    def after_loading(
        self, groups: Sequence[Mapping[str, Any]], states: Mapping[Any, Any]
    ) -> "ReplayWatch":
        noise = tuple(
            (group["seed"], state["number"], int(state["step"]))
            for group in groups
            for param in group["params"]
            if Weight.of(param.dtype, group["master_bits"]).is_rounded
            and "number" in (state := states.get(param, {}))
            and not needs_mixing(state["number"], int(state["step"]))
        )
        loads = self.loads + 1 if noise == self.noise else 1
        if noise and loads == _LOADS_FOR_A_WARNING:
            warnings.warn(
                f"this optimizer has loaded the same state {loads} times, and draws the same "
                "rounding noise after each. Unless the weights are set back too, half-precision "
                "ones will run away; give each group a new 'seed' after loading",
                stacklevel=3,
            )
        return ReplayWatch(noise, loads)


def _checksum(
    param: torch.Tensor, weight: Weight, tensors: Sequence[torch.Tensor], backend: str
) -> torch.Tensor:
    """Of this rank's part. Its low 32 bits add up over the parts, however those are cut."""
    layout = dtensors.shard_of(param).layout(param.is_complex())
    inputs = [real_view(tensor).to(param.device) for tensor in tensors]
    jobs = []
    for job in numbered_in_whole(Job(inputs, layout, {}, 0), param):
        shape = job.layout.shape_of(DEFAULT_BLOCK_SIZE)
        sums = torch.zeros(shape, dtype=torch.int32, device=param.device)
        jobs.append(job._replace(tensors=[*job.tensors, sums]))
    kernel_for(checksum_graph(weight), param.device, backend, layout.row_length).run(jobs)
    return torch.stack([job.tensors[-1].sum(dtype=torch.int32) for job in jobs]).sum()
