"""Which parameters `quantize_weights` takes, and why it leaves the others."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from lowbit.backends.tensors import overlapping
from lowbit.groups import stacked_experts
from lowbit.sharding.dtensors import is_dtensor
from lowbit.state.int8.packing import packed_size
from lowbit.state.int8.tensor import is_int8
from lowbit.state.options import is_pinned

MIN_SIZE = 4096
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_SHARDED = (
    "this model is sharded already. Under FSDP2, convert it before fully_shard or offload_model. "
    "FSDP1, tensor parallelism and DeepSpeed cannot hold 8-bit weights"
)


def reasons_to_leave_alone(
    model: nn.Module,
    skip: Iterable[nn.Module | str] = (),
    min_size: int = MIN_SIZE,
    experts: bool = False,
) -> dict[Tensor, str]:
    """For each parameter that is not to be in 8 bits. Raises ValueError for bad arguments."""
    if type(min_size) is not int or min_size < 0:
        raise ValueError(f"min_size must be an int of at least 0, not {min_size!r}")
    if type(experts) is not bool:
        raise ValueError(f"experts must be True or False, not {experts!r}")
    params = list(model.parameters())
    if any(is_sharded(x) and not is_dtensor(x) for x in params):
        raise ValueError(_SHARDED)
    skipped = {
        param for module in modules_named(model, skip, "skip") for param in module.parameters()
    }
    adapters = {param for module in _peft_adapters(model) for param in module.parameters()}
    layers = [(x, dict(x.named_parameters(recurse=False)).get("weight")) for x in model.modules()]
    weights = {weight for layer, weight in layers if _is_linear_or_embedding(layer)}
    stacks = stacked_experts(model) - _of_convolutions_and_parametrizations(model)
    renormed = {weight for layer, weight in layers if getattr(layer, "max_norm", None) is not None}
    plain = [x for x in params if _is_ordinary(x) and not x.is_meta]
    aliased = {plain[i] for i in overlapping(plain)}

    def reason(param: Tensor) -> str | None:
        if is_int8(param):
            return None
        if param in skipped:
            return "in skip"
        if param in adapters:
            return "part of a PEFT adapter, which is saved by itself"
        if param not in weights and param not in stacks:
            return "not the weight of a linear layer or an embedding"
        if param in renormed:
            return "max_norm rewrites it in every forward pass"
        if param in aliased:
            return "it shares memory with another parameter"
        why = why_unsuited(param, min_size, is_stack=param in stacks)
        if not why and param in stacks and not experts:
            return "stacked experts, which are converted only with experts=True"
        return why

    reasons: dict[Tensor, str] = {param: why for param in params if (why := reason(param))}
    if any(is_dtensor(x) and not is_int8(x) and x not in reasons for x in params):
        raise ValueError(_SHARDED)
    return reasons


def is_sharded(param: Tensor) -> bool:
    return is_dtensor(param) or hasattr(param, "_fsdp_flattened") or hasattr(param, "ds_id")


def why_unsuited(param: Tensor, min_size: int = MIN_SIZE, is_stack: bool = False) -> str | None:
    """The reasons that the tensor shows by itself."""
    if is_int8(param):
        return None
    if not _is_ordinary(param) and not is_dtensor(param):
        return f"a {type(param).__name__}, and no plain, dense parameter"
    if param.dim() != (3 if is_stack else 2) or param.dtype not in _DTYPES:
        return "not a matrix of fp32, bf16 or fp16"
    if is_pinned(param):
        return "a StableEmbedding's weight"
    if param.numel() < max(min_size, 1):
        return f"under min_size={min_size} elements"
    if packed_size(param.shape) >= 2 * param.numel():
        return "its rows are so short that it would be no smaller than in 16 bits"
    return None


def _is_ordinary(param: Tensor) -> bool:
    return type(param) in (nn.Parameter, Tensor) and param.layout is torch.strided


def _is_linear_or_embedding(layer: nn.Module) -> bool:
    """transformers' Conv1D is a linear layer with its weight transposed."""
    kinds = [(x.__module__.partition(".")[0], x.__name__) for x in type(layer).__mro__]
    return isinstance(layer, nn.Linear | nn.Embedding) or ("transformers", "Conv1D") in kinds


def _of_convolutions_and_parametrizations(model: nn.Module) -> set[nn.Parameter]:
    """Inside an expert, these can pass for stacks by their names and shapes."""
    kinds = (nn.Conv1d, nn.ConvTranspose1d, nn.utils.parametrize.ParametrizationList)
    return {param for x in model.modules() if isinstance(x, kinds) for param in x.parameters()}


def _peft_adapters(model: nn.Module) -> list[nn.Module]:
    """PEFT's layers name their own adapters."""
    return [
        child
        for layer in model.modules()
        for name, child in layer.named_children()
        if name in getattr(type(layer), "adapter_layer_names", ())
    ]


def modules_named(
    model: nn.Module, given: Iterable[nn.Module | str], option: str
) -> list[nn.Module]:
    """The modules that an option of that name gives, as they are or by their names."""
    named, found = list(model.named_modules(remove_duplicate=False)), []
    for wanted in [given] if isinstance(given, str | nn.Module) else given:
        if isinstance(wanted, str):
            matches = [module for name, module in named if fnmatchcase(name, wanted)]
        elif isinstance(wanted, nn.Module):
            matches = [module for _, module in named if module is wanted]
        else:
            raise TypeError(f"{option} takes modules or their names, not a {type(wanted).__name__}")
        if not matches:
            label = repr(wanted) if isinstance(wanted, str) else f"that {type(wanted).__name__}"
            raise ValueError(
                f"{option} has {label}, which is no module of this model; give a whole name from "
                "model.named_modules(), or a pattern such as '*.lm_head'"
            )
        found += matches
    return found
