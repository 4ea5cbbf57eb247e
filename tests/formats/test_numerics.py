"""Gradients that break low-bit state. The truth is torch.optim on the same gradients."""

import math
from typing import NamedTuple

import pytest
import torch
from table import (
    BASIC,
    ELEMENTWISE,
    EVERY_BACKEND,
    EVERY_FORMAT,
    NATIVE,
    OPTIMIZERS,
    QUANTIZED,
    WITHOUT_NORMS,
    error,
    lacking,
    over,
    weights,
)

AUTO = ["auto8", "auto16"]
SHAPE = (16, 512)
WITHOUT_LION = [name for name in WITHOUT_NORMS if name != "lion"]
#: Where the second moment is means, it is not quantized, and tests of its format do not apply.
UNFACTORED = lacking(WITHOUT_NORMS, coupled_by="means")


class Outcome(NamedTuple):
    ours: torch.Tensor
    theirs: torch.Tensor
    our_steps: torch.Tensor  # each element's largest
    their_steps: torch.Tensor
    optimizer: torch.optim.Optimizer
    bits: int

    def assert_follows(self, where=...):
        assert error(self.ours[where], self.theirs[where]) < (0.4 if self.bits == 4 else 0.1)
        self.assert_no_large_step(where)

    def assert_no_large_step(self, where=...):
        factor = 5 if self.bits == 4 else 2
        assert self.our_steps[where].max() <= factor * self.their_steps[where].max()


def replay(setup, alter, steps, shape=SHAPE, arguments=(), **options):
    """Train from zero weights on N(0.3, 1) gradients, which `alter(grad, step)` changes."""
    params = [torch.nn.Parameter(torch.zeros(shape)) for _ in range(2)]
    both = setup.row.steady | dict(arguments)
    optimizers = [setup.ours(params[:1], **both, **options), setup.torchs(params[1:], **both)]
    largest = [torch.zeros(shape), torch.zeros(shape)]
    for step in range(steps):
        grad = torch.randn(shape) + 0.3
        alter(grad, step)
        for i, (param, optimizer) in enumerate(zip(params, optimizers, strict=True)):
            before, param.grad = param.detach().clone(), grad
            optimizer.step()
            largest[i] = torch.maximum(largest[i], (param.detach() - before).abs())
    return Outcome(*(p.detach() for p in params), *largest, optimizers[0], setup.bits)


def spike(value):
    def alter(grad, step):
        if step == 20:
            grad[3, 5] = value

    return alter


def others():
    mask = torch.ones(SHAPE, dtype=torch.bool)
    mask[3, 5] = False
    return mask


@over(WITHOUT_NORMS, formats=AUTO)
@pytest.mark.parametrize("size", [1e4, 1e8])
def test_neighbours_of_an_outlier_carry_on(setup, size):
    outcome = replay(setup, spike(size), 200)
    in_its_block = others()
    in_its_block[torch.arange(16) != 3], in_its_block[:, 128:] = False, False
    outcome.assert_follows(in_its_block)
    outcome.assert_follows()


@over(BASIC, formats=["dynamic", "dynamic2048sr"])
@pytest.mark.parametrize("size", [1e4, 1e8])
def test_an_outlier_stays_in_its_row_with_the_papers_codes(setup, size):
    outcome = replay(setup, spike(size), 60)
    assert outcome.ours.isfinite().all()
    outcome.assert_follows(torch.arange(16) != 3)
    if setup.is_adam:
        assert outcome.our_steps.max() < 10 * outcome.their_steps.max()


@over(ELEMENTWISE, formats=EVERY_FORMAT)
@pytest.mark.parametrize("value", [math.nan, -math.nan, math.inf, -math.inf, 1e21], ids=repr)
def test_one_broken_element_harms_only_itself(setup, value):
    outcome = replay(setup, spike(value), 40)
    assert torch.equal(outcome.ours.isfinite(), outcome.theirs.isfinite())
    if setup.divides or not math.isfinite(value):
        outcome.assert_follows(others())
    else:  # 1e21 is a valid momentum for SGD: an outlier of 70 octaves in that block
        outcome.assert_follows(torch.arange(16) != 3)
        assert outcome.our_steps[others()].max() < 1
    if setup.divides and math.isfinite(value):
        outcome.assert_no_large_step()
    outcome.optimizer.load_state_dict(outcome.optimizer.state_dict())  # and it can be resumed


@over(lacking(WITHOUT_LION, coupled_by="means"), formats=["auto8", "dynamic", "codebook4"])
@pytest.mark.parametrize("width", [64, 100])
def test_rare_embedding_rows_train(setup, width):
    rare = torch.arange(64) % 4 != 0

    def alter(grad, step):
        if step % 200:
            grad[rare] = 0

    replay(setup, alter, 430, (64, width)).assert_follows(rare)


@over(optimizers=["adamw", "amsgrad"], formats=["auto4", "codebook4"], backends=NATIVE)
def test_compensation_keeps_4_bit_errors_from_adding_up(setup):
    """Gradients of mean zero, where the true movement is a random walk too."""
    ours, plain = (
        replay(setup, lambda grad, _: grad.sub_(0.3), 500, rounding=rounding)
        for rounding in ("auto", "stochastic")
    )
    assert error(ours.ours, ours.theirs) < 0.6 * error(plain.ours, plain.theirs)


@over(optimizers=["sgd"], formats=EVERY_FORMAT, backends=NATIVE)
@pytest.mark.parametrize(("lr", "momentum"), [(0.3, 0.9), (2.0, 0.9), (0.2, 0.95)])
def test_rounding_errors_do_not_feed_back_through_the_gradient(setup, lr, momentum):
    """A replay cannot show this. The loss is |w|^2 / 2."""
    param = torch.nn.Parameter(torch.randn(SHAPE))
    optimizer = setup.ours([param], lr=lr, momentum=momentum)
    for _ in range(400):
        param.grad = param.detach().clone()
        optimizer.step()
    assert param.std() < 0.01


@over([name for name in OPTIMIZERS if name not in BASIC], ["auto8", "auto4"], NATIVE, True)
def test_every_optimizer_settles_as_its_fp32_form_does(setup):
    """The same loss, with a learning rate that falls to zero."""
    start, ends = torch.randn(8, 512) * 0.05, []
    for make in (setup.ours, setup.torchs):
        param = torch.nn.Parameter(start.clone())
        optimizer = make([param], **({"lr": 1e-3} if setup.optimizer == "lion" else {}))
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 400)
        for _ in range(400):
            param.grad = param.detach().clone()
            optimizer.step()
            schedule.step()
        ends.append(param.norm() / start.norm())
    assert ends[1] < 0.2
    assert ends[0] < max(2 * ends[1], 0.01)


@over(["adagrad", "ademamix"], ["auto8", "auto4"], NATIVE, fully=True)
def test_a_slow_slot_does_not_stall(setup):
    """In the end a step changes it by far less than a level, which nearest rounding would lose."""
    scales, slot = (
        10 ** (-2 * torch.rand(8, 512)),
        {"adagrad": "sum"}.get(setup.optimizer, "exp_avg_slow"),
    )
    outcome = replay(setup, lambda grad, _: grad.mul_(scales), 6000, (8, 512))
    assert error(outcome.ours, outcome.theirs) < (0.4 if setup.bits == 4 else 0.1)
    truth = 6000 * 1.09 * scales**2 if slot == "sum" else 0.3 * (1 - 0.9999**6000) * scales
    found = outcome.optimizer.dense_state_dict()["state"][0][slot]
    assert (found / truth).median().item() == pytest.approx(1, abs=0.03 if setup.bits == 8 else 0.3)


@over(["rmsprop"], ["auto8", "auto4", "dynamic", "linear8"], NATIVE, fully=True)
def test_a_steady_gradient_leaves_centered_rmsprop_a_variance(setup):
    """Its variance is a hundredth of its mean square: less than the rounding of either."""
    outcome = replay(setup, lambda grad, _: grad.mul_(0.1).add_(1), 1000)
    outcome.assert_no_large_step()
    outcome.assert_follows()


@over(optimizers=["adamw"], formats=["auto4"], backends=NATIVE)
@pytest.mark.parametrize("beta1", [0.9, 0.97])
def test_compensation_lets_adam_settle_within_a_step(setup, beta1):
    param = torch.nn.Parameter(torch.randn(SHAPE) * 0.05)
    optimizer = setup.ours([param], lr=1e-3, betas=(beta1, 0.999))
    for _ in range(1000):
        param.grad = param.detach().clone()
        optimizer.step()
    assert param.std() < 1e-3


@over(BASIC, formats=["auto4"], backends=NATIVE)
@pytest.mark.parametrize("size", [1e4, 1e8])
def test_an_outlier_at_4_bits_throws_no_neighbour_far(setup, size):
    outcome = replay(setup, spike(size), 300)
    outcome.assert_follows(torch.arange(16) != 3)
    assert error(outcome.ours[3, 6:128], outcome.theirs[3, 6:128]) < 0.6
    factor = 10 if setup.is_adam else 32  # the most that a value is ever rounded up by
    assert outcome.our_steps[others()].max() < factor * outcome.their_steps[others()].max()


@over(WITHOUT_NORMS, formats=AUTO)
def test_scales_over_four_decades(setup):
    scales = 10 ** (-4 * torch.rand(SHAPE))
    outcome = replay(setup, lambda grad, _: grad.mul_(scales), 300)
    outcome.assert_follows()
    if setup.divides:  # its steps are as large for small gradients, so they count as much
        outcome.assert_follows(scales < 1e-3)
    elif setup.optimizer == "lion":  # so are its, but one slot's byte must span all four decades
        assert error(outcome.ours[scales < 1e-3], outcome.theirs[scales < 1e-3]) < 0.3


@over(optimizers=["adamw", "amsgrad"], formats=["auto8"], backends=NATIVE)
def test_rounding_noise_does_not_build_up(setup):
    scales = 10 ** (-4 * torch.rand(8, 512))
    replay(setup, lambda grad, _: grad.mul_(scales), 10000, (8, 512)).assert_follows()


@over(UNFACTORED, formats=["auto8"], backends=NATIVE)
def test_second_moment_decays_when_gradients_fall(setup):
    def alter(grad, step):
        if step >= 200:
            grad[:, ::2] *= 0.1

    replay(setup, alter, 4000, (8, 512)).assert_follows((..., slice(0, None, 2)))


@over(BASIC, formats=[*AUTO, "auto4", "dynamic2048sr", "affine4", "codebook4"])
def test_momentum_reaches_exactly_zero(setup):
    def alter(grad, step):
        if step >= 50:
            grad[:, ::2] = 0

    outcome = replay(setup, alter, 400)
    outcome.assert_follows()
    [state] = outcome.optimizer.dense_state_dict()["state"].values()
    momentum = state["exp_avg" if setup.is_adam else "momentum_buffer"]
    assert not momentum[:, ::2].any()
    assert momentum[:, 1::2].any()


@over(WITHOUT_NORMS, formats=EVERY_FORMAT)
@pytest.mark.parametrize("factor", [1e-20, 1e15])
def test_tiny_and_huge_gradients(setup, factor, flush_denormal):
    if setup.row.coupled_by == "means":  # the product of two mean squares has to fit in fp32
        factor = min(factor, 1e9)
    replay(setup, lambda grad, _: grad.mul_(factor), 30).assert_follows()


@over(formats=EVERY_FORMAT)
def test_zero_blocks_do_not_move(setup, flush_denormal):
    outcome = replay(setup, lambda grad, _: grad[::2].zero_(), 10)
    assert not outcome.ours[::2].any()
    outcome.assert_follows()
    [state] = outcome.optimizer.dense_state_dict()["state"].values()
    per_element = [slot for slot in state.values() if slot.numel() == outcome.ours.numel()]
    assert not any(slot.view(SHAPE)[::2].any() for slot in per_element)


@over(["lion"], ["auto8"], NATIVE)
def test_lion_may_stop_early_where_gradients_do(setup, flush_denormal):
    """In full precision it goes on at full speed, however small its momentum has become."""
    outcome = replay(setup, lambda grad, step: grad.mul_(step < 5), 1500)
    assert error(outcome.ours, outcome.theirs) < 0.2
    assert (outcome.ours.abs() <= outcome.theirs.abs() + 1e-3).all()


@over(WITHOUT_LION, formats=["auto8"], backends=NATIVE)
def test_state_decays_to_nothing_without_nan(setup, flush_denormal):
    steps, arguments = 1500, {}
    if setup.row.coupled_by:  # Its steps are slow, so its momentum is made to decay in fewer.
        defaults, steps = setup.ours(weights(SHAPE)).defaults, 200
        if "betas" in defaults:
            arguments = {"betas": (0.5, *defaults["betas"][1:])}
        elif "beta1" in defaults:
            arguments = {"beta1": 0.5}
    outcome = replay(setup, lambda grad, step: grad.mul_(step < 5), steps, arguments=arguments)
    outcome.assert_follows()


@over(WITHOUT_NORMS, formats=["auto8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_weights_take_small_steps(setup, dtype):
    ours = torch.nn.Parameter(torch.ones(SHAPE, dtype=dtype))
    theirs = torch.nn.Parameter(torch.ones(SHAPE))
    # Adagrad's steps shrink, and at 1e-5 too few bf16 weights would move to give a steady mean.
    # Even its first step stays under half a last place, so nearest rounding would lose them all.
    lr, steps = 2e-4 if setup.optimizer == "adagrad" else 1e-5, 1000
    if setup.row.coupled_by:  # Its steps are slow, so it takes fewer and larger ones.
        lr, steps = setup.lr_for_a_step_of(1e-4, theirs), 100
    optimizers = [
        make([p], lr=lr, **setup.row.steady)
        for make, p in ((setup.ours, ours), (setup.torchs, theirs))
    ]
    for _ in range(steps):
        ours.grad = (torch.randn(SHAPE) + 0.3).to(dtype)
        theirs.grad = ours.grad.float()
        for optimizer in optimizers:
            optimizer.step()
    moved = [(1 - p.detach().double()).mean().item() for p in (ours, theirs)]
    assert moved[0] == pytest.approx(moved[1], rel=0.1)


@over(BASIC, formats=["fp32", "auto8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("size", [1.0, -300.0, 3e-6], ids=str)  # the last is subnormal in fp16
def test_half_precision_weights_are_rounded_once_without_bias(setup, dtype, size):
    ours = torch.nn.Parameter(torch.full((64, 512), size, dtype=dtype))
    theirs = torch.nn.Parameter(ours.detach().float())
    ours.grad, theirs.grad = torch.ones_like(ours), torch.ones_like(theirs)
    arguments = {"lr": abs(size) * 0.0123, "weight_decay": 1e-3}
    setup.ours([ours], **arguments).step()
    setup.torchs([theirs], **arguments).step()
    low, high = ours.detach().unique()
    assert high.cpu() == torch.nextafter(low.cpu(), high.cpu())
    truth, gap = theirs[0, 0].item(), high.item() - low.item()
    assert low.item() < truth < high.item()
    assert abs(ours.detach().double().mean().item() - truth) < 0.01 * gap


@over(ELEMENTWISE, formats=QUANTIZED, backends=EVERY_BACKEND)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_weights_keep_nan_and_infinity(setup, dtype):
    param = torch.nn.Parameter(torch.ones(SHAPE, dtype=dtype))
    param.grad = torch.ones_like(param)
    param.grad[0].view(torch.int16).fill_(0x7FFF)  # the NaN that is one carry from zero
    param.grad[1] = math.inf
    setup.ours([param]).step()
    assert param[0].isnan().all()
    assert (param[1].isfinite() == (setup.optimizer == "lion")).all()  # infinity has a sign
    assert param[2:].isfinite().all()
