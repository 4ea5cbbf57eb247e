"""The manual's lines for programs that take a class path and literals, read as they read them."""

import ast
import pkgutil
import re
import shlex
from pathlib import Path

import pytest
import torch
from table import assert_identical, is_quantized, params_of, snapshot, train, twins, weights

PAGE = (Path(__file__).parents[2] / "docs" / "frameworks.md").read_text("utf-8")


def block_after(heading):
    return re.search(rf"### {heading}\n.*?```\w+\n(.*?)```", PAGE, re.S)[1]


def as_sd_scripts_does(params):
    _, path, _, *assignments = shlex.split(block_after("sd-scripts and musubi-tuner"))
    pairs = (assignment.split("=") for assignment in assignments)
    return pkgutil.resolve_name(path)(params, lr=1e-3, **{k: ast.literal_eval(x) for k, x in pairs})


def as_verl_does(params):
    config = pytest.importorskip("yaml").safe_load(block_after("verl"))["optim"]
    kind = pkgutil.resolve_name(f"{config['optimizer_impl']}:{config['optimizer']}")
    usual = {"lr": 1e-3, "weight_decay": 0.01, "betas": [0.9, 0.999]}
    return kind(params, **usual | config["override_optimizer_config"])


def as_torchtune_does(params):
    config = pytest.importorskip("yaml").safe_load(block_after("torchtune"))["optimizer"]
    return pkgutil.resolve_name(config.pop("_component_"))(params, **config)


@pytest.mark.parametrize("build", [as_sd_scripts_does, as_verl_does, as_torchtune_does])
def test_a_recipe_trains_and_outlasts_having_its_state_moved(build):
    """Between steps verl replaces every tensor of the state by one on another device, and back."""
    moved = build(weights((64, 128), dtype=torch.bfloat16))
    left = build(twins(params_of(moved)))
    for _ in range(3):
        train(moved, left, steps=1)
        for state in moved.state.values():
            state.update({key: x.clone() for key, x in state.items() if torch.is_tensor(x)})
    assert is_quantized(moved, params_of(moved)[0])
    assert_identical(snapshot(moved), snapshot(left))
