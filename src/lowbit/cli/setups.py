"""How LoRA, a 4-bit base and sharding change what `lowbit estimate` reports."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from lowbit.cli.errors import UserError
from lowbit.ir.layout import ceil_div
from lowbit.memory import MemoryReport, Usage, dtype_of_recipe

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


def add_adapters(model: nn.Module, rank: int, targets: Sequence[str]) -> None:
    """Freeze the model, and give the layers whose names end so, or else all, LoRA's matrices."""
    layers = linear_layers(model)
    for target in targets:
        if not any(_is_named(name, [target]) for name in layers):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
            raise UserError(f"the model has no linear layer {target!r}; it has {known}")
    if not layers:
        raise UserError("the model has no linear layer to give an adapter; leave out --lora")
    model.requires_grad_(False)
    for name, layer in layers.items():
        if not targets or _is_named(name, targets):
            shape = layer.get_parameter("weight").shape
            outputs, inputs = shape if isinstance(layer, nn.Linear) else shape[::-1]
            layer.lora_A = nn.Parameter(torch.empty(rank, inputs, device="meta"))
            layer.lora_B = nn.Parameter(torch.empty(outputs, rank, device="meta"))


def _is_named(name: str, endings: Sequence[str]) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


def with_4_bit_base(report: MemoryReport, model: nn.Module) -> MemoryReport:
    sizes = [layer.get_parameter("weight").numel() for layer in linear_layers(model).values()]
    packed = sum(ceil_div(size, 2) + 4 * ceil_div(size, _BLOCK_OF_BASE) for size in sizes)
    recipes = {
        name: x._replace(weights=x.weights - sum(sizes) * dtype_of_recipe(name).itemsize + packed)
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
