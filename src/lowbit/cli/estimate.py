"""`lowbit estimate`: the memory of training a Hugging Face model, from its config alone."""

import json
import logging
from functools import partial
from typing import Annotated, Any

import torch
import typer

from lowbit.cli.errors import UserError
from lowbit.cli.flags import AsJson
from lowbit.memory import memory_report
from lowbit.optim.catalogue import OPTIMIZERS

_OPTIMIZERS = {name.lower(): kind for name, kind in OPTIMIZERS.items()}


def estimate(
    model: Annotated[str, typer.Argument(help="A name on the Hugging Face hub, or a folder.")],
    optimizer: Annotated[
        str, typer.Option(help=f"One of {', '.join(OPTIMIZERS)}. SGD has momentum.")
    ] = "AdamW",
    as_json: AsJson = False,
) -> None:
    """Show the memory that training a model takes with each recipe.

    It reads config.json alone: it downloads no weights, and runs none of the model's own code.
    """
    if (kind := _OPTIMIZERS.get(optimizer.lower())) is None:
        raise UserError(f"--optimizer must be one of {', '.join(OPTIMIZERS)}, not {optimizer!r}")
    momentum = {"momentum": 0.9} if optimizer.lower() == "sgd" else {}
    logging.disable(logging.WARNING)  # transformers imports whatever is installed, noisily
    try:
        built = _without_weights(model)
    finally:
        logging.disable(logging.NOTSET)
    report = memory_report(built, partial(kind, lr=0.0, **momentum))
    print(json.dumps(report.to_dict(), indent=2) if as_json else report)


def _without_weights(name: str) -> torch.nn.Module:
    try:
        import transformers
    except ImportError:
        raise UserError("estimate needs transformers: pip install 'lowbit[transformers]'") from None
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        named = (getattr(transformers, x, None) for x in config.architectures or ())
        known: list[Any] = [
            x for x in named if isinstance(x, type) and issubclass(x, transformers.PreTrainedModel)
        ]
        if config.architectures and not known:
            raise ValueError(f"transformers has no {config.architectures[0]}")
        # A config can name attention code on the hub, which building the model would fetch.
        safe: dict[str, Any] = {"attn_implementation": "eager"}
        with torch.device("meta"):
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
