"""Other code's writes to a frozen 8-bit weight, such as an adapter that is merged and unmerged."""

import pytest
import torch
from int8 import grid_of, grid_steps, int8_weight
from table import assert_identical

pytestmark = pytest.mark.filterwarnings("ignore:an 8-bit weight is being changed")
each_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str
)


def frozen_weight(dtype=torch.float32, shape=(64, 300)):
    weight = int8_weight(shape, dtype).requires_grad_(False)
    return weight, weight.decoded(torch.float32)


def share_of(moved, expected):
    return ((moved * expected).sum() / expected.square().sum()).item()


@each_dtype
def test_subtracting_what_was_added_restores_the_bytes(dtype):
    weight, _ = frozen_weight(dtype)
    before = weight.packed.clone()
    first, second = 4e-4 * torch.randn(2, *weight.shape)
    weight.data += first
    weight.data.T[3:].sub_(second.T[3:], alpha=0.5)
    assert not torch.equal(weight.packed, before)
    weight.T[3:].add_(second.T[3:], alpha=0.5)
    weight.data -= first.to(dtype)
    assert_identical(weight.packed, before)


@each_dtype
@pytest.mark.parametrize("size", [2e-5, 2e-3, 4e-2])
def test_one_addition_has_no_bias(size, dtype):
    weight, start = frozen_weight(dtype, (512, 512))
    weight.data += (change := size * torch.randn(weight.shape))
    assert share_of(weight.decoded(torch.float32) - start, change) == pytest.approx(1, abs=0.04)
    assert grid_steps(weight, start + change) < 0.5


@pytest.mark.parametrize("size", [4e-3, 4e-2])
def test_a_change_that_outgrows_the_scales_rounds_the_weight_only_once(size):
    weight, start = frozen_weight(torch.bfloat16)
    change, results = size * torch.randn(weight.shape), []
    for _ in range(20):
        weight.data += change
        weight.data -= change
        results.append(weight.packed.clone())
    assert_identical(results[-1], results[1])
    assert grid_steps(weight, start) < 0.6


def test_a_change_that_is_made_on_a_copy_is_undone_too():
    weight, start = frozen_weight()
    for _ in range(50):
        change = 4e-4 * torch.randn(weight.shape)
        weight.data.copy_(weight.data.clone() + change)
        weight.data -= change
    assert grid_steps(weight, start) < 0.2


def test_small_steps_still_add_up_in_every_element():
    weight, truth = frozen_weight()
    direction = torch.randn(weight.shape)
    for _ in range(100):
        step = 1e-5 * (direction + 3 * torch.randn(weight.shape))
        for x in (weight.data, truth):
            x.mul_(0.9999).sub_(step)
    # Independent roundings have a variance of at most the distance that they cover, in levels.
    covered = 100 * (step.abs() + 1e-4 * truth.abs()) / grid_of(weight)
    assert grid_steps(weight, truth) < 1.1 * covered.mean().sqrt()


def test_a_repeated_change_whose_sum_is_zero_gets_new_noise():
    weight, truth = frozen_weight()
    step = torch.tensor([2.0**-16, -(2.0**-16)]).repeat(64, 150)
    for _ in range(100):
        weight.data += step
    assert grid_steps(weight, truth + 100 * step) < 2


@each_dtype
def test_new_values_get_scales_that_fit_them(dtype):
    weight, _ = frozen_weight(dtype)
    for size in (1e-3, torch.nan, 10, 0, 0.02):
        weight.data.copy_(values := (size * torch.randn(weight.shape)).to(dtype))
        tolerance = 0.02 * values.nan_to_num().abs().max().item()
        torch.testing.assert_close(weight.clone(), values, rtol=0, atol=tolerance, equal_nan=True)


def test_a_moving_average_in_a_frozen_weight_has_no_bias():
    weight, start = frozen_weight()
    target, truth = start + 0.006 * torch.randn(weight.shape), start.clone()
    for _ in range(150):
        for average in (weight.data, truth):
            average.mul_(0.99).add_(target, alpha=0.01)
    moved = weight.decoded(torch.float32) - start
    assert share_of(moved, truth - start) == pytest.approx(1, abs=0.04)
