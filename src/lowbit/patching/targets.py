"""Which of our optimizers stands in for which class of another library, and when it cannot."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch

from lowbit.compat.bitsandbytes import optim as bitsandbytes
from lowbit.compat.transformers import Adafactor
from lowbit.engine.checks import check_parameter
from lowbit.optim.adam import Adam, AdamW
from lowbit.optim.base import Optimizer
from lowbit.optim.catalogue import OPTIMIZERS
from lowbit.patching import absent

#: It takes the original's arguments by name, and lowbit's options.
Replacement: TypeAlias = Callable[..., Optimizer]


class Library(NamedTuple):
    module: str
    replacements: Mapping[str, Replacement]  # by the name of the class
    package: str | None = None  # if modules outside `module` import those classes by name


def _for_torchao(
    kind: Replacement, /, bf16_stochastic_round: bool = True, **arguments: Any
) -> Optimizer:
    """We always round bf16 weights stochastically. Trainer passes `block_size` as text."""
    if isinstance(size := arguments.get("block_size"), str) and size.isdecimal():
        arguments["block_size"] = int(size)
    optimizer = kind(**arguments)
    for group in optimizer.param_groups:  # torchao's users change it with `fill_`
        group["lr"] = torch.tensor(float(group["lr"]), dtype=torch.float32, device="cpu")
    return optimizer


_TORCH = ("Adafactor", "Adagrad", "Adam", "AdamW", "Muon", "RMSprop", "SGD")
_BITSANDBYTES = [name for name in bitsandbytes.__all__ if name != "GlobalOptimManager"]
_TORCHAO = {
    f"{kind.__name__}{suffix}": partial(_for_torchao, kind, bits=bits)
    for kind in (Adam, AdamW)
    for suffix, bits in {"8bit": 8, "4bit": 4, "Fp8": 8}.items()
}
_OF_ONE_OPTIMIZER = {
    "came_pytorch": "CAME",
    "prodigyopt": "Prodigy",
    "schedulefree": "AdamWScheduleFree",
}

LIBRARIES = {
    "torch": Library("torch.optim", {name: OPTIMIZERS[name] for name in _TORCH}),
    "bitsandbytes": Library(
        "bitsandbytes.optim", {name: getattr(bitsandbytes, name) for name in _BITSANDBYTES}
    ),
    "torchao": Library("torchao.optim", _TORCHAO),
    "transformers": Library("transformers.optimization", {"Adafactor": Adafactor}, "transformers"),
    **{
        module: Library(module, {name: OPTIMIZERS[name]})
        for module, name in _OF_ONE_OPTIMIZER.items()
    },
}


def modules_of(libraries: Sequence[str]) -> dict[str, Library]:
    """Those libraries, or with no name all, by the modules that have their classes."""
    return {LIBRARIES[name].module: LIBRARIES[name] for name in libraries or LIBRARIES}


def provided_packages(libraries: Sequence[str]) -> list[str]:
    """The packages that a patch of those libraries makes up, where they are not installed."""
    return [name for name in libraries or LIBRARIES if name == absent.NAME]


def trial_of(replacement: Replacement, arguments: Mapping[str, Any]) -> Optimizer | str:
    """One of our optimizers to look at, or the reason why we cannot take these arguments.

    Building one writes into the caller's groups, so this one gets copies.
    """
    params = arguments["params"]
    if isinstance(params, list | tuple):
        params = [dict(group) if isinstance(group, dict) else group for group in params]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            trial = replacement(**{**arguments, "params": params, "gradients": None})
        for param in trial.current_view().params():
            if param.requires_grad:
                check_parameter(param)
    except (TypeError, ValueError) as error:
        return str(error)
    return trial
