"""A model's state dict holds each 8-bit weight as plain bytes, which any file format can save.

Pickled models name the two hooks.
"""

import inspect
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from lowbit.backends.tensors import is_plain, plain_tensor
from lowbit.state.int8.packing import check_packed
from lowbit.state.int8.tensor import REMEDY, Int8Weight

_OFFLOADERS = ("accelerate.big_modeling.cpu_offload", "accelerate.big_modeling.disk_offload")


def update_hooks(module: nn.Module, has_int8_weight: bool) -> None:
    for hooks in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
        for key, hook in list(hooks.items()):
            if getattr(hook, "hook", hook) in (save_bytes, load_bytes):  # torch wraps one
                del hooks[key]
    if has_int8_weight:
        module.register_state_dict_post_hook(save_bytes)
        module.register_load_state_dict_pre_hook(load_bytes)


def _int8_weights(module: nn.Module, prefix: str) -> Iterator[tuple[str, Int8Weight]]:
    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        if isinstance(param, Int8Weight):
            yield prefix + name, param


def save_bytes(module: nn.Module, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
    _refuse_offloading()
    for key, weight in _int8_weights(module, prefix):
        if key in state_dict and state_dict[key] is not weight:  # `keep_vars` asks for it itself
            state_dict[key] = weight.packed if weight.is_whole else weight.detach().clone()


def _refuse_offloading() -> None:
    """These start from the state dict. They would fail later, with half of the model moved out."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        function = frame.f_code.co_name
        if f"{frame.f_globals.get('__name__')}.{function}" in _OFFLOADERS:
            raise RuntimeError(f"Accelerate's {function} cannot take 8-bit weights; {REMEDY}")


def load_bytes(module: nn.Module, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
    """Bytes are taken as they are, and a plain model's floats are rounded to nearest."""
    errors: list[str] = others[-1]
    for key, weight in _int8_weights(module, prefix):
        saved = state_dict.get(key)
        if not isinstance(saved, torch.Tensor) or not is_plain(saved):
            continue
        if saved.dtype == torch.uint8:
            try:
                check_packed(saved, weight.shape)
            except ValueError as error:
                errors.append(f"cannot load {key!r}: {error}.")
                state_dict[key] = weight
                continue
            is_aligned = saved.data_ptr() % 16 == 0 and saved.storage_offset() % 16 == 0
            packed = plain_tensor(saved, saved.dtype, saved.device, copy=not is_aligned)
            state_dict[key] = Int8Weight(packed, weight.shape, weight.dtype)
        elif saved.shape == weight.shape:
            is_usable = saved.dtype in (torch.bfloat16, torch.float16)
            state_dict[key] = Int8Weight.of(saved if is_usable else saved.float(), weight.dtype)
