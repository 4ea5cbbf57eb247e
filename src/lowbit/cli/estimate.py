"""`lowbit estimate`: the memory of training a Hugging Face model, from its config alone."""

import json
import logging
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Annotated, Any

import torch
import typer
from torch.nn.modules.module import register_module_parameter_registration_hook

from lowbit.cli import advice, setups
from lowbit.cli.dry_run import Job
from lowbit.cli.errors import UserError, first_line
from lowbit.cli.flags import AsJson
from lowbit.cli.peaks import peaks_of
from lowbit.groups import param_groups
from lowbit.memory import itemised_report, without_int8_recipes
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
    tokens: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, max=1 << 24, help="In a sequence. Shows the peak of a whole step."
        ),
    ] = None,
    batch: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=1 << 20, help="Sequences in a pass. Default: 1."),
    ] = None,
    accumulation: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Passes in a step. Default: 1.")
    ] = None,
    checkpointing: Annotated[
        bool, typer.Option("--checkpointing", help="Compute each layer again in backward.")
    ] = False,
    chunked_loss: Annotated[
        bool, typer.Option("--chunked-loss", help="The loss never holds all logits.")
    ] = False,
    memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="Such as 24GB. Picks a recipe, and prints its command."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the memory that training a model takes with each recipe, and whether a job fits.

    It reads config.json alone: it downloads no weights, and runs none of the model's own code.
    """
    if (kind := BY_LOWER_CASE_NAME.get(optimizer.lower())) is None:
        raise UserError(f"--optimizer must be one of {', '.join(OPTIMIZERS)}, not {optimizer!r}")
    momentum = {"momentum": 0.9} if optimizer.lower() == "sgd" else {}
    if (lora_targets or base_4bit) and not lora:
        raise UserError("--lora-targets and --base-4bit need --lora RANK")
    if experts and (kind is not Muon or lora):
        raise UserError("--experts needs --optimizer Muon, and no --lora")
    if not tokens and (
        batch or accumulation or checkpointing or chunked_loss or memory is not None
    ):
        raise UserError(
            "--batch, --accumulation, --checkpointing, --chunked-loss and --memory need --tokens N"
        )
    if tokens and ranks > 1:
        raise UserError(
            "--tokens cannot count the layers that FSDP2 gathers; leave out --tokens or --ranks. "
            "Without --ranks, the peak is for one device"
        )
    limit = None if memory is None else _bytes_in(memory)
    with _quietly():
        built = _without_weights(model)
        base_layers = setups.linear_layers(built).values()
        if lora:
            targets = lora_targets.replace(",", " ").split()
            setups.add_adapters(built, lora, targets, must_run=bool(tokens))
    try:
        groups = param_groups(built, experts=experts)
    except ValueError as error:
        raise UserError(f"--experts does not apply: {error}") from None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*are 3-D")  # the report's first line says so
        ours = with_any_lr(kind, groups, **momentum)
        # `lowbit run --quantize-weights` converts stacked experts too.
        report, shares = itemised_report(built, lambda _: ours, experts=True)
    if base_4bit:
        report = without_int8_recipes(report)
    report = setups.with_4_bit_base(report, base_layers) if base_4bit else report
    report = setups.for_each_rank(report, ranks)
    values, printed = report.to_dict(), f"On each of {ranks} ranks: " * (ranks > 1) + repr(report)
    if tokens:
        job = Job(tokens, batch or 1, accumulation or 1, checkpointing, chunked_loss)
        with _quietly():
            peaks, splits = peaks_of(built, job, report, shares, base_layers if base_4bit else ())
        verdict = advice.Verdict(built, report, job, peaks, splits, limit, lora, base_4bit)
        values, printed = verdict.to_dict(), str(verdict)
    print(json.dumps(values | {"ranks": ranks}, indent=2) if as_json else printed)


def _bytes_in(size: str) -> int:
    """
    >>> _bytes_in("24GB"), _bytes_in("1.5 g"), _bytes_in("24576MiB")
    (24000000000, 1500000000, 25769803776)
    """
    if parts := re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*([kmgt])(i?)b?", size.strip().lower()):
        number, prefix, is_binary = parts.groups()
        unit = (1024 if is_binary else 1000) ** " kmgt".index(prefix)
        if found := round(float(number) * unit):
            return int(found)
    raise UserError(
        f"--memory takes a size above 0 with a unit, such as 24GB, 7.5GB or 24576MiB, not {size!r}"
    )


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers imports whatever is installed, noisily, and advises on settings of ours."""
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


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
        build = partial(transformers.AutoModel.from_config, trust_remote_code=False)
        build = known[0]._from_config if known else build
        # A config can name code on the hub for attention and experts, which the model would fetch.
        config._experts_implementation = None
        with torch.device("meta"):
            try:
                with _limit_on_tensors():
                    built: torch.nn.Module = build(config, attn_implementation="sdpa")
            except ValueError as error:
                if "scaled_dot_product_attention" not in str(error):
                    raise
                with _limit_on_tensors():
                    built = build(config, attn_implementation="eager")
    except Exception as error:  # a config can be wrong in any way at all
        reason = first_line(error)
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
