"""`fused=True` with fp16 gradients under a GradScaler, which only such an optimizer may have."""

import math
from unittest import mock

import pytest
import torch
from table import DEVICE, error, feed, needs_llvm, weights

import lowbit

pytestmark = needs_llvm

#: Unscaled, the gradients are far under the smallest fp16 value.
SIZE, SCALE = 1e-9, 2.0**30


def scaled_step(optimizer, scaler, params, gradients):
    scale = scaler.scale(torch.ones(()))
    for param, gradient in zip(params, gradients, strict=True):
        param.grad = None
        feed(param, gradient * scale)
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("AdamW", {"eps": SIZE}, {}),
        ("Adagrad", {"eps": SIZE}, {"backend": "torch"}),
        ("SGD", {"lr": 1e6, "momentum": 0.9}, {}),
        ("SGD", {"lr": 1e6}, {"max_grad_norm": 10 * SIZE}),
        ("SGD", {"lr": 1e6}, {"backend": "triton"}),
        ("SGD", {"lr": 1e6}, {"gradients": "quantized"}),
        ("SGD", {"lr": 1e6}, {"gradients": "quantized", "max_grad_norm": 10 * SIZE}),
    ],
    ids=str,
)
def test_the_steps_are_those_of_fp32_on_the_true_gradients(name, arguments, options):
    if options.get("backend") == "triton":
        pytest.importorskip("triton")
    params = [*weights((8, 512), dtype=torch.float16), *weights((9,))]
    starts = [param.detach().float().clone() for param in params]
    truths = [torch.nn.Parameter(start.clone()) for start in starts]
    theirs = getattr(torch.optim, name)(truths, **arguments)
    with lowbit.patch(bits=32, master_bits=32, **options):
        ours = getattr(torch.optim, name)(params, fused=True, **arguments)
    assert type(ours) is getattr(lowbit, name)
    scaler, limit = torch.amp.GradScaler(DEVICE, init_scale=SCALE), options.get("max_grad_norm")
    for overflows in (True, False, False, True, False):
        gradients = [torch.randn(param.shape) * SIZE for param in params]
        scaled_step(ours, scaler, params, [x * (math.inf if overflows else 1) for x in gradients])
        if not overflows:
            norm = torch.cat([x.flatten() for x in gradients]).norm()
            # Clipping adds 1e-6 to the norm, as torch's does.
            factor = min(limit / (norm + 1e-6), 1) if limit else 1
            for truth, gradient in zip(truths, gradients, strict=True):
                truth.grad = gradient * factor
            theirs.step()
    has_sums = "gradients" in options
    for param, truth, start in zip(params, truths, starts, strict=True):
        assert error(ours.master_weight(param), truth, start) < (0.03 if has_sums else 2e-3)
    assert scaler.get_scale() == SCALE / 4
    assert ours.state_dict()["state"][0]["step"] == 3
    if not has_sums:
        torch.testing.assert_close(params[1].grad, gradients[1], rtol=1e-6, atol=0)
    true_norm = pytest.approx(norm.item(), rel=5e-3 if has_sums else 1e-3)
    assert ours.grad_norm == (true_norm if limit else None)


class Wrapper:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def __getattr__(self, name):
        return getattr(self.optimizer, name)


def test_without_fused_the_scaler_refuses_fp16_gradients_as_it_does_for_torch():
    params = weights((3,), dtype=torch.float16)
    with pytest.raises(ValueError, match="unscale FP16"):
        scaled_step(lowbit.AdamW(params), torch.amp.GradScaler(DEVICE), params, [torch.zeros(3)])


def test_a_scale_that_is_left_on_a_wrapper_raises_before_any_change():
    params = weights((3,), dtype=torch.float16)
    optimizer, scaler = lowbit.AdamW(params, fused=True), torch.amp.GradScaler(DEVICE)
    with pytest.raises(RuntimeError, match="left its scale on a wrapper"):
        scaled_step(Wrapper(optimizer), scaler, params, [torch.zeros(3)])
    assert not optimizer.state


def test_a_step_that_fails_leaves_no_stale_scale():
    param = torch.nn.Parameter(torch.zeros(3, dtype=torch.float16))
    optimizer = lowbit.SGD([param], lr=1.0, fused=True)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=8.0)
    with (
        mock.patch.object(optimizer, "current_view", side_effect=EOFError),
        pytest.raises(EOFError),
    ):
        scaled_step(optimizer, scaler, [param], [torch.ones(3)])
    scaler.update()
    scaled_step(optimizer, scaler, [param], [torch.ones(3)])
    assert param.tolist() == [-1] * 3
