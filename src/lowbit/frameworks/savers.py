"""Other libraries' functions that save a model, wrapped to write 8-bit weights as floats.

They take their tensors from `state_dict()`, whose hooks cannot tell who is asking. Around a model
with no 8-bit weight, a wrapper does nothing.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from lowbit.state import mapped
from lowbit.state.int8 import floats
from lowbit.state.int8.tensor import REMEDY, is_int8
from lowbit.state.torch_private import TorchDispatchMode

_Function = Callable[..., Any]
_aten = torch.ops.aten
_wrappers: set[_Function] = set()


def wrap_all() -> None:
    """Wrap those of the libraries that have been imported. It is cheap to call this again."""
    _wrap_again_as_models_are_built()
    for module, owner_name, name, wrapped in _SAVERS:
        owner = sys.modules.get(module)
        owner = getattr(owner, owner_name, None) if owner_name else owner
        function = getattr(owner, name, None)
        if function is not None and not _is_wrapped(function):
            _wrappers.add(wrapper := functools.wraps(function)(wrapped(function)))
            setattr(owner, name, wrapper)


def _is_wrapped(function: Any) -> bool:
    """Another library may have wrapped our wrapper."""
    return function in _wrappers or (
        hasattr(function, "__wrapped__") and _is_wrapped(function.__wrapped__)
    )


@functools.cache
def _wrap_again_as_models_are_built() -> None:
    """PEFT may be imported later. Its model registers a submodule before it can be saved."""

    def hook(*_: Any) -> None:
        if not torch.compiler.is_compiling():  # it traces the hooks of modules that it builds
            wrap_all()

    nn.modules.module.register_module_module_registration_hook(hook)


def _saving_floats(save: _Function) -> _Function:
    """For a method of a model, of a Trainer, or of an Accelerator, which is given the model."""

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        models = (self, getattr(self, "model", None), *args[:1], kwargs.get("model"))
        if not (
            weights := _int8_weights(next((x for x in models if isinstance(x, nn.Module)), None))
        ):
            return save(self, *args, **kwargs)

        def in_floats(x: Any) -> Any:
            return floats.decoded(_unpacked(x, weights)) if isinstance(x, Mapping) else x

        args, kwargs = tuple(map(in_floats, args)), {k: in_floats(x) for k, x in kwargs.items()}
        is_nested = floats.wanted_form.get() == "floats"
        copies = nullcontext() if is_nested else _CopiesMapped()  # type: ignore[no-untyped-call]
        with copies, floats.state_dicts_holding("floats"):
            return save(self, *args, **kwargs)

    return wrapper


def _picking_floats(pick: _Function) -> _Function:
    """PEFT picks an adapter out of the whole state dict. Only what it has picked is decoded."""

    def wrapper(model: Any, state_dict: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not (weights := _int8_weights(model)):
            return pick(model, state_dict, *args, **kwargs)
        with floats.state_dicts_holding("weights"):
            given = state_dict and _unpacked(state_dict, weights)
            return floats.decoded(pick(model, given, *args, **kwargs))

    return wrapper


def _sharding_floats(prepare: _Function) -> _Function:
    """Accelerate may save a state dict, shard the model on the meta device, and load it again."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with floats.state_dicts_holding("floats"):
            return prepare(*args, **kwargs)

    return wrapper


def _identifying(address_of: _Function) -> _Function:
    """Meanwhile it knows an optimizer's parameters by their addresses, which 8-bit ones lack."""
    return lambda param: id(param) if is_int8(param) else address_of(param)


def _refusing(save: _Function) -> _Function:
    """TorchScript reads a weight's memory in C++, and would crash."""

    def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
        if _int8_weights(model):
            raise RuntimeError(
                "TorchScript cannot save 8-bit weights; script or trace a plain model. Under "
                f"lowbit run, copy.deepcopy(model) is one, and elsewhere {REMEDY}"
            )
        return save(model, *args, **kwargs)

    return wrapper


def _int8_weights(model: object) -> dict[str, Tensor]:
    named = model.named_parameters(remove_duplicate=False) if isinstance(model, nn.Module) else ()
    return {name: x for name, x in named if is_int8(x)}


def _unpacked(state_dict: Mapping[str, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
    """A state dict that the caller has made, with 8-bit weights in place of their bytes.

    A wrapper around the model may have put a prefix before its keys, or the caller taken one off.
    """
    result = dict(state_dict)
    for key, value in state_dict.items():
        if floats.packed_shape(value):
            alike = (x for n, x in weights.items() if key.endswith(n) or n.endswith(key))
            if (weight := weights[key] if key in weights else next(alike, None)) is None:
                raise ValueError(
                    f"{key!r} holds the bytes of an 8-bit weight, and the model has none of that "
                    "name; leave out state_dict, or keep the model's own keys in it"
                )
            result[key] = floats.weight_on(value, weight.shape, weight.dtype)
    return result


class _CopiesMapped(TorchDispatchMode):
    """Moves each large copy into a mapped file.

    transformers splits, joins and transposes some weights as it saves them, such as stacked
    experts, and holds all of the results at once.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_made_contiguous = kwargs.get("memory_format") is torch.contiguous_format
        if func is _aten.clone.default and is_made_contiguous and _is_large(args[0]):
            return _mapped_copy(args[0])
        result = func(*args, **kwargs)
        is_copy = func.overloadpacket in (_aten.clone, _aten.cat, _aten.stack)
        is_moved = is_copy and _is_large(result) and result.is_contiguous()
        return _mapped_copy(result) if is_moved else result


def _is_large(values: Tensor) -> bool:
    is_ordinary = type(values) is Tensor and values.is_cpu and values.layout is torch.strided
    return is_ordinary and values.nbytes >= mapped.SMALLEST


def _mapped_copy(values: Tensor) -> Tensor:
    return mapped.tensor_of(mapped.pieces_of(values), values.shape, values.dtype)


#: The module, the class if it is a method, the function, and what wraps it.
_SAVERS = (
    ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained", _saving_floats),
    ("transformers.trainer", "Trainer", "save_model", _saving_floats),
    ("accelerate.accelerator", "Accelerator", "save_model", _saving_floats),
    ("accelerate.accelerator", None, "fsdp2_prepare_model", _sharding_floats),
    ("accelerate.accelerator", None, "_get_parameter_id", _identifying),
    *(
        ("torch.jit._script", kind, name, _refusing)
        for kind in ("ScriptModule", "RecursiveScriptModule")
        for name in ("save", "save_to_buffer")
    ),
    ("diffusers.models.modeling_utils", "ModelMixin", "save_pretrained", _saving_floats),
    *(
        (module, None, "get_peft_model_state_dict", _picking_floats)
        for module in ("peft", "peft.utils", "peft.peft_model")
    ),
)
