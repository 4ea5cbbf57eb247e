"""What docs/formats.md promises for single values, which the error of a whole run would hide."""

import math

import pytest
import torch
from table import EVERY_BACKEND, EVERY_QUANTIZED, NATIVE, codes_of, error, over, weights

import lowbit

SHAPE = (32, 128)


def step_on(optimizer, grad):
    [param] = optimizer.param_groups[0]["params"]
    param.grad = grad
    optimizer.step()
    return optimizer.state[param]


def stored_roots(setup, grad, **options):
    """The roots of RMSprop's second moment, which with no memory is the gradient's square."""
    plain = {"alpha": 0.0, "momentum": 0.0, "centered": False}
    step_on(optimizer := setup.ours(weights(grad.shape), **plain, **options), grad)
    return optimizer.dense_state_dict()["state"][0]["square_avg"].sqrt()


def key_ending(state, end):
    [key] = [key for key in state if key.endswith(end)]
    return key


every_format_of_squares = over(["rmsprop"], EVERY_QUANTIZED, NATIVE, fully=True)
log_formats = over(["rmsprop"], ["auto4", "auto8", "auto16"], NATIVE, fully=True)


@every_format_of_squares
def test_a_positive_second_moment_is_never_stored_as_zero(setup):
    grad = 10 ** (-6 * torch.rand(SHAPE))
    grad[:, ::32] = 0
    assert torch.equal(stored_roots(setup, grad) > 0, grad > 0)


@every_format_of_squares
@pytest.mark.parametrize("value", [1e21, math.inf, math.nan])
def test_a_broken_second_moment_is_stored_as_its_blocks_largest(setup, value):
    grad = torch.rand(SHAPE)
    grad[:, 0], grad[:, 1] = 2, value  # 2 is a level of every log grid, however coarse
    roots = stored_roots(setup, grad)
    torch.testing.assert_close(roots[:, 1], torch.full(SHAPE[:1], 2.0), rtol=0.05, atol=0)


@log_formats
@pytest.mark.parametrize("dead", [None, 0.0, 1e-16], ids=["all live", "zeros", "under the floor"])
def test_a_log_block_takes_the_finest_grid_that_covers_its_live_values(setup, dead):
    """The grid is even in bit patterns, so those measure the range and the error."""
    octaves = torch.linspace(0.5, 20, 512)[:, None]
    grad = 2 ** (torch.rand(512, 1) - octaves * torch.rand(512, 128))
    if dead is not None:
        grad[:, 0] = dead
    live = slice(0 if dead is None else 1, None)
    roots = stored_roots(setup, grad, rounding="nearest")
    found, truth = (x[:, live].contiguous().view(torch.int32) for x in (roots, grad))
    # The base lies on an eighth of an octave, and aligning it may waste one of the intervals.
    width = truth.amax(1) - truth.amin(1) + 2**20
    step = (1.001 * width / (2**setup.bits - 3)).log2().ceil().exp2()
    assert ((found - truth).abs().amax(1) <= step / 2 + 2).all()


@log_formats
def test_a_log_root_is_dropped_only_far_under_eps(setup):
    """The floor is about eps / 2048."""
    eps = 1e-6
    grad = torch.full(SHAPE, eps)
    grad[:, 0], grad[:, 1] = eps / 1024, eps / 16384
    roots = stored_roots(setup, grad, eps=eps)
    assert roots[:, 0].all()
    assert not roots[:, 1].any()


@over(["adamw"], ["auto8"], NATIVE)
def test_rounding_eps_for_the_ratio_format_changes_a_step_by_at_most_0_4_percent(setup):
    for eps in torch.linspace(1, 1.02, 9).tolist():
        param = torch.nn.Parameter(torch.zeros(SHAPE))
        step_on(setup.ours([param], lr=1, betas=(0.0, 0.0), eps=eps), torch.full(SHAPE, 1e-6))
        assert param.mean().item() == pytest.approx(-1e-6 / eps, rel=0.004)


@over(["ademamix"], ["auto8", "auto4"], NATIVE, fully=True)
def test_the_slow_momentum_has_8_bits_and_scales_on_quarters_of_an_octave(setup):
    optimizer = setup.ours(weights(SHAPE))
    step_on(optimizer, torch.randn(SHAPE))
    mantissas, _ = step_on(optimizer, torch.randn(SHAPE) * torch.rand(32, 1))[
        "exp_avg_slow:ratio8:128:scales"
    ].frexp()
    assert not (mantissas * 8).frac().any()


@over(["sgd"], ["auto8", "auto4"], NATIVE)
def test_a_momentum_that_is_merely_decaying_widens_no_minifloat_grid(setup):
    optimizer, grad = setup.ours(weights(SHAPE)), torch.rand(SHAPE) + 1
    grad[:, ::2] *= 1e-3
    state = step_on(optimizer, grad)
    assert (state[key_ending(state, "exponent_bits")] > 1).all()
    grad[:, ::2] = 0
    state = step_on(optimizer, grad)
    assert (state[key_ending(state, "exponent_bits")] <= 1).all()  # 0 and 1 are both linear


def test_a_one_byte_gradient_seven_octaves_under_its_neighbours_is_kept():
    param, grad = torch.nn.Parameter(torch.zeros(SHAPE)), torch.rand(SHAPE) + 1
    grad[:, :4] *= 2**-7
    optimizer = lowbit.SGD([param], lr=1.0)
    lowbit.quantize_gradients(optimizer)
    param.backward(grad.clone())
    optimizer.step()
    torch.testing.assert_close(-param.detach(), grad, rtol=0.25, atol=0)
    assert error(-param, grad) > 1e-3, "the gradient must have been quantized"


@over(["adamw", "sgd"], ["auto8", "dynamic", "dynamic4", "linear8", "codebook8"], NATIVE)
def test_a_block_of_zeros_holds_the_code_of_zero(setup):
    """Its scale is zero, so any code would decode alike, even one made from 0 / 0."""
    grad = torch.zeros(SHAPE)
    grad[0, 1] = 1
    state = step_on(setup.ours(weights(SHAPE)), grad)
    slots = [codes_of(state, key) for key in state if key.endswith(":codes")]
    assert slots
    assert all((codes[1:] == codes[0, 0]).all() for codes in slots)


@over(["rmsprop"], ["auto8", "auto16"], NATIVE, fully=True)
@pytest.mark.parametrize(("tangent", "stored"), [(3, 3), (200, 200), (1e9, 256)])
def test_a_mean_over_its_standard_deviation_is_kept_up_to_256(setup, tangent, stored):
    [param] = weights(SHAPE)
    optimizer = setup.ours([param], momentum=0.0)
    step_on(optimizer, torch.zeros(SHAPE))
    optimizer.state[param]["square_avg"] = torch.ones(SHAPE)
    optimizer.state[param]["grad_avg"] = torch.full(SHAPE, math.sin(math.atan(tangent)))
    state = optimizer.state_dict()["state"][0]
    scales = state[f"grad_avg:tangent{setup.bits}:128:scales"].float()
    torch.testing.assert_close(scales, torch.full_like(scales, stored), rtol=0.02, atol=0)


@pytest.mark.parametrize("backend", EVERY_BACKEND)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rounding_a_weight_never_carries_a_nan_over_into_zero(backend, dtype):
    """Only a NaN with its low bits set can carry. No half-precision gradient has those."""
    [param] = weights(SHAPE, dtype=dtype)
    optimizer = lowbit.SGD([param], momentum=0.9, bits=32, backend=backend)
    step_on(optimizer, torch.ones_like(param))["momentum_buffer"].view(torch.int32).fill_(2**31 - 1)
    step_on(optimizer, torch.ones_like(param))
    assert param.isnan().all()


def test_a_16_bit_residual_is_rounded_to_the_nearest_8_bit_one():
    [param], values = weights(SHAPE, dtype=torch.bfloat16), torch.rand(SHAPE) + 1
    optimizer = lowbit.SGD([param], lr=0.0, master_bits=32)
    optimizer.set_master_weight(param, values)
    optimizer.param_groups[0]["master_bits"] = 24
    step_on(optimizer, torch.zeros_like(param))
    last_place = 2.0**-15  # of 24 bits, between 1 and 2
    errors = (optimizer.master_weight(param) - values) / last_place
    assert errors.std() > 0.2, "the residual must have lost bits"
    assert abs(errors.mean()) < 0.02
