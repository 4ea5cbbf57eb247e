"""A program's own clipping, which finds no gradients in a gradient mode."""

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_  # bound before any mode begins, as in most programs

import lowbit

modes = pytest.mark.parametrize("mode", [lowbit.step_in_backward, lowbit.quantize_gradients])


def clip_in_two_calls(params, limit):
    nn.utils.clip_grads_with_norm_(params, limit, torch.tensor(8.0))


clips = pytest.mark.parametrize("clip", [clip_grad_norm_, clip_in_two_calls])


def weight_and_optimizer(**options):
    """The gradient of the weight's sum has a norm of 8."""
    weight = nn.Parameter(torch.zeros(64))
    return weight, lowbit.SGD([weight], lr=1, **options)


@modes
@clips
def test_a_call_that_clips_nothing_warns_at_the_programs_line(mode, clip):
    weight, optimizer = weight_and_optimizer()
    with mode(optimizer):
        weight.sum().backward()
        with pytest.warns(UserWarning, match="clips nothing.*max_grad_norm") as caught:
            clip(iter([weight]), 1.0)
    assert [warning.filename for warning in caught] == [__file__]


@clips
def test_there_is_no_warning_where_the_step_clips(clip):
    weight, optimizer = weight_and_optimizer(gradients="quantized", max_grad_norm=1.0)
    weight.sum().backward()
    clip(weight, 1.0)
    optimizer.step()
    assert weight.norm().item() == pytest.approx(1)


@modes
@clips
def test_other_parameters_are_clipped_as_before(mode, clip):
    (weight, optimizer), (other, _) = weight_and_optimizer(), weight_and_optimizer()
    with mode(optimizer):
        (weight + other).sum().backward()
        clip(iter([other]), 1.0)
        clip([weight], float("inf"))  # programs do that to read the norm
    assert other.grad.norm().item() == pytest.approx(1)


@modes
def test_clipping_works_again_after_the_mode(mode):
    weight, optimizer = weight_and_optimizer()
    with mode(optimizer):
        weight.sum().backward()
        optimizer.step()
    weight.sum().backward()
    assert clip_grad_norm_(weight, 1.0).item() == 8
    assert weight.grad.norm().item() == pytest.approx(1)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch cannot compile clip_grad_norm_")
def test_a_mode_does_not_break_the_graph_of_a_compiled_call():
    (_, optimizer), (other, _) = weight_and_optimizer(), weight_and_optimizer()
    other.sum().backward()
    with lowbit.quantize_gradients(optimizer):
        torch.compile(lambda: clip_grad_norm_([other], 1.0), backend="eager", fullgraph=True)()
    assert other.grad.norm().item() == pytest.approx(1)
