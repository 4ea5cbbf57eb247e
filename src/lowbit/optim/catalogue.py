"""lowbit's own optimizers, and which of them some parameter groups belong to."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lowbit.checkpoint import VERSION_KEY
from lowbit.optim import transformers_adafactor
from lowbit.optim.adafactor import Adafactor
from lowbit.optim.adagrad import Adagrad
from lowbit.optim.adam import Adam, AdamW
from lowbit.optim.ademamix import AdEMAMix
from lowbit.optim.base import Optimizer
from lowbit.optim.came import CAME
from lowbit.optim.lamb import LAMB
from lowbit.optim.lars import LARS
from lowbit.optim.lion import Lion
from lowbit.optim.muon import Muon
from lowbit.optim.prodigy import Prodigy
from lowbit.optim.rmsprop import RMSprop
from lowbit.optim.schedule_free import AdamWScheduleFree
from lowbit.optim.sgd import SGD

#: An earlier one has a key in its groups that the later ones lack.
_DISTINCTIVE = (Muon, Adam, RMSprop, Adagrad, SGD, Adafactor, CAME, Prodigy, AdamWScheduleFree)
_OTHERS = (AdEMAMix, LARS, LAMB, Lion)
OPTIMIZERS: dict[str, Any] = {x.__name__: x for x in (AdamW, *_DISTINCTIVE, *_OTHERS)}
BY_LOWER_CASE_NAME = {name.lower(): kind for name, kind in OPTIMIZERS.items()}


def class_for(group: Mapping[str, Any]) -> Any:
    """None if there is none. Only our own files are matched with those that have no key of
    their own: RAdam's groups and state, for one, look just like LAMB's.
    """
    for kind in (
        *_DISTINCTIVE,
        transformers_adafactor.Adafactor,
        *_OTHERS * (VERSION_KEY in group),
    ):
        if all(key in group for key in _identifying_keys(kind)):
            return kind
    return None


def with_any_lr(kind: Any, params: Any, **options: Any) -> Optimizer:
    """For a caller that will never step it. Some need an lr, and one refuses it."""
    lr = None if kind is transformers_adafactor.Adafactor else 0.0
    built: Optimizer = kind(params, lr=lr, **options)
    return built


def _identifying_keys(kind: Any) -> tuple[str, ...]:
    return with_any_lr(kind, [torch.empty(0, 0)]).identifying_keys


def twin_of(optimizer: torch.optim.Optimizer) -> Optimizer:
    """Ours of the same algorithm, or else AdamW, with 32-bit state on the same parameters."""
    groups: Sequence[Mapping[str, Any]] = optimizer.param_groups
    kind = class_for(groups[0])
    known = {"params", "param_names", *(_identifying_keys(kind) if kind else ())}
    kept = [{key: x for key, x in group.items() if key in known} for group in groups]
    return with_any_lr(kind or AdamW, kept, bits=32)
