"""How LoRA, a 4-bit base and sharding change what `lowbit estimate` reports."""

import sys
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.util import find_spec

import torch
from torch import nn

from lowbit.cli.errors import UserError
from lowbit.groups import stacked_experts
from lowbit.ir.layout import ceil_div
from lowbit.memory import RECIPES, MemoryReport, Usage

# bitsandbytes' default for 4 bits: blocks of this many weights, with an fp32 scale each.
_BLOCK_OF_BASE = 64


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    """By name, those that get adapters and 4 bits: all but the output layer."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    return {
        name: module
        for name, module in model.named_modules()
        if (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D")
        and module is not head
    }


def add_adapters(model: nn.Module, rank: int, targets: Sequence[str], must_run: bool) -> None:
    """Freeze the model, and give the layers whose names end so, or else all, LoRA's matrices.

    If the model `must_run`, they are PEFT's, since its forward pass decides their activations.
    """
    layers = linear_layers(model)
    if must_run:
        if not find_spec("peft"):
            raise UserError("--tokens with --lora needs PEFT's layers: pip install peft")
        return _add_pefts_adapters(model, rank, targets)
    if stacked_experts(model):
        if find_spec("peft"):
            return _add_pefts_adapters(model, rank, targets)
        print(
            "lowbit: this counts no adapters on the stacked experts, where PEFT may train far "
            "more. To count those, pip install peft",
            file=sys.stderr,
        )
    _check_targets(targets, list(layers))
    if not layers:
        raise UserError("the model has no linear layer to give an adapter; leave out --lora")
    model.requires_grad_(False)
    for name, layer in layers.items():
        if not targets or _is_named(name, targets):
            shape = layer.get_parameter("weight").shape
            outputs, inputs = shape if isinstance(layer, nn.Linear) else shape[::-1]
            layer.lora_A = nn.Parameter(torch.empty(rank, inputs, device="meta"))
            layer.lora_B = nn.Parameter(torch.empty(outputs, rank, device="meta"))


def _add_pefts_adapters(model: nn.Module, rank: int, targets: Sequence[str]) -> None:
    """Which stacks and routers get adapters, and of what rank, depends on the model's family."""
    import peft

    layers = list(linear_layers(model))
    config = peft.LoraConfig(r=rank, target_modules=list(targets) or "all-linear")
    try:
        with torch.device("meta"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they are about settings that only PEFT's user has
            peft.inject_adapter_in_model(config, model)
    except ValueError as error:
        reason = str(error).partition("\n")[0]
        raise UserError(f"PEFT cannot give the model these adapters: {reason}") from None
    # PEFT has taken the names of stacks out of these, and it skips any other that it cannot find.
    unresolved = [target for target in targets if target in (config.target_modules or ())]
    _check_targets(unresolved, layers)


def _check_targets(targets: Sequence[str], layers: Sequence[str]) -> None:
    for target in targets:
        if not any(_is_named(name, [target]) for name in layers):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise UserError(f"the model has no linear layer {target!r}; it has {known}")


def _is_named(name: str, endings: Sequence[str]) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


def with_4_bit_base(report: MemoryReport, layers: Iterable[nn.Module]) -> MemoryReport:
    sizes = [layer.get_parameter("weight").numel() for layer in layers]
    packed = sum(ceil_div(size, 2) + 4 * ceil_div(size, _BLOCK_OF_BASE) for size in sizes)
    recipes = {
        name: x._replace(weights=x.weights - sum(sizes) * RECIPES[name].dtype.itemsize + packed)
        for name, x in report.recipes.items()
    }
    return replace(report, recipes=recipes)


def for_each_rank(report: MemoryReport, ranks: int) -> MemoryReport:
    """FSDP2 gives each an equal share, to within a row of each tensor."""
    recipes = {
        name: Usage(*(ceil_div(part, ranks) for part in usage))
        for name, usage in report.recipes.items()
    }
    return replace(
        report,
        recipes=recipes,
        parameters=ceil_div(report.parameters, ranks),
        trainable=ceil_div(report.trainable, ranks),
        with_adamw=ceil_div(report.with_adamw, ranks),
    )
