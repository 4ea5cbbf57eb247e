"""Rounding noise must not repeat, must cancel over time, and must have no bias."""

import warnings

import pytest
import torch
from table import (
    BACKENDS,
    ELEMENTWISE,
    EVERY_BACKEND,
    NATIVE,
    assert_identical,
    error,
    over,
    params_of,
    snapshot,
    through_file,
    train,
    twins,
    weights,
)

import lowbit

pytestmark = pytest.mark.slow

SHAPE = (8, 512)


def zero_all_tensors(optimizer, make):
    for state in optimizer.state.values():
        for tensor in filter(torch.is_tensor, state.values()):
            tensor.zero_()
    return optimizer


def restart_inside_dense_state(optimizer, make):
    with optimizer.dense_state():
        return zero_all_tensors(optimizer, make)


def load_torchs_first_step(optimizer, make):
    saved = optimizer.dense_state_dict()
    for state in saved["state"].values():
        state["step"].fill_(1)
    optimizer.load_state_dict(saved)
    return optimizer


#: The ways in which a program starts an optimizer again. Each returns the one to go on with.
RESTARTS = {
    "rebuilt": lambda optimizer, make: make(),
    "cleared": lambda optimizer, make: optimizer.state.clear() or optimizer,
    "zeroed": zero_all_tensors,
    "dense_state": restart_inside_dense_state,
    "loaded": load_torchs_first_step,
}


def wandering(make, restart, dtype, every, steps):
    """How far zero-mean gradients move weights near 0.02, at a rate far under their precision."""
    torch.manual_seed(0)
    param = torch.nn.Parameter(torch.full(SHAPE, 0.02, dtype=dtype))
    optimizer = make([param], 0)
    for step in range(steps):
        param.grad = torch.randn(SHAPE).to(dtype)
        optimizer.step()
        if step % every == every - 1:
            optimizer = restart(optimizer, lambda seed=step: make([param], seed + 1))
    return (param.detach().float() - 0.02).norm()


@pytest.mark.parametrize("name", RESTARTS)
@pytest.mark.parametrize(("dtype", "every"), [(torch.bfloat16, 10), (torch.float16, 1)], ids=str)
def test_a_restarted_optimizer_rounds_as_one_with_a_new_seed_does(name, dtype, every):
    lr = 1e-5 if dtype == torch.bfloat16 else 1e-6
    found, truth = (
        wandering(make, restart, dtype, every, 60 * every)
        for make, restart in [
            (lambda params, _: lowbit.Adam(params, lr=lr), RESTARTS[name]),
            (lambda params, seed: lowbit.Adam(params, lr=lr, seed=seed), RESTARTS["rebuilt"]),
        ]
    )
    assert found < 1.2 * truth


@over(formats=["auto8", "fp32"])
def test_no_optimizer_ratchets_its_weights_when_it_is_rebuilt(setup):
    """Repeated noise would round the same elements up in every round, and no others."""
    param = torch.nn.Parameter(torch.ones(SHAPE, dtype=torch.bfloat16))
    lr = {"sgd": 3e-4, "lars": 0.3, "muon": 0.01, "rmsprop": 3e-5}.get(setup.optimizer, 3e-4)
    if setup.row.coupled_by in ("means", "totals"):
        lr = setup.lr_for_a_step_of(3e-4, param.float())
    for _ in range(100):
        param.grad = torch.randn_like(param)
        setup.ours([param], lr=lr).step()
    assert (param != 1).float().mean() > 0.5
    assert (param - 1).abs().max() < 0.1


def test_a_small_tensor_does_not_stand_still_for_good():
    """Here most steps change no element, and so leave the weight's checksum as it was."""
    param = torch.nn.Parameter(torch.full((16,), 0.75, dtype=torch.bfloat16))
    truth = 0
    for _ in range(1000):
        param.grad = torch.randn_like(param) + 1
        truth += 5e-5 * param.grad.float().sign().mean()
        lowbit.Adam([param], lr=5e-5).step()
    assert (0.75 - param.float()).mean().item() == pytest.approx(truth.item(), rel=0.3)


def test_small_gradients_beside_large_ones_move_without_bias_at_4_bits():
    """Even noise would move them 11% too little."""
    ours, theirs = (torch.nn.Parameter(torch.zeros(64, 512)) for _ in range(2))
    optimizers = lowbit.SGD([ours], momentum=0.9, bits=4), torch.optim.SGD([theirs], momentum=0.9)
    for _ in range(500):
        ours.grad = theirs.grad = (torch.randn(64, 512) + 0.3) * torch.tensor([0.1, 1]).repeat(256)
        for optimizer in optimizers:
            optimizer.step()
    assert (ours[:, ::2].mean() / theirs[:, ::2].mean()).item() == pytest.approx(1, abs=0.015)


def test_one_byte_gradients_draw_new_noise_after_a_rebuild():
    [param], gradient = weights(SHAPE), torch.randn(SHAPE)
    errors = []
    for _ in range(64):
        before, optimizer = param.detach().clone(), lowbit.SGD([param], lr=1.0)
        with lowbit.quantize_gradients(optimizer):
            param.backward(gradient)
            optimizer.step()
        errors.append(before - param.detach() - gradient)
    assert torch.stack(errors).mean(0).norm() < 0.2 * errors[0].norm()  # 1 / 8 if unrelated


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
def test_the_checksum_is_the_same_on_every_back_end_and_for_any_strides(dtype):
    [param], numbers = weights((40, 130), dtype=dtype), set()
    grad = torch.randn_like(param)
    for backend in EVERY_BACKEND:
        for values in (param.detach().clone(), param.detach().T.contiguous().T):
            twin = torch.nn.Parameter(values)
            twin.grad, optimizer = grad, lowbit.SGD([twin], momentum=0.9, backend=backend)
            optimizer.step()
            numbers.add(optimizer.state[twin]["number"])
    assert len(numbers) == 1


def test_replicas_agree_although_their_gradients_differ_in_the_last_bits():
    first = lowbit.AdamW(weights(SHAPE, (64,), dtype=torch.bfloat16))
    second = lowbit.AdamW(twins(params_of(first)))
    for a, b in zip(params_of(first), params_of(second), strict=True):
        a.grad = torch.randn(a.shape).bfloat16()  # drawn in bf16, some could be exactly 0
        b.grad = (a.grad.view(torch.int16) ^ 1).view(torch.bfloat16)
    first.step(), second.step()
    numbers = [[state["number"] for state in x.state.values()] for x in (first, second)]
    assert numbers[0] == numbers[1]


@pytest.mark.parametrize("name", RESTARTS)
def test_a_resume_is_exact_across_a_restart(name):
    first = lowbit.AdamW(weights(SHAPE, (9,), dtype=torch.bfloat16))
    train(first)
    second = lowbit.AdamW(twins(params_of(first)))
    second.load_state_dict(through_file(first.state_dict()))
    both = [RESTARTS[name](x, lambda x=x: lowbit.AdamW(params_of(x))) for x in (first, second)]
    train(*both)
    assert_identical(*map(snapshot, both))


def test_going_back_to_one_state_again_and_again_gets_a_warning():
    half, single = (lowbit.AdamW(weights(SHAPE, dtype=x)) for x in (torch.bfloat16, torch.float32))
    for optimizer, expected in ((half, 1), (single, 0)):
        train(optimizer)
        saved = through_file(optimizer.state_dict())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for state_dict in [optimizer.state_dict] * 8 + [lambda x=saved: x] * 8:
                train(optimizer, steps=1)
                optimizer.load_state_dict(state_dict())
        assert ["same state 5 times" in str(x.message) for x in caught] == [True] * expected


def late_movements(optimizers, gradient, steps, first):
    """Of each optimizer's one parameter, from step `first` on."""
    params = [params_of(optimizer)[0] for optimizer in optimizers]
    for step in range(steps):
        if step == first:
            starts = [param.detach().clone() for param in params]
        grad = gradient(step)
        for param, optimizer in zip(params, optimizers, strict=True):
            param.grad = grad.to(param.dtype)
            optimizer.step()
    return [(param.detach() - start).float() for param, start in zip(params, starts, strict=True)]


def pair(setup, options=(), **arguments):
    ours, theirs = ([torch.nn.Parameter(torch.zeros(SHAPE))] for _ in range(2))
    return setup.ours(ours, **dict(options), **arguments), setup.torchs(theirs, **arguments)


def ordinary():
    return torch.randn(SHAPE) + 0.3


@over(["adamw"], ["auto8"], NATIVE)
def test_the_second_moment_decays_truly_long_after_a_spike(setup):
    found = late_movements(pair(setup), lambda t: ordinary() * (1e4 if t == 500 else 1), 8000, 6000)
    assert error(*found) < 0.1


@over(["adamw"], ["auto4"], NATIVE)
def test_4_bit_steps_shrink_when_gradients_fall_a_millionfold(setup):
    optimizers = pair(setup, betas=(0.9, 0.99))
    ours, theirs = late_movements(optimizers, lambda t: ordinary() * 1e-6 ** (t / 1500), 1500, 1125)
    assert ours.norm() < 2 * theirs.norm()


def bias(ours, theirs):
    """The part of the error that lies along the true movement, as a share of that."""
    return (((ours - theirs) * theirs).sum() / theirs.square().sum()).item()


def beside_independent_noise(setup, gradient, steps, first=0):
    """The movements with our noise, with a new seed at every step, and of torch's."""
    ours, theirs = pair(setup)
    independent = setup.ours(twins(params_of(ours)))

    def reseeding(step):
        independent.param_groups[0]["seed"] = step
        return gradient(step)

    return late_movements([ours, independent, theirs], reseeding, steps, first)


@over(["adamw", "sgd"], ["auto8", "auto4"], NATIVE)
@pytest.mark.parametrize("period", [2, 3, 8, 13, 89])
def test_periodic_gradients_do_not_fall_in_with_the_noise(setup, period):
    """If they did, errors would repeat whole. A small part does: see docs/formats.md."""
    cycle = torch.randn(period, *SHAPE)
    cycle += 0.3 - cycle.mean(0)
    ours, independent, truth = beside_independent_noise(setup, lambda t: cycle[t % period], 2000)
    assert error(ours, truth) < 1.5 * error(independent, truth)
    assert abs(bias(ours, truth)) < (0.002 if setup.bits == 8 else 0.02)


@pytest.mark.parametrize("period", [2, 3, 8, 13, 89])
def test_periodic_updates_round_weights_no_worse_than_independent_noise_would(period):
    cycle, steps = torch.randn(period, *SHAPE), 1500
    cycle = (cycle - cycle.mean(0)).bfloat16().float()
    params = [torch.full(SHAPE, 1.5, dtype=dtype) for dtype in (torch.bfloat16, torch.float32)]
    optimizers = lowbit.SGD(params[:1], lr=5e-4), torch.optim.SGD(params[1:], lr=5e-4)
    ours, theirs = late_movements(optimizers, lambda t: cycle[t % period], steps, 0)
    chance = 5e-4 * cycle.abs() / 2**-7  # of moving by one place
    independent = 2**-7 * (steps * (chance * (1 - chance)).mean()).sqrt()
    assert (ours - theirs).square().mean().sqrt() < independent


@over(ELEMENTWISE, ["auto8"], NATIVE)
def test_even_noise_adds_no_bias_to_a_long_run(setup):
    """Any noise leaves some where a rule takes a maximum or a sign, as in amsgrad and Lion."""
    scales = 10 ** (-2 * torch.rand(SHAPE))
    ours, independent, truth = beside_independent_noise(
        setup, lambda _: ordinary() * scales, 5000, 2500
    )
    assert abs(bias(ours, truth)) < max(0.005, abs(bias(independent, truth)))


@over(["adamw", "sgd"], ["auto8", "auto4"], NATIVE)
def test_in_closed_loop_the_weights_settle_where_torchs_do(setup):
    """The loss is |w - target|^2 / 2, with noise on its gradient."""
    target, optimizers = torch.rand(SHAPE), pair(setup, lr=0.01)
    means = [torch.zeros(SHAPE), torch.zeros(SHAPE)]
    for step in range(2000):
        noise = torch.randn(SHAPE)
        for optimizer, mean in zip(optimizers, means, strict=True):
            [param] = params_of(optimizer)
            param.grad = param.detach() - target + noise
            optimizer.step()
            mean += param.detach() * (step >= 1000) / 1000
    assert abs(bias(*means)) < 0.002
    assert (means[0] - target).norm() < 1.1 * (means[1] - target).norm()


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_elements_rounding_errors_cancel(backend):
    """A weight gains 0.3 of a place at each step. Independent noise would stray by 7 places."""
    param = torch.nn.Parameter(torch.ones(SHAPE, dtype=torch.bfloat16))
    optimizer, param.grad = lowbit.SGD([param], lr=0.3 / 128, backend=backend), -param.detach()
    for _ in range(256):
        optimizer.step()
    assert ((param.float() - 1) * 128 - 0.3 * 256).std() < 2


def correlations_between_slots(seeds):
    """For each element, that of the two moments' rounding errors, with these seeds in turn."""
    train(adam := lowbit.Adam(params := weights(SHAPE), bits=4))
    errors = []
    for seed in seeds:
        adam.param_groups[0]["seed"] = seed
        exact = lowbit.Adam(twins(params), bits=32)
        exact.load_state_dict(adam.dense_state_dict())
        train(adam, exact, steps=1)
        ours, truth = (x.dense_state_dict()["state"][0] for x in (adam, exact))
        ratios = [x["exp_avg"] / x["exp_avg_sq"].sqrt() for x in (ours, truth)]
        errors.append([ratios[0] - ratios[1], ours["exp_avg_sq"] / truth["exp_avg_sq"] - 1])
    return torch.cosine_similarity(*map(torch.stack, zip(*errors, strict=True)), dim=0)


def test_the_rounding_errors_of_an_elements_slots_are_unrelated():
    ours, independent = map(correlations_between_slots, ([0] * 200, range(200)))
    assert abs(ours.mean()) < 0.01  # over all elements
    assert ours.std() < 1.1 * independent.std()  # and within each


@over(
    ["adamw", "amsgrad", "rmsprop", "lamb"], ["auto8", "auto4", "dynamic", "linear8"], NATIVE, True
)
def test_with_no_eps_a_weight_whose_gradient_stops_stays_finite(setup):
    decay = {"alpha": 0.9} if setup.optimizer == "rmsprop" else {"betas": (0.8, 0.9)}

    def gradient(step):
        grad = ordinary() * 1e-3
        grad[3, 5] *= step < 100
        grad[4] *= step < 100
        return grad

    ours, theirs = late_movements(pair(setup, lr=1e-3, eps=0, **decay), gradient, 1200, 0)
    assert theirs.isfinite().all()
    assert ours.isfinite().all()
    assert (ours[3, 5] - theirs[3, 5]).abs() < 0.1 * theirs.abs().max()


@over(["adamw", "rmsprop", "adagrad"], ["auto8"], NATIVE)
@pytest.mark.parametrize("way", ["at once", "slowly", "after loading"])
def test_a_long_fall_of_eps_gets_one_warning(setup, way):
    train(optimizer := setup.ours(weights(SHAPE), eps=1e-3))
    if way == "after loading":
        saved, optimizer = optimizer.state_dict(), setup.ours(params_of(optimizer))
        optimizer.load_state_dict(saved)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for eps in [1e-4, 1e-5, 1e-5] if way == "slowly" else [1e-8, 1e-8]:
            optimizer.param_groups[0]["eps"] = eps
            train(optimizer, steps=1)
    assert [str(x.message)[:26] for x in caught] == ["eps has fallen from 0.001 "]


@pytest.mark.parametrize(("options", "eps"), [({}, 1e-3 / 32), ({"bits": 32}, 1e-8)])
def test_a_fall_of_eps_that_gets_no_warning_is_harmless(options, eps):
    ours, theirs = ([torch.nn.Parameter(torch.zeros(SHAPE))] for _ in range(2))
    optimizers = lowbit.Adam(ours, eps=1e-3, **options), torch.optim.Adam(theirs, eps=1e-3)

    def gradient(step):
        for optimizer in optimizers:
            optimizer.param_groups[0]["eps"] = eps if step >= 2000 else 1e-3
        return ordinary() * torch.logspace(-7, -4, 8)[:, None]

    found, truth = late_movements(optimizers, gradient, 2100, 2000)
    assert (found.norm(dim=1) < 1.5 * truth.norm(dim=1)).all()
