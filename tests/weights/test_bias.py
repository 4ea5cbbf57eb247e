"""Rounding must not speed a run up or slow it down, from the first step on.

Our movement is projected on the true one, over a large tensor. Noise then averages out, and what
is left of the difference from 1 is bias. A distance could not tell the two apart.
"""

from functools import partial

import pytest
import torch
from int8 import WITH_FEEDBACK, beside_truth, in_fp32, int8_weight
from table import EVERY_FORMAT, slow_after
from torch import nn

import lowbit

pytestmark = pytest.mark.filterwarnings("ignore:8-bit weights are only rounded stochastically")

SHAPE = (128, 1024)
ADAMW = lowbit.AdamW, torch.optim.AdamW, {"lr": 1e-5}
with_and_without_warm_up = pytest.mark.parametrize("warm_up", [1, 20], ids=["at once", "warm-up"])


def assert_unbiased(case, weight, warm_up, gradient="signs", steps=30, **options):
    """After each step it is within 1%, and four standard errors, of the true movement."""
    start = in_fp32(weight)
    plain, pair = beside_truth(case, weight, **options)
    steady = torch.randn(SHAPE).sign() if gradient == "signs" else torch.randn(SHAPE)
    for step in range(1, steps + 1):
        grad = steady + 2 * torch.randn(SHAPE) if gradient == "noisy" else steady
        weight.grad = grad.to(weight.dtype)
        plain.grad = weight.grad.float()
        for optimizer in pair:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * min(step / warm_up, 1)
            optimizer.step()
        true = plain.detach() - start
        terms = (pair[0].master_weight(weight) - plain.detach()) * true / true.square().sum()
        bias, standard_error = terms.sum().item(), terms.norm().item()
        assert abs(bias) < 0.01 + 4 * standard_error, step
    assert standard_error < 0.01  # or a bias could hide in it


@with_and_without_warm_up
@pytest.mark.parametrize("gradient", ["signs", "noisy"])
@pytest.mark.parametrize("name", slow_after(1, WITH_FEEDBACK))
def test_feedback_has_no_bias(name, gradient, warm_up):
    assert_unbiased(WITH_FEEDBACK[name], int8_weight(SHAPE), warm_up, gradient)


def test_factored_limits_the_steps_of_8_bit_and_of_fp32_weights_alike():
    case = lowbit.AdamW, None, {"lr": 1e-5, "factored": True}
    assert_unbiased(case, int8_weight(SHAPE), 1, "normal", steps=150)


#: Options for a weight, and its dtype.
WEIGHTS = {
    "int8": ({}, torch.float32),
    "int8 of bf16": ({}, torch.bfloat16),
    "fp32": ({}, torch.float32),
    "bf16": ({}, torch.bfloat16),
    "fp16": ({}, torch.float16),
    "bf16 and 8 bits": ({"master_bits": 24}, torch.bfloat16),
    "fp16 and 16 bits": ({"master_bits": 32}, torch.float16),
}


def weight_named(name):
    _, dtype = WEIGHTS[name]
    if name.startswith("int8"):
        return int8_weight(SHAPE, dtype)
    return nn.Parameter((torch.randn(SHAPE) * 0.02).to(dtype))


@with_and_without_warm_up
@pytest.mark.parametrize("weight", WEIGHTS)
def test_no_format_of_weight_has_a_bias(weight, warm_up):
    assert_unbiased(ADAMW, weight_named(weight), warm_up, **WEIGHTS[weight][0])


@with_and_without_warm_up
@pytest.mark.parametrize("weight", ["int8", "bf16"])
@pytest.mark.parametrize("state", slow_after(2, EVERY_FORMAT))
def test_no_format_of_state_has_a_bias(state, weight, warm_up):
    case, options = ADAMW, EVERY_FORMAT[state][0] | {"block_size": 128}
    if state == "dynamic4":  # it has no level at -1, and so shrinks a momentum with any weight
        case, options = (partial(lowbit.AdamW, **options),) * 2 + ADAMW[2:], {}
    assert_unbiased(case, weight_named(weight), warm_up, **options)
