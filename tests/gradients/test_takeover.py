"""A second optimizer with a gradient mode, on parameters that the first still has."""

import pytest
import torch
from table import assert_identical, snapshot
from torch import nn

import lowbit
from lowbit.gradients.gradient_tensor import holder_of

MODES = {"quantized": lowbit.quantize_gradients, "backward": lowbit.step_in_backward}
modes = pytest.mark.parametrize("mode", MODES)


def zeros(count=1):
    return [nn.Parameter(torch.zeros(4)) for _ in range(count)]


def iterate(params, *optimizers):
    """Every gradient is 1."""
    sum(params).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def places(params):
    return [param[0].item() for param in params]


@pytest.mark.parametrize("old_mode", MODES)
@modes
@pytest.mark.parametrize("has_handles", [False, True])
def test_the_new_one_takes_over_and_the_old_one_raises(old_mode, mode, has_handles):
    def make(lr, name):
        optimizer = lowbit.SGD(params, lr=lr, gradients=None if has_handles else name)
        return optimizer, has_handles and MODES[name](optimizer)

    params = zeros()
    old, old_handle = make(1.0, old_mode)
    iterate(params, old)
    new, _ = make(10.0, mode)
    if has_handles:
        old_handle.remove()  # which must not end the new mode
    for expected in (-11, -21):
        params[0].sum().backward()
        assert holder_of(params[0].grad)
        before = snapshot(old)
        with pytest.raises(RuntimeError, match=f"another optimizer's {MODES[mode].__name__}"):
            old.step()
        assert_identical(snapshot(old), before)
        new.step()
        assert places(params) == [expected]


@modes
def test_parameters_that_only_the_old_one_has_get_ordinary_gradients(mode):
    params = zeros(2)
    old = lowbit.SGD(params, lr=1.0, gradients=mode)
    iterate(params, old)
    iterate(params, lowbit.SGD(params[1:], lr=10.0, gradients=mode))
    assert places(params) == [-1, -11]
    assert params[0].grad.tolist() == [1] * 4


@modes
def test_a_group_that_is_added_later_takes_over_too(mode):
    params = zeros(2)
    old, new = (lowbit.SGD([x], lr=1.0, gradients=mode) for x in params)
    new.add_param_group({"params": params[0], "lr": 10.0})
    iterate(params, new)
    assert places(params) == [-10, -1]
    with pytest.raises(RuntimeError, match="another optimizer's"):
        old.step()


@modes
def test_the_new_one_takes_over_what_was_frozen_for_the_old_one(mode):
    params = zeros(2)
    params[1].requires_grad_(False)
    old = lowbit.SGD(params, lr=1.0, gradients=mode)
    iterate(params, old)
    params[1].requires_grad_()
    iterate(params, lowbit.SGD(params[1:], lr=10.0, gradients=mode))
    assert places(params) == [-1, -10]


@modes
def test_optimizers_that_share_only_frozen_parameters_both_go_on(mode):
    *params, frozen = zeros(3)
    frozen.requires_grad_(False)
    both = [lowbit.SGD([x, frozen], lr=1.0, gradients=mode) for x in params]
    sum(params).sum().backward()
    assert all(holder_of(param.grad) for param in params)
    for optimizer in both:
        optimizer.step()
    assert places(params) == [-1, -1]


@modes
def test_a_sum_that_is_waiting_stays_with_the_parameter_as_a_gradient_would(mode):
    params = zeros()
    old = lowbit.SGD(params, lr=1.0, gradients="quantized")
    iterate(params)
    iterate(params, lowbit.SGD(params, lr=10.0, gradients=mode))
    assert places(params) == [-20]
    assert not old.state


def test_an_optimizer_that_is_refused_takes_nothing_over():
    params = zeros()
    old = lowbit.SGD(params, lr=1.0, gradients="quantized")
    with pytest.raises(RuntimeError, match="cannot work with Prodigy"):
        lowbit.Prodigy(params, gradients="backward")
    iterate(params)
    assert holder_of(params[0].grad)
    old.step()
    assert places(params) == [-1]


@modes
@pytest.mark.parametrize("way_back", ["delete", "take over"])
def test_the_old_one_can_come_back_as_its_error_says(mode, way_back):
    params = zeros()
    old, new = (lowbit.SGD(params, lr=lr, gradients=mode) for lr in (1.0, 10.0))
    if way_back == "delete":
        del new
    else:
        MODES[mode](old)
    iterate(params, old)
    iterate(params)
    assert holder_of(params[0].grad)
    old.step()
    assert places(params) == [-2]


@modes
def test_an_optimizer_with_the_option_is_not_told_to_remove_a_handle(mode):
    with pytest.raises(RuntimeError, match=f"already; it was given gradients='{mode}'"):
        MODES[mode](lowbit.SGD(zeros(), gradients=mode))
