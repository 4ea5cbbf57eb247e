"""A program's own clipping of one-byte sums, against the same calls on plain gradients."""

import math

import pytest
import torch
from table import EVERY_BACKEND, NATIVE, error, feed, over, twins, weights
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import lowbit

SHAPES = (16, 512), (70, 101), (1, 9)


def feed_alike(*sides):
    for same in [*zip(*sides, strict=True)] * 2:
        grad = torch.randn(same[0].shape) + 0.3
        for param in same:
            feed(param, grad)


def clipped_steps(clip, true_clip=None, **options):
    """Asserts that SGD moves as torch's does, and returns what the two calls of `clip` have."""
    ours = weights(*SHAPES)
    theirs, start = twins(ours), twins(ours)
    optimizer = lowbit.SGD(ours, lr=1.0, gradients="quantized", **options)
    feed_alike(ours, theirs)
    results = clip(ours), (true_clip or clip)(theirs)
    optimizer.step(), torch.optim.SGD(theirs, lr=1.0).step()
    assert max(map(error, ours, theirs, start)) < 0.05
    return *results, optimizer


@pytest.mark.parametrize("foreach", [None, False, True])
@pytest.mark.parametrize("p", [1, 2, 3.5, math.inf])
def test_clipping_by_any_norm_acts_and_returns_the_norm(p, foreach):
    found, truth, _ = clipped_steps(lambda x: clip_grad_norm_(x, 1.0, p, foreach=foreach))
    assert type(found) is torch.Tensor
    assert found.item() == pytest.approx(truth.item(), rel=0.03 if p == math.inf else 0.003)


@pytest.mark.parametrize("foreach", [None, False, True])
def test_clipping_by_value_acts(foreach):
    clipped_steps(lambda params: clip_grad_value_(params, 0.5, foreach=foreach))


@pytest.mark.parametrize(("programs", "own"), [(1.0, 3.0), (3.0, 1.0), (3.0, math.inf)])
def test_the_programs_limit_and_the_optimizers_both_act(programs, own):
    *_, optimizer = clipped_steps(
        lambda params: clip_grad_norm_(params, programs),
        lambda params: (clip_grad_norm_(params, programs), clip_grad_norm_(params, own)),
        max_grad_norm=own,
    )
    assert optimizer.grad_norm.item() == pytest.approx(programs, rel=1e-5)


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_clipping_by_the_l2_norm_rounds_nothing(backend):
    param = nn.Parameter(torch.zeros(16, 512))
    optimizer = lowbit.SGD([param], lr=1.0, gradients="quantized", backend=backend)
    feed(param, torch.randn(16, 512))
    before = param.grad.clone()
    clip_grad_norm_(param, 1.0)
    optimizer.step()
    assert error(-param, before / before.norm()) < 1e-6


@over(formats=["auto8"], backends=NATIVE)
def test_every_optimizer_steps_with_the_scaled_sums(setup):
    """Halving is exact, so it may happen before the rounding or after it."""
    late = weights(*SHAPES)
    early, start = twins(late), twins(late)
    optimizers = [setup.ours(x, gradients="quantized") for x in (late, early)]
    for step in range(4):
        for i, (a, b) in enumerate(zip(late, early, strict=True)):
            grad, factor = torch.randn_like(a) + 0.3, 0.5 ** ((step + i) % 3)
            feed(a, grad), feed(b, grad * factor)
            a.grad *= factor
        for optimizer in optimizers:
            optimizer.step()
    assert max(map(error, late, early, start)) < 1e-5


def test_a_norm_that_is_not_finite_raises_when_asked_to():
    [param] = weights((16, 512))
    with lowbit.quantize_gradients(_optimizer := lowbit.SGD([param])):
        feed(param, torch.randn(16, 512).fill_diagonal_(math.inf))
        with pytest.raises(RuntimeError, match="non-finite"):
            clip_grad_norm_(param, 1.0, error_if_nonfinite=True)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch cannot compile clip_grad_norm_")
def test_a_compiled_call_clips_too():
    clipped_steps(torch.compile(lambda params: clip_grad_norm_(params, 1.0), backend="aot_eager"))
