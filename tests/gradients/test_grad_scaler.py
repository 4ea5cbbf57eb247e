"""A GradScaler, with plain gradients and in both modes, against torch's optimizer under one.

The tests freeze the heap, so that a search of it would not find their scalers.
"""

import gc
import math

import pytest
import torch
from table import DEVICE, assert_identical, error, params_of, snapshot, twins, weights

import lowbit

OVERFLOWS = [True, False, False, True, True, False, True]


def scaled_backward(optimizer, scaler, gradients):
    loss = sum((x * grad).sum() for x, grad in zip(params_of(optimizer), gradients, strict=True))
    scaler.scale(loss).backward()


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize(("mode", "bound"), [(None, 1e-5), ("quantized", 0.04)])
def test_steps_are_unscaled_and_skipped_as_torchs_are(mode, bound, fused, clips):
    ours = weights((8, 512), (9,))
    theirs, start = twins(ours), twins(ours)
    scalers = [torch.amp.GradScaler(DEVICE, init_scale=1000.0) for _ in range(2)]
    gc.freeze()
    optimizers = lowbit.SGD(ours, lr=0.1, gradients=mode, fused=fused), torch.optim.SGD(theirs, 0.1)
    for overflows in OVERFLOWS:
        micro_batches = [[torch.randn_like(param) for param in ours] for _ in range(2)]
        if overflows:
            micro_batches[0][0][3, 5] = math.inf
        for optimizer, scaler in zip(optimizers, scalers, strict=True):
            optimizer.zero_grad()
            for gradients in micro_batches:
                scaled_backward(optimizer, scaler, gradients)
            if clips:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(params_of(optimizer), 1.0)
            scaler.step(optimizer), scaler.update()
    assert max(map(error, ours, theirs, start)) < bound
    assert scalers[0].get_scale() == scalers[1].get_scale() == 1000 / 16
    assert optimizers[0].state[ours[0]]["step"] == OVERFLOWS.count(False)


@pytest.mark.parametrize(("dtype", "fused"), [(torch.float32, None), (torch.float16, True)])
def test_a_scaler_raises_when_stepping_in_backward(dtype, fused):
    scaler = torch.amp.GradScaler(DEVICE, init_scale=8.0)
    gc.freeze()
    optimizer = lowbit.SGD(weights((8, 512), (9,), dtype=dtype), gradients="backward", fused=fused)
    scaled_backward(optimizer, scaler, [1.0, 1.0])
    with pytest.raises(RuntimeError, match="cannot work with a GradScaler"):
        scaler.step(optimizer)


@pytest.mark.parametrize("mode", ["quantized", "backward"])
def test_a_scaler_that_is_switched_off_changes_nothing(mode):
    params, idle = weights((8, 512)), torch.amp.GradScaler(DEVICE, enabled=False)
    with_it, without = (lowbit.AdamW(x, gradients=mode) for x in (params, twins(params)))
    scaled_backward(with_it, idle, [1.0]), idle.step(with_it)
    params_of(without)[0].sum().backward(), without.step()
    assert_identical(snapshot(with_it), snapshot(without))


def test_an_optimizer_without_fp16_gradients_does_not_claim_to_unscale():
    """Lightning asks too, and would refuse to clip."""
    [param] = weights((4,))
    param.sum().backward()
    assert not hasattr(lowbit.AdamW([param], fused=True), "_step_supports_amp_scaling")
