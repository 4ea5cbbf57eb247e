"""`lowbit estimate`: the memory of training a Hugging Face model, from its config alone."""

import json
import logging
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Annotated, Any

import torch
import typer
from torch.nn.modules.module import register_module_parameter_registration_hook

from lowbit.cli import setups
from lowbit.cli.errors import UserError
from lowbit.cli.flags import AsJson
from lowbit.groups import param_groups
from lowbit.memory import memory_report, without_int8_recipes
from lowbit.optim.catalogue import BY_LOWER_CASE_NAME, OPTIMIZERS, with_any_lr
from lowbit.optim.muon import Muon

#: The keys that count what is made one by one, such as "n_layer", and the most that each may be.
_MOST_BY_KEY = {
    r"(.*_)?(layers?|blocks|depths?)|attention_types": 10_000,
    r"(.*_)?(labels|experts|groups|group_num|codebooks|quantizers|stages|levels)": 1_000_000,
}
#: This stops a model that repeats a part by another key, or by several. Real ones have far fewer.
_MOST_TENSORS = 100_000


def estimate(
    model: Annotated[str, typer.Argument(help="A name on the Hugging Face hub, or a folder.")],
    optimizer: Annotated[
        str, typer.Option(help=f"One of {', '.join(OPTIMIZERS)}. SGD has momentum.")
    ] = "AdamW",
    experts: Annotated[bool, typer.Option(help="With Muon, give it stacked experts too.")] = False,
    lora: Annotated[
        int | None, typer.Option(metavar="RANK", min=1, max=1 << 16, help="Train only adapters.")
    ] = None,
    lora_targets: Annotated[
        str,
        typer.Option(metavar="NAMES", help="Such as q_proj,v_proj. Default: all linear layers."),
    ] = "",
    base_4bit: Annotated[
        bool, typer.Option("--base-4bit", help="With --lora, keep the frozen layers in 4 bits.")
    ] = False,
    ranks: Annotated[int, typer.Option(metavar="N", min=1, help="Shard over N with FSDP2.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Show the memory that training a model takes with each recipe.

    It reads config.json alone: it downloads no weights, and runs none of the model's own code.
    """
    if (kind := BY_LOWER_CASE_NAME.get(optimizer.lower())) is None:
        raise UserError(f"--optimizer must be one of {', '.join(OPTIMIZERS)}, not {optimizer!r}")
    momentum = {"momentum": 0.9} if optimizer.lower() == "sgd" else {}
    if (lora_targets or base_4bit) and not lora:
        raise UserError("--lora-targets and --base-4bit need --lora RANK")
    if experts and (kind is not Muon or lora):
        raise UserError("--experts needs --optimizer Muon, and no --lora")
    logging.disable(logging.WARNING)  # transformers imports whatever is installed, noisily
    try:
        built = _without_weights(model)
        base_layers = setups.linear_layers(built).values()
        if lora:
            setups.add_adapters(built, lora, lora_targets.replace(",", " ").split())
    finally:
        logging.disable(logging.NOTSET)
    try:
        groups = param_groups(built, experts=experts)
    except ValueError as error:
        raise UserError(f"--experts does not apply: {error}") from None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*are 3-D")  # the report's first line says so
        report = memory_report(built, lambda _: with_any_lr(kind, groups, **momentum))
    if base_4bit or ranks > 1:  # neither can have 8-bit weights
        report = without_int8_recipes(report)
    report = setups.with_4_bit_base(report, base_layers) if base_4bit else report
    report = setups.for_each_rank(report, ranks)
    if as_json:
        print(json.dumps(report.to_dict() | {"ranks": ranks}, indent=2))
    else:
        print(f"On each of {ranks} ranks: " * (ranks > 1) + repr(report))


def _without_weights(name: str) -> torch.nn.Module:
    try:
        import transformers
    except ImportError:
        raise UserError("estimate needs transformers: pip install transformers") from None
    try:
        _check_location(name)
        # Some configs do work as they load, so look at the bare values first.
        _check_counts(transformers.PretrainedConfig.get_config_dict(name)[0])
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        named = (getattr(transformers, x, None) for x in config.architectures or ())
        known: list[Any] = [
            x for x in named if isinstance(x, type) and issubclass(x, transformers.PreTrainedModel)
        ]
        if config.architectures and not known:
            raise ValueError(f"transformers has no {config.architectures[0]}")
        # A config can name attention code on the hub, which building the model would fetch.
        safe: dict[str, Any] = {"attn_implementation": "eager"}
        with torch.device("meta"), _limit_on_tensors():
            if known:
                built: torch.nn.Module = known[0]._from_config(config, **safe)
            else:
                built = transformers.AutoModel.from_config(config, trust_remote_code=False, **safe)
    except Exception as error:  # a config can be wrong in any way at all
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        if "trust_remote_code" in str(error):
            reason = "it needs code of its own, which this never runs; use lowbit.memory_report"
        raise UserError(f"cannot build {name!r}: {reason}") from None
    return built


def _check_location(name: str) -> None:
    """transformers takes any path that does not exist for a name on the hub."""
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    if os.path.isdir(name) and not os.path.exists(os.path.join(name, "config.json")):
        raise ValueError("the folder has no config.json")
    if not os.path.exists(name):
        try:
            validate_repo_id(name)
        except ValueError:
            raise ValueError(
                "there is no such folder, and that is not a valid name on the hub"
            ) from None


def _check_counts(value: object, key: str = "") -> None:
    """Refuse a config, or a part of one, with a count that would take hours to build."""
    if isinstance(value, dict):
        for inner_key, inner in value.items():
            _check_counts(inner, inner_key)
    elif isinstance(value, list):
        for inner in value:
            _check_counts(inner, key)
    elif isinstance(value, int):
        for keys, most in _MOST_BY_KEY.items():
            if value > most and re.fullmatch(keys, key):
                raise ValueError(f"its {key} is {value:,}, and this builds at most {most:,}")


@contextmanager
def _limit_on_tensors() -> Iterator[None]:
    numbers = count(1)

    def check(*_: object) -> None:
        if next(numbers) > _MOST_TENSORS:
            raise ValueError(
                f"it has more than {_MOST_TENSORS:,} tensors; look for a wrong count in its config"
            )

    with register_module_parameter_registration_hook(check):
        yield
