"""`fused=True` with fp16 gradients under a GradScaler, which only such an optimizer may have."""

import math

import pytest
import torch
from table import DEVICE, error, needs_llvm, weights

import lowbit

pytestmark = needs_llvm

#: Unscaled, the gradients are far under the smallest fp16 value.
SIZE, SCALE = 1e-9, 2.0**30


def scaled_step(optimizer, scaler, params, gradients):
    scale = scaler.scale(torch.ones(()))
    for param, gradient in zip(params, gradients, strict=True):
        param.grad = (gradient * scale).to(param.dtype)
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
    for param, truth, start in zip(params, truths, starts, strict=True):
        assert error(ours.master_weight(param), truth, start) < 2e-3
    assert scaler.get_scale() == SCALE / 4
    assert ours.state_dict()["state"][0]["step"] == 3
    torch.testing.assert_close(params[1].grad, gradients[1], rtol=1e-6, atol=0)
    assert ours.grad_norm == (pytest.approx(norm.item(), rel=1e-3) if limit else None)


class Wrapper:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def __getattr__(self, name):
        return getattr(self.optimizer, name)


@pytest.mark.parametrize(("fused", "wrap"), [(None, lambda x: x), (True, Wrapper)])
def test_the_scaler_refuses_where_its_scale_would_not_reach_the_step(fused, wrap):
    params = weights((3,), dtype=torch.float16)
    optimizer, scaler = lowbit.AdamW(params, fused=fused), torch.amp.GradScaler(DEVICE)
    with pytest.raises(ValueError, match="unscale FP16"):
        scaled_step(wrap(optimizer), scaler, params, [torch.zeros(3)])
