"""The hooks by which a model's state dict holds plain tensors, which any file format can save.

An 8-bit weight is there as its bytes. It is there as floats if the program does not know of it, or
while one of `frameworks/savers.py` runs. Pickled models name `save_bytes` and `load_bytes`.
"""

import inspect
import traceback
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lowbit.backends.tensors import is_plain
from lowbit.state.int8 import floats
from lowbit.state.int8.tensor import REMEDY, Int8Weight

HOOK_TABLES = ("_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_OFFLOADERS = ("accelerate.big_modeling.cpu_offload", "accelerate.big_modeling.disk_offload")


def update_hooks(module: nn.Module, has_int8_weight: bool, is_unseen: bool) -> None:
    for hooks in (getattr(module, name) for name in HOOK_TABLES):
        for key in [key for key, hook in hooks.items() if is_our_hook(hook)]:
            del hooks[key]
    if has_int8_weight:
        module.register_state_dict_post_hook(save_bytes)
        module.register_load_state_dict_pre_hook(load_bytes)
    if is_unseen:
        module.register_load_state_dict_post_hook(_stay_unseen)


def is_our_hook(hook: object) -> bool:
    return getattr(hook, "hook", hook) in (save_bytes, load_bytes, _stay_unseen)  # torch wraps one


def _int8_weights(module: nn.Module, prefix: str) -> Iterator[tuple[str, Int8Weight]]:
    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        if isinstance(param, Int8Weight):
            yield prefix + name, param


def save_bytes(module: nn.Module, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
    _refuse_offloading()
    form = floats.wanted_form.get()
    for key, weight in _int8_weights(module, prefix):
        # `keep_vars` asks for the weight itself.
        if state_dict.get(key, weight) is weight or form == "weights":
            continue
        if form == "floats":
            floats.put(state_dict, key, weight)
        elif weight.is_unseen:
            floats.put(state_dict, key, weight)
            values = state_dict[key]
            alias = values.detach()
            weakref.finalize(values, _warn_if_written, alias, alias._version, _sample_of(alias))
        else:
            state_dict[key] = weight.packed if weight.is_whole else weight.detach().clone()


def _warn_if_written(alias: Tensor, version: int, sample: Any) -> None:
    """Nothing tells of a write to a plain tensor, so this looks when the program lets go of it."""
    if alias._version != version or _sample_of(alias) != sample:
        warnings.warn(
            "a tensor from state_dict() was changed in place. With 8-bit weights it is a copy, so "
            "the change reaches the model only through load_state_dict; or write to the parameter",
            stacklevel=1,
        )


def _sample_of(values: Tensor) -> Any:
    """A write by a collective, or through `.data` or NumPy, shows only in the values."""
    return None if values.is_meta else values.reshape(-1)[:64].view(torch.uint8).tolist()


def _refuse_offloading() -> None:
    """These start from the state dict. They would fail later, with half of the model moved out."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        function = frame.f_code.co_name
        if f"{frame.f_globals.get('__name__')}.{function}" in _OFFLOADERS:
            raise RuntimeError(f"Accelerate's {function} cannot take 8-bit weights; {REMEDY}")


def load_bytes(module: nn.Module, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
    """Bytes are taken as they are, and floats are converted."""
    errors: list[str] = others[-1]
    for key, weight in _int8_weights(module, prefix):
        saved = state_dict.get(key)
        if not isinstance(saved, Tensor) or not is_plain(saved):
            continue
        if saved.dtype == torch.uint8:
            try:
                state_dict[key] = floats.weight_on(saved, weight.shape, weight.dtype)
            except ValueError as error:
                errors.append(f"cannot load {key!r}: {error}.")
                state_dict[key] = weight
        elif saved.shape == weight.shape:
            is_usable = saved.dtype in (torch.bfloat16, torch.float16)
            state_dict[key] = floats.weight_of(saved if is_usable else saved.float(), weight.dtype)


def _stay_unseen(module: nn.Module, _: Any) -> None:
    """Loading with `assign=True` makes new parameters."""
    for _, weight in _int8_weights(module, ""):
        weight.is_unseen = True
