"""timm's registry of optimizers."""

import inspect
import re
from functools import wraps
from typing import Any

from lowbit.optim.catalogue import OPTIMIZERS
from lowbit.optim.muon import Muon

__all__ = ["register"]

_WITH_MOMENTUM = ("SGD", "RMSprop", "LARS")
#: These are timm's own, for its names "sgd" and "rmsprop".
_DEFAULTS = {"SGD": {"nesterov": True}, "RMSprop": {"alpha": 0.9}}


def _muon(params: Any, lr: float = 1e-3, **arguments: Any) -> Muon:
    """timm has one learning rate, so AdamW gets it too, and Muon the gain that suits it."""
    adamw = {"lr": lr, "weight_decay": arguments.get("weight_decay", 0.0)}
    return Muon(params, lr, **{"adamw": adamw, "adjust_lr_fn": "match_rms_adamw", **arguments})


def register() -> None:
    """Let timm build lowbit's optimizers by name, such as `--opt lowbit_adamw`.

    Options go in `--opt-kwargs`, as in `bits=4`. Calling it again does nothing.
    """
    from timm.optim import OptimInfo
    from timm.optim._optim_factory import default_registry

    if "lowbit_adamw" in default_registry.list_optimizers():
        return
    for name, kind in OPTIMIZERS.items():
        arguments = inspect.signature(kind).parameters
        about = {
            "description": f"lowbit's {name}, with 8-bit state",
            "has_eps": "eps" in arguments and isinstance(arguments["eps"].default, float),
            "has_betas": "betas" in arguments,
            "num_betas": 3 if name in ("AdEMAMix", "CAME") else 2,
            "has_momentum": name in _WITH_MOMENTUM,
            "defaults": _DEFAULTS.get(name),
        }
        for prefix in ("lowbit_", "lowbit"):
            build = _muon if kind is Muon else kind
            default_registry.register(OptimInfo(prefix + name.lower(), build, **about))
    create = default_registry.create_optimizer

    @wraps(create)
    def create_by_whole_name(model_or_params: Any, opt: str, *args: Any, **kwargs: Any) -> Any:
        """timm looks up only what follows the last "_", and would build torch's AdamW."""
        return create(model_or_params, re.sub("(?i)lowbit_", "lowbit", opt), *args, **kwargs)

    default_registry.create_optimizer = create_by_whole_name
