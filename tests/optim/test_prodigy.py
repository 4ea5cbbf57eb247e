"""What Prodigy has beyond an update per element: its estimate `d`, and what that rules out."""

from unittest import mock

import pytest
import torch
from table import Setup, assert_identical, error, params_of, snapshot, train, twins, weights

import lowbit

PRODIGY = Setup("prodigy", "auto8", "auto")


@pytest.mark.parametrize(("bits", "bound"), [(32, 1e-3), (8, 0.05), (4, 0.25)])
def test_d_follows_the_references_on_the_way_to_a_minimum(bits, bound):
    start, target = weights((64, 128)), torch.randn(64, 128)
    pair = lowbit.Prodigy(twins(start), bits=bits), PRODIGY.torchs(twins(start), d0=1e-6)
    for _ in range(200):
        noise = torch.randn_like(target)
        for optimizer in pair:
            [param] = params_of(optimizer)
            param.grad = param.detach() - target + noise
            optimizer.step()
    ours, theirs = (optimizer.param_groups[0]["d"] for optimizer in pair)
    assert type(ours) is float
    assert theirs > 1e-2
    assert ours == pytest.approx(theirs, rel=bound)


@pytest.mark.parametrize("bits", [8, 4])
def test_steps_that_other_code_undoes_do_not_count_as_progress(bits):
    start, target = weights((64, 128)), torch.randn(64, 128)
    pair = lowbit.Prodigy(twins(start), bits=bits), PRODIGY.torchs(twins(start), d0=1e-6)
    for optimizer in pair:
        [param] = params_of(optimizer)
        for _ in range(150):
            param.grad = param.detach() - target
            optimizer.step()
            param.data.copy_(param.data.clamp(start[0].data - 0.05, start[0].data + 0.05))
    ours, theirs = (optimizer.param_groups[0]["d"] for optimizer in pair)
    assert ours == pytest.approx(theirs, rel=0.1 if bits == 8 else 0.3)


def test_the_starting_point_stays_where_it_was_first_rounded_to():
    train(optimizer := PRODIGY.ours(weights((512, 128)), d_coef=0.0), steps=3)
    before = optimizer.dense_state_dict()["state"][0]["p0"]
    train(optimizer, steps=200)
    assert error(optimizer.dense_state_dict()["state"][0]["p0"], before) < 1e-5


def test_a_checkpoint_without_momentum_brings_its_own_betas():
    train(theirs := PRODIGY.torchs(weights((64, 128)), betas=(0.0, 0.999)), steps=3)
    ours = lowbit.Prodigy(twins(params_of(theirs)))
    ours.load_state_dict(theirs.state_dict())
    start = params_of(ours)[0].detach().clone()
    train(ours, theirs, steps=3)
    assert error(params_of(ours)[0], params_of(theirs)[0], start) < 0.05


def test_warm_up_from_lr_0_and_a_frozen_group_are_as_in_the_reference():
    start = weights((64, 128), (64, 128))
    pair = [
        make([{"params": [a]}, {"params": [b], "lr": 0.0}], weight_decay=10.0)
        for make, (a, b) in ((PRODIGY.ours, twins(start)), (PRODIGY.torchs, twins(start)))
    ]
    for step in range(10):
        for optimizer in pair:
            optimizer.param_groups[0]["lr"] = max(step - 1, 0) / 10
        train(*pair, steps=1)
        if step == 1:
            assert_identical(params_of(pair[0]), start)
    assert [group["k"] for group in pair[0].param_groups] == [8, 8]
    for found, expected, first in zip(*map(params_of, pair), start, strict=True):
        assert error(found, expected, first) < 0.05


def test_a_step_reads_back_once_however_many_tensors_there_are():
    train(optimizer := PRODIGY.ours(weights(*[(64, 128), (7,)] * 10)), steps=3)
    reads = []

    def counting(name):
        original = getattr(torch.Tensor, name)
        return mock.patch.object(torch.Tensor, name, lambda x: reads.append(name) or original(x))

    with counting("item"), counting("tolist"), counting("__float__"), counting("__bool__"):
        optimizer.step()
    assert reads == ["tolist"]


def test_unequal_rates_are_refused_before_anything_changes():
    train(optimizer := PRODIGY.ours([{"params": [x]} for x in weights((64, 128), (5,))]), steps=2)
    optimizer.param_groups[1]["lr"] = 0.5
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="must be the same or 0"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_settings_without_effect_say_so():
    a, b = weights((5,), (5,))
    with pytest.warns(UserWarning, match="takes 'd_coef' from its first group"):
        lowbit.Prodigy([{"params": [a]}, {"params": [b], "d_coef": 2.0}])
    with pytest.warns(UserWarning, match="fsdp_in_use has no effect"):
        lowbit.Prodigy([a], fsdp_in_use=True)
    with pytest.warns(UserWarning, match="'factored' has no effect"):
        lowbit.Prodigy([{"params": [a], "factored": True}])


def test_it_cannot_step_in_backward():
    with pytest.raises(RuntimeError, match="needs sums over all gradients"):
        lowbit.Prodigy(weights((64, 128)), gradients="backward")


def test_zero_redundancy_is_refused(one_rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    with pytest.raises(RuntimeError, match="sees only its own share"):
        train(ZeroRedundancyOptimizer(weights((64, 128)), lowbit.Prodigy), steps=1)
