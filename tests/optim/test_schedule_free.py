"""Schedule-free AdamW's two sets of weights."""

import pytest
import torch
from table import (
    Setup,
    assert_identical,
    error,
    params_of,
    snapshot,
    through_file,
    train,
    twins,
    weights,
)

import lowbit

SETUP = Setup("schedule-free", "auto8", "auto")


@pytest.mark.parametrize(("bits", "bound"), [(32, 1e-5), (8, 0.03)])
def test_both_modes_have_the_references_weights_and_checkpoints(bits, bound):
    [start] = weights((64, 128))
    ours, theirs = SETUP.ours(twins([start]), bits=bits), SETUP.torchs(twins([start]))
    train(ours, theirs, steps=20)
    y = params_of(theirs)[0].detach().clone()
    ours.eval(), theirs.eval()
    assert error(y, params_of(theirs)[0], start) > 0.05
    assert error(params_of(ours)[0], params_of(theirs)[0], start) < bound

    resumed, exported = SETUP.ours(twins(params_of(theirs))), SETUP.torchs(twins(params_of(ours)))
    resumed.load_state_dict(through_file(theirs.state_dict()))
    exported.load_state_dict(through_file(ours.dense_state_dict()))
    for optimizer in (ours, resumed, exported):
        optimizer.train()
        assert error(params_of(optimizer)[0], y, start) < bound


@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize(
    ("dtype", "master_bits"),
    [(torch.float32, None), (torch.bfloat16, None), (torch.float16, None), (torch.bfloat16, 24)],
)
def test_switching_back_and_forth_does_not_drift(bits, dtype, master_bits):
    [param] = weights((64, 256), dtype=dtype)
    train(optimizer := SETUP.ours([param], bits=bits, master_bits=master_bits), steps=20)
    y = optimizer.master_weight(param)

    def after(round_trips):
        for _ in range(round_trips):
            optimizer.eval(), optimizer.train()
        return optimizer.master_weight(param)

    settled = after(3)
    assert error(settled, y) < (2**-15 if master_bits else torch.finfo(dtype).eps) / 2
    assert_identical(after(50), settled)


def test_a_step_in_eval_mode_is_refused_and_changes_nothing():
    fresh = lowbit.AdamWScheduleFree(weights((64, 128)))
    train(used := SETUP.ours(weights((64, 128))), steps=2)
    used.eval()
    for optimizer in (fresh, used):
        before = snapshot(optimizer)
        with pytest.raises(RuntimeError, match=r"call optimizer.train\(\)"):
            train(optimizer, steps=1)
        assert_identical(snapshot(optimizer), before)


def test_a_step_that_a_grad_scaler_skips_is_not_counted():
    [param] = weights((64, 128))
    optimizer, scaler = SETUP.ours([param]), torch.amp.GradScaler(param.device.type)
    for gain in (1.0, 1.0, 1.0, torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale((param * gain).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.param_groups[0]["k"] == 4


def test_z_can_be_edited_only_inside_dense_state():
    [param] = weights((64, 128))
    train(optimizer := SETUP.ours([param]), steps=5)
    with optimizer.dense_state():
        optimizer.state[param]["z"].copy_(param.detach())
    before = param.detach().clone()
    optimizer.eval()
    assert_identical(param, before)
    optimizer.train()
    train(optimizer, steps=2)
    optimizer.state[param]["z"] = param.detach().clone()
    with pytest.raises(ValueError, match="dense_state"):
        optimizer.step()
