"""The sums that `quantize_gradients` keeps, and the option `gradients`."""

import copy
import math

import pytest
import torch
from table import (
    EVERY_BACKEND,
    NATIVE,
    assert_identical,
    error,
    feed,
    over,
    params_of,
    snapshot,
    twins,
    weights,
)
from torch import nn

import lowbit
from lowbit import quantize_gradients
from lowbit.gradients.gradient_tensor import holder_of


def summed(grads, backend="auto", **options):
    """What the step reads, once these have been accumulated."""
    param = nn.Parameter(torch.zeros_like(grads[0]))
    optimizer = lowbit.SGD([param], lr=1.0, backend=backend, **options)
    quantize_gradients(optimizer)
    for grad in grads:
        feed(param, grad)
    optimizer.step()
    return -param.detach()


def test_accumulation_has_no_bias():
    """Each addition is far less than a level of the sum, so nearest rounding would lose all."""
    first, small = torch.rand(512, 512) + 1, torch.full((512, 512), 1e-3)
    assert (summed([first, *[small] * 200]) - first).mean().item() == pytest.approx(0.2, rel=0.02)


def test_small_gradients_keep_their_relative_precision():
    scales = 10 ** (-4 * torch.rand(16, 512))
    grad = torch.randn(16, 512) * scales
    assert error(summed([grad]) / scales, grad / scales) < 0.06


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_a_broken_gradient_is_not_hidden_and_stays_in_its_element(backend):
    grad = torch.randn(16, 300)
    grad[0, :3], grad[1] = torch.tensor([math.nan, math.inf, -math.inf]), 0
    found, finite = summed([grad, grad], backend), grad.isfinite()
    assert torch.equal(found.isnan(), ~finite)
    assert not found[1].any()
    assert error(found[finite], 2 * grad[finite]) < 0.03


@pytest.mark.parametrize(
    ("shape", "dtype", "bound"),
    [
        ((9,), torch.float32, 1e-6),
        ((16, 512), torch.float64, 1e-14),
        ((16, 300), torch.complex64, 0.03),
    ],
    ids=str,
)
@pytest.mark.parametrize("options", [{}, {"block_size": "tensor"}], ids=str)
def test_other_kinds_of_tensor(shape, dtype, bound, options):
    grads = torch.randn(2, *shape, dtype=dtype)
    assert error(summed(grads, **options), grads.sum(0)) < bound


@over(["adamw"], ["auto8"], NATIVE)
def test_the_sums_take_a_byte_each_and_are_cleared(setup):
    [param] = weights((16, 512), dtype=torch.bfloat16)
    optimizer = setup.ours([param])
    quantize_gradients(optimizer)
    for clear in (optimizer.step, optimizer.zero_grad):
        param.sum().backward()
        assert sum(x.nbytes for x in holder_of(param.grad).tensors.values()) < 1.03 * param.numel()
        clear()
        before = snapshot(optimizer)
        optimizer.step()
        assert_identical(snapshot(optimizer), before)


@over(["adamw"], ["auto8"], NATIVE)
def test_a_modules_zero_grad_discards_its_own_sums_alone(setup):
    model = torch.nn.Sequential(torch.nn.Linear(128, 64), torch.nn.Linear(64, 128))
    optimizer, before = (
        setup.ours(model.parameters(), gradients="quantized"),
        twins(model.parameters()),
    )
    model(torch.randn(4, 128)).sum().backward()
    model[0].zero_grad()
    optimizer.step()
    unmoved = list(map(torch.equal, model.parameters(), before))
    assert unmoved == [True, True, False, False]


def test_the_option_gradients_starts_ends_and_outlasts_a_copy_but_is_never_saved():
    def gets_a_plain_gradient(optimizer):
        [param] = params_of(optimizer)
        optimizer.zero_grad()
        param.sum().backward()
        is_plain = not holder_of(param.grad)
        optimizer.step()
        return is_plain

    optimizer = lowbit.SGD([torch.nn.Parameter(torch.zeros(3))], lr=1.0, gradients="backward")
    assert not gets_a_plain_gradient(optimizer)
    assert "gradients" not in optimizer.state_dict()["param_groups"][0]
    copied = copy.deepcopy(optimizer)  # which follows the option from its first step on
    assert [gets_a_plain_gradient(copied) for _ in range(2)] == [True, False]
    for wanted in ("quantized", None, "backward"):
        optimizer.defaults["gradients"] = wanted
        gets_a_plain_gradient(optimizer)
        assert gets_a_plain_gradient(optimizer) == (wanted is None)
    assert params_of(optimizer)[0].tolist() == [-7.0] * 3
    with pytest.raises(ValueError, match="gradients must be one of None, 'quantized'"):
        lowbit.SGD(weights((3,)), gradients="8bit")


@over(["adamw"], ["auto8"], NATIVE)
def test_waiting_gradients_survive_a_new_format_and_removal(setup):
    [a], grad = weights((16, 512)), torch.rand(16, 512) + 1
    [b], [start] = twins([a]), twins([a])
    optimizer, b.grad = setup.ours([a]), grad
    with quantize_gradients(optimizer):
        feed(a, grad)
        optimizer.param_groups[0]["block_size"] = 64
        optimizer.step()
        feed(a, grad)
    setup.torchs([b]).step()
    assert error(a, b, start) < 1e-3
    assert error(a.grad, grad) < 0.03


def test_assigning_after_every_micro_batch_adds_no_more_noise_than_summing():
    def error_with(assigns):
        [param], gradients = weights((64, 128)), torch.randn(64, 64, 128) + torch.randn(64, 128)
        start, optimizer = param.detach().clone(), lowbit.SGD([param], 1.0, gradients="quantized")
        for gradient in gradients:
            param.backward(gradient)
            if assigns:
                param.grad = param.grad * 1
        optimizer.step()
        return error(start - param, gradients.sum(0))

    assert error_with(assigns=True) < 1.2 * error_with(assigns=False)
