"""The hooks by which a model's state dict holds plain tensors, which any file format can save.

An 8-bit weight is there as its bytes. It is there as floats if it is sharded, if the program does
not know of it, or while one of `frameworks/savers.py` runs.

Pickled models name `save_bytes` and `load_bytes`.
"""

import inspect
import traceback
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lowbit.backends.tensors import is_plain
from lowbit.sharding.dtensors import is_dtensor, local
from lowbit.state.int8 import floats, shards
from lowbit.state.int8.tensor import REMEDY, Int8Weight, int8_part

HOOK_TABLES = ("_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
_OFFLOADERS = ("accelerate.big_modeling.cpu_offload", "accelerate.big_modeling.disk_offload")
#: For each copy in floats that has not been loaded back, the call that may warn when it is freed.
_watches = WeakIdKeyDictionary()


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


def _int8_weights(module: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor, Int8Weight]]:
    """Each one's key, its parameter, and this rank's part of that."""
    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        if (weight := int8_part(param)) is not None:
            yield prefix + name, param, weight


def save_bytes(module: nn.Module, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
    _refuse_offloading()
    form = floats.wanted_form.get()
    for key, param, weight in _int8_weights(module, prefix):
        # `keep_vars` asks for the weight itself.
        if state_dict.get(key, param) is param or form == "weights":
            continue
        # `offload_model`'s hook may have taken it out of its DTensor.
        source = param if is_dtensor(state_dict[key]) else weight
        if form == "floats":
            floats.put(state_dict, key, source)
        elif weight.is_unseen or is_dtensor(param):
            floats.put(state_dict, key, source)
            if (values := local(state_dict[key])) not in _watches:
                seen = values.detach(), values._version, _sample_of(values)
                _watches[values] = weakref.finalize(values, _warn_if_written, *seen)
        else:
            state_dict[key] = weight.packed.detach() if weight.is_whole else weight.detach().clone()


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
    has_values = values.numel() and not values.is_meta
    return has_values and values.reshape(-1)[:64].view(torch.uint8).tolist()


def _refuse_offloading() -> None:
    """These start from the state dict. They would fail later, with half of the model moved out."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        function = frame.f_code.co_name
        if f"{frame.f_globals.get('__name__')}.{function}" in _OFFLOADERS:
            raise RuntimeError(f"Accelerate's {function} cannot take 8-bit weights; {REMEDY}")


def load_bytes(module: nn.Module, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
    """Bytes are taken as they are, and floats are converted."""
    errors: list[str] = others[-1]
    for key, param, _ in _int8_weights(module, prefix):
        saved = state_dict.get(key)
        if not isinstance(saved, Tensor):
            continue
        if is_dtensor(param) and (watch := _watches.pop(local(saved), None)):
            watch.detach()  # torch.distributed.checkpoint loads by writing to the state dict
        if is_plain(saved) and saved.dtype == torch.uint8:
            try:
                saved = state_dict[key] = floats.weight_on(saved, param.shape, param.dtype)
            except ValueError as error:
                errors.append(f"cannot load {key!r}: {error}.")
                saved = state_dict[key] = param
        if saved is param or saved.shape != param.shape:
            continue
        if is_dtensor(param):
            state_dict[key] = shards.loadable(saved, param)
        elif is_plain(saved):
            state_dict[key] = floats.weight_of(saved, param.dtype)


def _stay_unseen(module: nn.Module, _: Any) -> None:
    """Loading with `assign=True` makes new parameters."""
    for _, _, weight in _int8_weights(module, ""):
        weight.is_unseen = True
