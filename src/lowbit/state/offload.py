"""Where a parameter's state is kept between steps."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import torch

from lowbit.backends import staging
from lowbit.backends.tensors import is_plain, plain_tensor
from lowbit.sharding.dtensors import local

_HOST = torch.device("cpu")

_offloaded_memory: WeakSet[torch.UntypedStorage] = WeakSet()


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
    if moved.device != device:
        moved = moved.pin_memory()  # only such memory can be copied while a kernel runs
        _offloaded_memory.add(moved.untyped_storage())
    return moved


def undoes_offload(old: Any, new: Any, beside: Iterable[Any] = ()) -> bool:
    """Is `new` a mere copy of `old` on a device, although `old` or one `beside` it is offloaded?"""
    old, new = local(old), local(new)
    if not (_is_dense(old) and _is_dense(new) and old.is_cpu and not new.is_cpu):
        return False
    held = filter(_is_dense, map(local, (old, *beside)))
    return (
        any(tensor.untyped_storage() in _offloaded_memory for tensor in held)
        and staging.has_own_memory(new.device)
        and (old.dtype, old.shape) == (new.dtype, new.shape)
        and torch.equal(_bytes_on_host(old), _bytes_on_host(new))
    )


def _is_dense(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and is_plain(value) and value.layout is torch.strided


def _bytes_on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike a NaN, they equal themselves."""
    return plain_tensor(tensor, tensor.dtype, _HOST, copy=False).view(-1).view(torch.uint8)
