"""max_grad_norm, against torch's clip_grad_norm_."""

import math

import pytest
import torch
from table import (
    EVERY_BACKEND,
    NATIVE,
    TWO_BITS,
    assert_identical,
    error,
    over,
    params_of,
    raw_snapshot,
    train,
    twins,
    weights,
)

import lowbit
from lowbit.engine import sums


@over(formats=["fp32", "auto8", TWO_BITS])
def test_max_grad_norm_clips_over_all_groups_as_torch_does(setup):
    ours = weights((16, 512), (70, 101), (1, 9))
    theirs, start = twins(ours), twins(ours)
    groups = [[{"params": x[:1]}, {"params": x[1:]}] for x in (ours, theirs)]
    clipped, truth = setup.ours(groups[0], max_grad_norm=50.0), setup.torchs(groups[1])
    for size in (1, 0.01, 30, 0.3):  # the second and the last are under the limit
        grads = [(torch.randn_like(param) + 0.3) * size for param in ours]
        for a, b, grad in zip(ours, theirs, grads, strict=True):
            a.grad, b.grad = grad.clone(), grad.clone()
        norm = torch.nn.utils.clip_grad_norm_(theirs, 50.0)
        clipped.step()
        truth.step()
        assert clipped.grad_norm.item() == pytest.approx(norm.item(), rel=1e-5)
        assert_identical([param.grad for param in ours], grads)
    bound = 0.02 if setup.optimizer == "muon" else setup.tolerance  # bf16 magnifies last bits
    assert max(map(error, ours, theirs, start)) < bound


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_the_norm_of_every_kind_of_gradient(backend, monkeypatch):
    monkeypatch.setattr(sums, "_MOST_BLOCKS", 20)
    params = weights((), (0,), (9, 301), (40, 3), (9, 301), (7, 5))
    for dtype in (torch.bfloat16, torch.float16, torch.float64, torch.complex64):
        params += weights((9, 301), dtype=dtype)
    for param in params[:-1]:
        param.grad = torch.randn_like(param) * 300  # its squares overflow fp16
    params[-1].grad = torch.randn(301, 9, dtype=torch.complex64).t()
    params[4].grad, params[5].grad = None, params[5].grad.to_sparse()
    optimizer = lowbit.SGD(params, max_grad_norm=1, backend=backend)
    optimizer.step()
    grads = [p.grad.to_dense().to(torch.complex128).flatten() for p in params if p.grad is not None]
    assert optimizer.grad_norm.item() == pytest.approx(torch.cat(grads).norm().item(), rel=1e-6)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_broken_gradient_spreads_as_in_torch(value):
    ours, theirs = weights((16, 512)), weights((16, 512))
    for [param] in (ours, theirs):
        param.grad = torch.ones_like(param)
        param.grad[0, 0] = value
    lowbit.AdamW(ours, max_grad_norm=1.0).step()
    torch.nn.utils.clip_grad_norm_(theirs, 1.0)
    torch.optim.AdamW(theirs).step()
    assert torch.equal(ours[0].isnan(), theirs[0].isnan())


def test_max_grad_norm_belongs_to_the_optimizer_and_is_not_saved():
    plain, clipped = lowbit.SGD(weights((4,))), lowbit.SGD(weights((4,)), max_grad_norm=1e-3)
    assert "max_grad_norm" not in clipped.state_dict()["param_groups"][0]
    clipped.load_state_dict(plain.state_dict())
    train(plain, clipped, steps=1)
    assert plain.grad_norm is None
    assert clipped.grad_norm > 0
    with pytest.raises(ValueError, match="whole optimizer"):
        lowbit.SGD([{"params": weights((4,)), "max_grad_norm": 1.0}])
    before, clipped.defaults["max_grad_norm"] = raw_snapshot(clipped), -1
    with pytest.raises(ValueError, match="above 0"):
        clipped.step()
    assert_identical(raw_snapshot(clipped), before)


@over(["adamw", "lamb"], ["auto8"], ["auto"])
def test_the_norm_is_never_read_back_from_its_device(setup):
    with torch.device("meta"):
        optimizer = setup.ours(weights((16, 512)), max_grad_norm=1.0)
        train(optimizer, steps=1)
    assert optimizer.grad_norm.is_meta


@over(["adamw", "lamb"], ["auto8"], NATIVE)
def test_threads_do_not_change_the_result(setup, set_threads):
    start = weights((4000, 1100))
    runs = []
    for threads in (1, 3):
        set_threads(threads)
        torch.manual_seed(1)
        runs.append(setup.ours(twins(start), max_grad_norm=1.0))
        train(runs[-1], steps=1)
    assert_identical(*map(params_of, runs))
