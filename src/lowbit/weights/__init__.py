"""Trainable 8-bit weights: `quantize_weights`, and the way back."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lowbit import text
from lowbit.sharding.dtensors import is_dtensor, local
from lowbit.state.int8 import floats
from lowbit.state.int8.tensor import Int8Weight, added_attributes, int8_part, is_int8
from lowbit.weights import moving, state_dicts, unseen
from lowbit.weights.selection import MIN_SIZE, reasons_to_leave_alone


@dataclass(frozen=True, repr=False)
class WeightReport:
    """What `quantize_weights` has done. Print it for a summary.

    Attributes:
        quantized: the names of the weights that are now in 8 bits.
        left_alone: for each other parameter, by name, the reason.
        bytes_before: of all parameters, and `bytes_after` likewise.
    """

    quantized: list[str]
    left_alone: dict[str, str]
    bytes_before: int
    bytes_after: int

    def __repr__(self) -> str:
        before, after = text.size(self.bytes_before), text.size(self.bytes_after)
        count = len(self.quantized)
        lines = [f"Weights in 8 bits: {count}. The model went from {before} to {after}."]
        lines += [f"Left alone: {names}: {why}." for names, why in text.summarised(self.left_alone)]
        return "\n".join(lines)


def quantize_weights(
    model: nn.Module,
    *,
    skip: Iterable[nn.Module | str] = (),
    min_size: int = MIN_SIZE,
    experts: bool = False,
) -> WeightReport:
    """Store the weights of linear layers and embeddings in 8 bits, in place. They stay trainable.

    Each parameter remains the same object, with the same shape and dtype, so tied weights stay
    tied and an existing optimizer goes on working. Call it before DDP or `fully_shard`.

    Args:
        model: it may hold fp32, bf16 or fp16 weights.
        skip: modules to leave alone with all that is in them, or their names. A name may have
            wildcards, as in "*.router".
        min_size: weights with fewer elements are left alone.
        experts: convert a mixture's stacked experts too.

    Raises:
        ValueError: if a name in `skip` matches nothing, a weight is not finite, or the model is
            sharded. The model is then unchanged.

    Examples:
        >>> quantize_weights(nn.Linear(512, 512))
        Weights in 8 bits: 1. The model went from 1.05 MB to 268.32 kB.
        Left alone: bias: not the weight of a linear layer or an embedding.
    """
    _check_is_module(model, "quantize_weights")
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise ValueError("call quantize_weights before wrapping the model in DDP")
    reasons = reasons_to_leave_alone(model, skip, min_size, experts)
    return _quantize(model, reasons, is_unseen=False)


def quantize_unseen(model: nn.Module) -> None:
    """`quantize_weights` for a program that does not know of it, and must only ever see floats.

    State dicts, deep copies and pickles then hold floats. Weights that have 8 bits already stay as
    they are, so it may be called again, also on a part of the model or on a model around it.
    """
    _quantize(model, reasons_to_leave_alone(model, experts=True), is_unseen=True)


def _quantize(model: nn.Module, reasons: Mapping[Tensor, str], is_unseen: bool) -> WeightReport:
    named = dict(model.named_parameters())
    chosen = {name: x for name, x in named.items() if x not in reasons}
    new = {name: x for name, x in chosen.items() if not is_int8(x)}
    for name, param in new.items():
        if not param.is_meta and not torch.stack(param.detach().aminmax()).isfinite().all():
            raise ValueError(
                f"{name!r} holds infinity or NaN, which 8 bits cannot; skip its module"
            )
    before = sum(map(stored_bytes, named.values()))
    try:
        _replace_each(new, floats.weight_of)
    finally:
        for param in (new if is_unseen else chosen).values():
            if (weight := int8_part(param)) is not None:
                weight.is_unseen = is_unseen
        _update_modules(model)
    left_alone = {name: reasons[x] for name, x in named.items() if x in reasons}
    return WeightReport(list(chosen), left_alone, before, sum(map(stored_bytes, named.values())))


def dequantize_weights(model: nn.Module) -> None:
    """Make each 8-bit weight a plain parameter of its dtype again, in place.

    The model then holds nothing of lowbit's, and saves as any other does.
    """
    _check_is_module(model, "dequantize_weights")
    chosen = {name: x for name, x in model.named_parameters() if is_int8(x)}
    if any(map(is_dtensor, chosen.values())):
        raise ValueError(
            "a model that is sharded or offloaded cannot be dequantized in place; its state dict "
            "holds floats, so load that into a plain model"
        )
    try:
        _replace_each(chosen, Tensor.clone)
    finally:
        _update_modules(model)


def _check_is_module(model: object, function: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{function} takes a torch.nn.Module, not a {type(model).__name__}")


def stored_bytes(param: Tensor) -> int:
    part = local(param)
    return part.packed.nbytes if isinstance(part, Int8Weight) else part.nbytes


def _replace_each(params: Mapping[str, Tensor], convert: Callable[[Tensor], Tensor]) -> None:
    """One at a time, so that only one weight is ever held in both forms."""
    for name, param in params.items():
        if _is_in_use(param):
            raise RuntimeError(
                f"{name!r} cannot be converted while something else uses its memory: DDP, a view "
                "of it, an output that awaits backward, or compiled code. Delete those first, or "
                "convert copy.deepcopy(model)"
            )
    with torch.inference_mode(False), torch.no_grad():
        for param in params.values():
            _replace(param, convert(param.detach()))


def _update_modules(model: nn.Module) -> None:
    """Give each module the hooks and methods that its present weights need, and no others."""
    for module in model.modules():
        weights = [x for x in map(int8_part, module.parameters(recurse=False)) if x is not None]
        is_unseen = bool(weights) and all(x.is_unseen for x in weights)
        state_dicts.update_hooks(module, bool(weights), is_unseen)
        moving.update_apply(module, bool(weights))
        unseen.update_getstate(module, is_unseen)


def _is_in_use(param: Tensor) -> bool:
    """These are the conditions of `swap_tensors`. Autograd's own node for it does not count."""
    has_node = param.requires_grad and not param.is_inference()
    with torch.inference_mode(False), torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(param) if has_node else None
    users: int = param._use_count()  # type: ignore[attr-defined]
    return users > 1 + (node is not None) or bool(weakref.getweakrefs(param))


def _replace(param: Tensor, values: Tensor) -> None:
    """The Python object stays, with its attributes, hooks and gradient."""
    new = nn.Parameter(values, param.requires_grad)
    vars(new).update({k: x for k, x in added_attributes(param).items() if k != "_is_param"})
    if (grad_dtype := getattr(param, "grad_dtype", param.dtype)) != param.dtype:
        new.grad_dtype = grad_dtype
    new.grad = param.grad
    torch.utils.swap_tensors(param, new)
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(param, name)) is not None:
            setattr(param, name, hooks)  # this registers them with the new tensor
