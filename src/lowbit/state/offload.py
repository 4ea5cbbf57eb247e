"""Where a parameter's state is kept between steps."""

import torch

from lowbit.backends import staging
from lowbit.backends.tensors import plain_tensor

_HOST = torch.device("cpu")


def is_offloaded(device: torch.device, offload: bool) -> bool:
    """Is the state of a parameter on that device apart from it? Not where memory is shared."""
    return offload and staging.has_own_memory(device)


def state_device(device: torch.device, offload: bool) -> torch.device:
    """The device that holds the state of a parameter on that device."""
    return _HOST if is_offloaded(device, offload) else device


@torch.inference_mode(False)
def on_state_device(tensor: torch.Tensor, device: torch.device, offload: bool) -> torch.Tensor:
    """The tensor, or a copy, as state of a parameter on that device."""
    moved = plain_tensor(tensor, tensor.dtype, state_device(device, offload), copy=False)
    # Only pinned memory can be copied while a kernel runs.
    return moved.pin_memory() if moved.device != device else moved
