"""Checkpoints of each released format version, which every later release must open whole.

The files are never rewritten. `PYTHONPATH=tests python tests/checkpoint/test_frozen.py` adds those
that the current version lacks: each holds weights, a state dict, its decoded values, and the result
of one more step.
"""

import copy
from operator import attrgetter
from pathlib import Path

import pytest
import torch
from releases import unlimited_elements
from table import (
    DEVICE,
    OPTIMIZERS,
    assert_identical,
    error,
    needs_llvm,
    params_of,
    ready,
    train,
    twins,
    weights,
)

import lowbit
from lowbit.checkpoint import VERSION
from lowbit.formats import SCHEMES
from lowbit.state.options import Precision

FOLDER = Path(__file__).parents[1] / "frozen"


IN_COMPAT = "compat.transformers.Adafactor"
STRANGE_SETTINGS = {IN_COMPAT: {"warmup_init": True}}  # loading must replace them


def class_named(name):
    return attrgetter(name)(lowbit)


def cases():
    """By file name: a row of the table, the weights' dtype, and options."""
    found = {name: (name, torch.float32, {}) for name in OPTIMIZERS}
    bell = torch.randn(64, 128, generator=torch.Generator("cpu").manual_seed(0), device="cpu")
    for name in ("adamw", "rmsprop"):  # between them, every kind of slot
        for scheme, about in SCHEMES.items():
            for bits in () if about.codebook else set(about.bits) - {2}:
                found[f"{name}-{scheme}{bits}"] = (
                    name,
                    torch.float32,
                    {"scheme": scheme, "bits": bits},
                )
        for bits in (4, 8):
            options = {"scheme": lowbit.fit_codebook(bell, bits), "bits": bits}
            found[f"{name}-codebook{bits}"] = name, torch.float32, options
    del found["adamw"], found["rmsprop"], found["factored"]
    for bits in (8, 4, 2):
        found[f"adamw-factored{bits}"] = "adamw", torch.float32, {"factored": True, "bits": bits}
    return found | {
        "adamw-auto2": ("adamw", torch.float32, {"bits": 2}),
        "ademamix-auto4": ("ademamix", torch.float32, {"bits": 4}),
        "adamw-fp32": ("adamw", torch.float32, {"bits": 32}),
        "adamw-one-scale": ("adamw", torch.float32, {"block_size": "tensor"}),
        "adamw-complex": ("adamw", torch.complex64, {}),
        "adamw-bf16-master24": ("adamw", torch.bfloat16, {"master_bits": 24}),
        "adamw-fp16-master32": ("adamw", torch.float16, {"master_bits": 32}),
    }


def step(optimizer, gradient):
    [param] = params_of(optimizer)
    before, param.grad = optimizer.master_weight(param), gradient
    optimizer.step()
    return optimizer.master_weight(param) - before


def freeze(path, name, dtype, options):
    torch.manual_seed(0)
    row = OPTIMIZERS[name]
    kind = IN_COMPAT if row.kind is class_named(IN_COMPAT) else row.kind.__name__
    [param] = params = weights((2, 133), dtype=dtype)
    train(
        optimizer := ready(row.kind(params, **row.arguments, **row.options, **options, min_size=0))
    )
    contents = {"class": kind, "weight": param.detach(), "saved": optimizer.state_dict()}
    contents |= {
        "dense": optimizer.dense_state_dict()["state"],
        "master": optimizer.master_weight(param),
    }
    contents = copy.deepcopy(contents) | {"gradient": torch.randn_like(param)}
    torch.save(contents | {"update": step(optimizer, contents["gradient"])}, path)


@pytest.mark.parametrize(
    "path", sorted(FOLDER.glob("v*/*.pt")), ids=lambda x: f"{x.parent.name}-{x.stem}"
)
def test_a_frozen_state_dict_opens_whole_and_goes_on(path):
    frozen = torch.load(path, DEVICE, weights_only=True)
    param = torch.nn.Parameter(frozen["weight"])
    optimizer = class_named(frozen["class"])(
        [param], **STRANGE_SETTINGS.get(frozen["class"], {"lr": 123.0})
    )
    with pytest.warns(UserWarning, match="the checkpoint's own format is restored"):
        optimizer.load_state_dict(frozen["saved"])
    decoded = optimizer.dense_state_dict()["state"]
    torch.testing.assert_close(decoded, frozen["dense"], rtol=1e-6, atol=1e-9, check_device=False)
    assert_identical(optimizer.master_weight(param), frozen["master"])
    bound = 0.05 if frozen["class"] == "Muon" or param.itemsize == 2 else 1e-3
    truth = frozen["update"]
    group = optimizer.param_groups[0]
    is_compensated = Precision.of(group).rounding == "compensated"
    if is_compensated and (group["bits"] == 4 or group.get("factored")):
        # That update holds its release's rounding noise, or the effect of its limit on a block's
        # scale. Without compensation, there is neither.
        group |= {"rounding": "stochastic"} if group["bits"] == 4 else {"bits": 32}
        exact = type(optimizer)(
            twins([param]), bits=32, **{k: group[k] for k in group.keys() & {"factored"}}
        )
        exact.load_state_dict(optimizer.dense_state_dict() | {"state": frozen["dense"]})
        truth = step(exact, frozen["gradient"])
    kept = unlimited_elements(group, frozen["dense"][0], frozen["gradient"], truth)
    assert error(step(optimizer, frozen["gradient"])[kept], truth[kept]) < bound


@needs_llvm
def test_version_1_of_compressions_residuals_opens(one_rank):
    residuals = {"weight": torch.arange(6.0).bfloat16(), "bias": torch.ones(2).bfloat16()}
    saved = {"lowbit_format": 1, "world_size": 1, "rank0": residuals}
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 2))
    compression = lowbit.distributed.compress_gradients(model)
    compression.load_state_dict(saved)
    assert_identical(compression.state_dict()["rank0"], residuals)


def test_every_format_of_this_version_is_frozen():
    assert {path.stem for path in (FOLDER / f"v{VERSION}").iterdir()} == set(cases())


if __name__ == "__main__":
    (FOLDER / f"v{VERSION}").mkdir(parents=True, exist_ok=True)
    for stem, case in cases().items():
        if not (path := FOLDER / f"v{VERSION}" / f"{stem}.pt").exists():
            freeze(path, *case)
