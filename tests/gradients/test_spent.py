"""What a program finds in `.grad` when stepping in backward. Any warning not expected fails."""

import math
from unittest import mock

import pytest
import torch
from table import feed
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import lowbit
from lowbit.gradients import spent
from lowbit.gradients.gradient_tensor import holder_of


def stepping(dtype=torch.float32):
    param = nn.Parameter(torch.zeros(64, 64, dtype=dtype))
    return param, lowbit.SGD([param], lr=1.0, gradients="backward")


@pytest.mark.parametrize(
    "norm_of",
    [
        lambda param: param.grad.norm(),
        lambda param: param.grad.data.norm(2, dim=(0, 1)),
        lambda param: torch._foreach_norm([param.grad])[0],
        lambda param: clip_grad_norm_(param, math.inf),
        lambda param: clip_grad_norm_(param, 1000.0, foreach=True),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
def test_the_norm_is_the_true_one_and_a_limit_that_is_not_reached_is_silent(norm_of, dtype):
    (param, optimizer), grad = stepping(dtype), torch.randn(64, 64, dtype=dtype)
    feed(param, grad)
    torch.testing.assert_close(norm_of(param), grad.norm())
    optimizer.step()


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((67, 301), {}),
        ((2000, 3), {}),
        ((300, 16), {}),
        ((67, 301), {"bits": 4, "maximize": True}),
        ((131, 133), {"factored": True}),
    ],
)
def test_the_update_of_a_quantized_tensor_gives_the_norm(shape, options, backend):
    param = nn.Parameter(torch.zeros(shape, dtype=torch.bfloat16))
    optimizer = lowbit.AdamW([param], gradients="backward", backend=backend, **options)
    for is_strided in False, False, True:
        grad = torch.randn_like(param)
        if is_strided:
            param.data = param.data.T.contiguous().T
        with mock.patch.object(spent, "_norm_of", side_effect=AssertionError):
            feed(param, grad)
        found = torch.linalg.vector_norm(param.grad, dtype=torch.float32)
        torch.testing.assert_close(found, grad.double().norm().float())
        optimizer.step()


def test_the_norm_of_an_fp16_gradient_does_not_overflow():
    param, _optimizer = stepping(torch.float16)
    feed(param, torch.full((64, 64), 2000.0))
    assert torch.linalg.vector_norm(param.grad, dtype=torch.float32) == 64 * 2000


LATE_USES = {
    "clip by norm": (lambda p: clip_grad_norm_(p, 1.0), "clipping or scaling"),
    "divide": (lambda p: p.grad.data.div_(4), "clipping or scaling"),
    "clip by value": (lambda p: clip_grad_value_(p, 0.1), "read as zeros"),
    "another norm": (lambda p: p.grad.norm(math.inf), "read as zeros"),
    "mask": (lambda p: p.grad[:3].zero_(), "read as zeros"),
    "NaN guard": (lambda p: p.grad.nan_to_num_(), "read as zeros"),
    "add": (lambda p: p.grad.add_(torch.ones(64, 64)), "read as zeros"),
    "assign": (lambda p: setattr(p, "grad", p.grad + 1), "read as zeros"),
    "assign to data": (lambda p: setattr(p.grad, "data", torch.ones(64, 64)), "read as zeros"),
    "drop": (lambda p: setattr(p, "grad", None), "discards nothing"),
    "zero": (lambda p: p.grad.zero_(), "discards nothing"),
}


@pytest.mark.parametrize("name", LATE_USES)
def test_a_late_use_warns_once_and_changes_no_weight(name):
    (param, optimizer), (use, message) = stepping(), LATE_USES[name]

    def train():
        for _ in range(2):
            param.sum().backward()
            use(param)
            optimizer.step()

    with pytest.warns(UserWarning, match=message) as caught:
        train()
    assert len(caught) == 1
    assert param.unique().tolist() == [-2]


def test_a_factor_on_a_gpu_is_read_only_once_it_has_arrived(monkeypatch):
    """The GPU's queue is emulated."""
    (param, optimizer), event = stepping(), mock.Mock(query=lambda: False)
    monkeypatch.setattr(spent, "has_own_memory", lambda device: True)
    monkeypatch.setattr(spent, "Queue", lambda *_, **__: mock.Mock(mark=lambda: event))
    param.sum().backward()
    holder_of(param.grad).scale(torch.tensor(0.5))
    optimizer.step()
    event.query = lambda: True
    with pytest.warns(UserWarning, match="clipping or scaling"):
        optimizer.step()


def test_its_values_read_as_zeros():
    param, _optimizer = stepping()
    param.sum().backward()
    with pytest.warns(UserWarning, match="read as zeros"):
        assert param.grad.tolist() == [[0] * 64] * 64


def test_what_another_hook_adds_later_in_backward_is_not_lost_in_silence():
    (param, optimizer), earlier = stepping(), nn.Parameter(torch.zeros(64, 64))

    def share(other):
        param.grad += other.grad

    earlier.register_post_accumulate_grad_hook(share)
    (earlier.clone() + param).sum().backward()
    with pytest.warns(UserWarning, match="changing them has no effect"):
        optimizer.step()
