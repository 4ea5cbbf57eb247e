"""A step that a GradScaler leaves to the device to skip, against one that it skips itself."""

import copy
import functools
import math
import types
from unittest import mock

import pytest
import ranks
import torch
from sharded import mesh_of, spread, step_alike
from table import DEVICE, assert_identical, params_of, snapshot, twins, weights
from torch.distributed.tensor import Shard

import lowbit

pytest.importorskip("triton")

OVERFLOWS = [True, False, False, True, True, False, True]


class Waiting(lowbit.AdamW):
    """The scaler waits for its verdict, as it does for any ordinary optimizer."""

    _step_supports_amp_scaling = False


def scaled_step(optimizer, scaler, gradients, overflows, before_step=lambda: None):
    optimizer.zero_grad()
    loss = sum((x * grad).sum() for x, grad in zip(params_of(optimizer), gradients, strict=True))
    scaler.scale(loss * (math.inf if overflows else 1)).backward()
    before_step()
    scaler.step(optimizer)
    scaler.update()


def start(kind=lowbit.AdamW, **options):
    """Its first step has been taken."""
    torch.manual_seed(0)
    optimizer = kind(weights((8, 512), (9,)), backend="triton", **options)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=1000.0)
    for _ in range(2):
        scaled_step(optimizer, scaler, [torch.randn(8, 512), torch.randn(9)], overflows=False)
    return optimizer, scaler


def run(optimizer, scaler, before_step=lambda: None):
    """Returns how often the scaler had to wait, and the gradients that the good steps left."""
    left = []
    with mock.patch.object(scaler, "_maybe_opt_step", wraps=scaler._maybe_opt_step) as waits:
        for overflows in OVERFLOWS:
            gradients = [torch.randn_like(param) for param in params_of(optimizer)]
            scaled_step(optimizer, scaler, gradients, overflows, before_step)
            left += [] if overflows else [param.grad for param in params_of(optimizer)]
    return waits.call_count, left


@pytest.mark.parametrize("unscale_first", [False, True])
def test_steps_skipped_on_the_device_leave_no_trace(unscale_first):
    def outcome(kind):
        optimizer, scaler = start(kind, max_grad_norm=1.0)
        torch.optim.lr_scheduler.ConstantLR(optimizer)
        waits, left = run(optimizer, scaler, lambda: unscale_first and scaler.unscale_(optimizer))
        return waits, (snapshot(optimizer), left, scaler.get_scale())

    (waits, found), (all_waits, expected) = outcome(lowbit.AdamW), outcome(Waiting)
    assert (waits, all_waits) == (0, len(OVERFLOWS))
    assert_identical(found, expected)
    assert found[0][1]["state"][0]["step"] == 2 + OVERFLOWS.count(False)


def test_a_step_that_needs_a_new_program_is_skipped_on_the_host():
    def outcome(kind):
        optimizer, scaler = start(kind)
        run(optimizer, scaler, before_step=lambda: optimizer.state.pop(params_of(optimizer)[1], 0))
        return snapshot(optimizer)

    assert_identical(outcome(lowbit.AdamW), outcome(Waiting))


def test_a_copy_after_a_skipped_step_has_the_true_count():
    optimizer, scaler = start()
    scaled_step(optimizer, scaler, twins(params_of(optimizer)), overflows=True)
    assert [state["step"] for state in copy.deepcopy(optimizer).state.values()] == [2, 2]


def test_the_count_is_set_right_in_state_that_other_code_has_copied():
    optimizer, scaler = start(max_grad_norm=1.0)
    scaled_step(optimizer, scaler, twins(params_of(optimizer)), overflows=True)
    assert not optimizer.grad_norm.isfinite()
    for param, state in optimizer.state.items():
        optimizer.state[param] = copy.deepcopy(state)
    assert [state["step"] for state in optimizer.state_dict()["state"].values()] == [2, 2]


class Overriding(lowbit.AdamW):
    @functools.wraps(lowbit.AdamW.step)
    def step(self):
        super().step()


def wrap_before_a_scheduler(optimizer):
    optimizer.step = types.MethodType(lambda self: lowbit.AdamW.step(self), optimizer)
    torch.optim.lr_scheduler.ConstantLR(optimizer)


def wrap_after_a_scheduler(optimizer):
    torch.optim.lr_scheduler.ConstantLR(optimizer)
    step = optimizer.step
    optimizer.step = functools.wraps(step)(lambda: step())


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (Overriding, lambda optimizer: None),
        (lowbit.AdamW, wrap_before_a_scheduler),
        (lowbit.AdamW, wrap_after_a_scheduler),
        (lowbit.AdamW, lambda optimizer: optimizer.register_step_pre_hook(lambda *_: None)),
        (lowbit.AdamW, lambda optimizer: optimizer.register_step_post_hook(lambda *_: None)),
    ],
    ids=["subclass", "inner wrapper", "outer wrapper", "hook before", "hook after"],
)
def test_the_scaler_decides_where_other_code_sees_the_step(kind, change):
    optimizer, scaler = start(kind)
    change(optimizer)
    assert run(optimizer, scaler)[0] == len(OVERFLOWS)


def test_a_scalers_subclass_decides_for_itself():
    class OfAFramework(torch.amp.GradScaler):
        pass

    assert run(start()[0], OfAFramework(DEVICE))[0] == len(OVERFLOWS)


@ranks.on_the_cpu
def test_sharded_parameters_never_skip_on_the_device(one_rank):
    [param] = weights((8, 512))
    optimizer = lowbit.AdamW(
        [torch.nn.Parameter(spread(param, mesh_of(), [Shard(0)]))], backend="triton"
    )
    step_alike(optimizer)
    assert not optimizer.step_engine.can_skip_on_device


def test_only_a_scaler_is_told_that_the_optimizer_unscales():
    """Lightning asks too, and would refuse to clip."""
    assert not hasattr(start()[0], "_step_supports_amp_scaling")


def test_a_step_that_fails_leaves_no_stale_scale():
    def outcome(kind):
        optimizer, scaler = start(kind)
        with mock.patch.object(optimizer, "scalars", side_effect=EOFError), pytest.raises(EOFError):
            scaled_step(optimizer, scaler, twins(params_of(optimizer)), overflows=False)
        scaler.update()
        run(optimizer, scaler)
        return snapshot(optimizer)

    assert_identical(outcome(lowbit.AdamW), outcome(Waiting))
