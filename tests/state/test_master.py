"""master_bits: a residual beside each half-precision weight."""

import copy
import math

import pytest
import torch
from table import (
    EVERY_BACKEND,
    NATIVE,
    assert_identical,
    error,
    over,
    params_of,
    snapshot,
    through_file,
    train,
    twins,
    weights,
)

import lowbit
from lowbit.memory import state_bytes

halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
widths = pytest.mark.parametrize("master_bits", [24, 32])


def last_place(values, dtype):
    """The gap between values of `dtype` around each of these, in float64."""
    info = torch.finfo(dtype)
    return info.eps * values.double().abs().clamp(min=info.smallest_normal).log2().floor().exp2()


def awkward(dtype):
    """Values of every size, and those beside each power of two."""
    info = torch.finfo(dtype)
    low, high = (-26, 15) if dtype == torch.float16 else (-120, 127)
    powers = 2.0 ** torch.arange(low, high)[:, None]
    beside = 1 + torch.tensor([0, 1e-7, 1e-5, 1e-4, info.eps / 4, info.eps / 2, 0.3])
    spread = powers * (1 + torch.rand(high - low, 20))
    sizes = torch.cat([powers * beside, powers / beside, spread], 1).flatten()
    return torch.cat([sizes, -sizes, torch.tensor([0.0, -0.0, info.max])])


@pytest.mark.parametrize("backend", EVERY_BACKEND)
@halves
@widths
def test_weights_go_in_and_out(backend, dtype, master_bits):
    values = awkward(dtype)
    param = torch.nn.Parameter(torch.ones_like(values, dtype=dtype))
    optimizer = lowbit.SGD([param], lr=0.0, master_bits=master_bits, backend=backend)
    optimizer.set_master_weight(param, values)
    found, gap = optimizer.master_weight(param), last_place(values, dtype)
    assert ((param.double() - found.double()).abs() <= gap / 2).all(), "the weight is the nearest"
    extra = min(master_bits - 16, 13 if dtype == torch.float16 else 16)
    # fp16's subnormals are first rounded to 13 extra bits.
    twice = 2.0**-14 * (values.abs() < torch.finfo(dtype).smallest_normal)
    assert ((found.double() - values.double()).abs() <= gap * (2.0 ** -(extra + 1) + twice)).all()
    if master_bits == 32:
        normal = values.abs() >= torch.finfo(dtype).smallest_normal
        assert_identical(found[normal], values[normal])
    before, param.grad = twins([param]), torch.zeros_like(param)
    optimizer.step()  # at lr 0
    assert_identical([[param], optimizer.master_weight(param)], [before, found])


@over(formats=["auto8", "fp32"], backends=NATIVE)
def test_32_bits_beside_bf16_are_fp32_training_to_the_bit(setup):
    [single] = weights((16, 300))
    half = torch.nn.Parameter(single.detach().bfloat16())
    both = (
        setup.ours([half], master_bits=32, weight_decay=0.1),
        setup.ours([single], weight_decay=0.1),
    )
    both[0].set_master_weight(half, single)
    train(*both)  # it gives both the same bf16 gradients
    assert_identical(both[0].master_weight(half), single)


@over(["adamw", "sgd"], ["auto8"], NATIVE)
@halves
@widths
@pytest.mark.parametrize("start", [1.0, -1.001, 6.2e-5])  # the last falls into fp16's subnormals
def test_tiny_steps_add_up_in_every_element(setup, dtype, master_bits, start):
    half = torch.nn.Parameter(torch.full((16, 512), start, dtype=dtype))
    single = torch.nn.Parameter(half.detach().float())
    [origin], lr = twins([single]), abs(start) * (3e-5 if setup.is_adam else 3e-6)
    both = setup.ours([half], lr=lr, master_bits=master_bits), setup.torchs([single], lr=lr)
    half.grad, single.grad = torch.ones_like(half), torch.ones_like(single)
    for _ in range(700):
        for optimizer in both:
            optimizer.step()
    assert error(both[0].master_weight(half), single, origin) < 0.03


@halves
def test_steps_under_the_residuals_last_place_cross_a_rounding_boundary(dtype):
    param, gap = torch.nn.Parameter(torch.ones(64, 512, dtype=dtype)), torch.finfo(dtype).eps
    optimizer = lowbit.SGD([param], lr=gap / 256 / 8, master_bits=24)
    optimizer.set_master_weight(param, torch.full(param.shape, 1 + gap * 125 / 256))
    param.grad = -torch.ones_like(param)
    for _ in range(80):
        optimizer.step()
    moved = (optimizer.master_weight(param).double().mean() - 1) / gap * 256
    assert moved.item() == pytest.approx(135, abs=0.3)


@pytest.mark.parametrize("backend", EVERY_BACKEND)
@halves
@widths
def test_a_weight_can_be_overwritten_beside_a_stale_residual(backend, dtype, master_bits):
    [param] = weights((6, 700), dtype=dtype)
    optimizer = lowbit.SGD([param], lr=0.0, master_bits=master_bits, backend=backend)
    optimizer.set_master_weight(param, torch.randn(6, 700))
    written = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 2.0], dtype=dtype)[:, None]
    param.data.copy_(written)
    param.grad = torch.zeros_like(param)
    optimizer.step()
    torch.testing.assert_close(param.data, written.expand(6, 700), rtol=0, atol=0, equal_nan=True)


@over(formats=["auto8", "auto4", "fp32"], backends=NATIVE)
@widths
def test_resume_is_bit_exact_and_a_lost_residual_is_refused(setup, master_bits):
    first = setup.ours(weights((16, 300), (1, 7), dtype=torch.bfloat16), master_bits=master_bits)
    train(first, steps=2)
    second = setup.ours(twins(params_of(first)))
    with pytest.warns(UserWarning, match="master_bits="):
        second.load_state_dict(through_file(first.state_dict()))
    train(first, second, steps=2)
    assert_identical(snapshot(second), snapshot(first))
    key, saved = f"residual:{master_bits - 16}", copy.deepcopy(first.state_dict())
    saved["state"][0][key] = saved["state"][0][key].float()
    with pytest.raises(ValueError, match=f"{key}.* has dtype"):
        second.load_state_dict(saved)
    del saved["state"][0][key]
    with pytest.raises(ValueError, match=r"lacks .*'residual'"):
        second.load_state_dict(saved)
    assert key not in first.dense_state_dict()["state"][0]


def test_changing_master_bits_converts_the_residual():
    [param], values = weights((16, 512), dtype=torch.bfloat16), torch.randn(16, 512)
    optimizer = lowbit.SGD([param], lr=0.0, master_bits=32)
    optimizer.set_master_weight(param, values)
    for master_bits, size, share in [(24, 1, 2**-8), (32, 2, 2**-8), (None, 0, 0.5), (24, 1, 0.5)]:
        optimizer.param_groups[0]["master_bits"] = master_bits
        train(optimizer, steps=1)
        assert state_bytes(optimizer) // param.numel() == size
        wrong = (optimizer.master_weight(param) - values).abs() / last_place(values, torch.bfloat16)
        assert share / 4 < wrong.max() <= share


def test_strided_weights_and_mixed_dtypes():
    half, single = torch.nn.Parameter(torch.ones(300, 70).bfloat16().t()), *weights((16, 512))
    optimizer, values = lowbit.AdamW([half, single], master_bits=32), torch.randn(300, 70).t()
    optimizer.set_master_weight(half, values)
    optimizer.set_master_weight(single, torch.ones(16, 512))
    assert torch.equal(optimizer.master_weight(half), values)
    assert optimizer.master_weight(single).data_ptr() != single.data_ptr()
    train(optimizer, steps=1)
    assert (optimizer.master_weight(half) - values).abs().max() < 1.1e-3
    assert (single - 1).abs().max() < 1.1e-3
    assert ["residual:16" in state for state in optimizer.state.values()] == [True, False]


def test_bad_imports_change_nothing():
    params = weights((16, 512), (16, 512), dtype=torch.bfloat16)
    optimizer = lowbit.AdamW([{"params": params[0], "master_bits": 24}, {"params": params[1]}])
    before = snapshot(optimizer)
    for param, values, message in [
        (params[0], torch.ones(512), "of shape"),
        (params[0], [1.0], "plain tensor"),
        (params[1], torch.ones(16, 512), "needs master_bits"),
        (torch.ones(16, 512), torch.ones(16, 512), "not one of"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            optimizer.set_master_weight(param, values)
    assert_identical(snapshot(optimizer), before)
