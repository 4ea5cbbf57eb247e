"""The optimizers whose state has rows, columns or offsets, each with its real reference."""

import importlib
from functools import partial
from typing import NamedTuple

import pytest
import torch

import lowbit
from lowbit.compat import transformers as compat


class Case(NamedTuple):
    kind: type
    reference: str  # its module and class
    arguments: dict

    def ours(self, params, **extra):
        return ready(self.kind(params, **self.arguments | extra))

    def theirs(self, params, **extra):
        module, _, name = self.reference.rpartition(".")
        pytest.importorskip(module)
        return ready(
            getattr(importlib.import_module(module), name)(params, **self.arguments | extra)
        )


def ready(optimizer):
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


_adafactor = partial(Case, lowbit.Adafactor, "torch.optim.Adafactor")
_of_transformers = partial(Case, compat.Adafactor, "transformers.optimization.Adafactor")
_came = partial(Case, lowbit.CAME, "came_pytorch.CAME")
_prodigy = partial(Case, lowbit.Prodigy, "prodigyopt.Prodigy")
_schedule_free = partial(Case, lowbit.AdamWScheduleFree, "schedulefree.AdamWScheduleFree")
_FIXED_LR = {"lr": 1e-3, "relative_step": False, "scale_parameter": False}

CASES = {
    "adafactor": _adafactor({}),
    "transformers": _of_transformers(_FIXED_LR | {"beta1": 0.9, "weight_decay": 0.1}),
    "came": _came({"lr": 1e-3, "weight_decay": 0.1}),
    "prodigy": _prodigy({"d0": 1e-4}),
    "schedule-free": _schedule_free({"weight_decay": 0.1, "warmup_steps": 3}),
}
#: Every argument that changes the arithmetic is in one of these.
VARIANTS = {
    "adafactor-all": _adafactor(
        {"lr": 0.5, "beta2_decay": -0.5, "eps": (0.9, 0.1), "d": 1.5, "weight_decay": 0.01}
        | {"maximize": True}
    ),
    "transformers-defaults": _of_transformers({}),
    "transformers-all": _of_transformers(
        {"eps": (0.1, 5.0), "clip_threshold": 0.5, "decay_rate": -0.5, "warmup_init": True}
    ),
    "came-all": _came(
        {"lr": 1e-3, "eps": (0.1, 0.1), "clip_threshold": 0.5, "betas": (0.8, 0.9, 0.99)}
    ),
    "prodigy-all": _prodigy(
        {"lr": 0.5, "betas": (0.8, 0.99), "beta3": 0.9, "eps": 0.1, "weight_decay": 0.5}
        | {"use_bias_correction": True, "safeguard_warmup": True, "d0": 1e-4, "d_coef": 8.0}
        | {"growth_rate": 1.2}
    ),
    "prodigy-sliced": _prodigy(
        {"betas": (0, 0.99), "weight_decay": 5.0, "decouple": False, "d0": 1e-4, "slice_p": 22}
    ),
    "schedule-free-all": _schedule_free(
        {"betas": (0.8, 0.9), "eps": 0.1, "r": 1.0, "weight_lr_power": 1.0, "warmup_steps": 5}
    ),
}
#: These have no reference but AdamW, from which they differ by design.
SMALL_ADAMS = {
    name: Case(lowbit.AdamW, "torch.optim.AdamW", options)
    for name, options in {
        "factored": {"factored": True},
        "factored-2": {"factored": True, "bits": 2},
        "unfactored-2": {"bits": 2},
    }.items()
}
EVERY_CASE = CASES | SMALL_ADAMS

#: Ragged with two bands, twice so that they share a launch; a stack; a convolution; small ones.
SHAPES = [(131, 300), (131, 300), (3, 20, 130), (40, 16, 3, 3), (5, 7), (130,), ()]


def each(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=list(cases))


def in_float64(params):
    return [torch.nn.Parameter(param.detach().double()) for param in params]
