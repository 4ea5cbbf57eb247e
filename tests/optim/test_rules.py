"""With 32-bit state, each optimizer is its torch namesake, or the algorithm of its paper."""

import inspect

import pytest
import torch
from table import (
    BACKENDS,
    DECOUPLES,
    Setup,
    error,
    over,
    reference,
    state_error,
    train,
    twins,
    weights,
)

import lowbit
from lowbit.compat import bitsandbytes as bnb

ADAM = [
    {"lr": 0.03},
    {"lr": torch.tensor(0.03)},
    {"betas": (0.5, 0.999)},
    {"betas": (0.0, 0.6)},
    {"betas": (torch.tensor(0.5), torch.tensor(0.75))},
    {"eps": 0.5},
    {"weight_decay": 0.7},
    {"amsgrad": True},
    {"maximize": True},
]
SGD = [
    {"lr": 0.03},
    {"momentum": 0.0},
    {"momentum": 0.5},
    {"dampening": 0.4},
    {"weight_decay": 0.7},
    {"weight_decay": torch.tensor(0.7)},
    {"nesterov": True},
    {"maximize": True},
]
COMMON = [{"lr": 0.03}, {"weight_decay": 0.7}, {"maximize": True}]
OTHERS = {
    "RMSprop": [{"alpha": 0.5}, {"eps": 0.5}, {"momentum": 0.5}, {"centered": True}],
    "Adagrad": [{"lr_decay": 0.1}, {"eps": 0.5}, {"initial_accumulator_value": 3.0}],
    "Lion": [{"betas": (0.5, 0.99)}, {"betas": (0.9, 0.6)}],
    "AdEMAMix": [
        *({"betas": betas} for betas in [(0.5, 0.8, 0.99), (0.9, 0.95, 0.99), (0.9, 0.8, 0.9999)]),
        *({key: 15} for key in ("alpha", "t_alpha", "t_beta3", "eps")),
    ],
    "LAMB": [{"betas": (0.5, 0.8)}, {"betas": (0.9, 0.999)}, {"eps": 0.5}],
    "LARS": [{"momentum": 0.0}, {"trust_coefficient": 0.1}, {"nesterov": True}],
}
MUON = [
    *COMMON[:2],
    *({"momentum": 0.3}, {"nesterov": False}, {"ns_coefficients": (2.0, -1.5, 0.5)}),
    *({"eps": 100.0}, {"ns_steps": 2}, {"adjust_lr_fn": "match_rms_adamw"}),
]
BASES = {
    "Adam": {"lr": 0.01, "betas": (0.9, 0.8), "weight_decay": 0.2},
    "AdamW": {"lr": 0.01, "betas": (0.9, 0.8), "weight_decay": 0.2},
    "SGD": {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.2},
    "RMSprop": {"lr": 0.01, "alpha": 0.9, "weight_decay": 0.2},
    "Adagrad": {"lr": 0.1, "weight_decay": 0.2},
    "Lion": {"lr": 0.01, "weight_decay": 0.2},
    "AdEMAMix": {"lr": 0.01, "betas": (0.9, 0.8, 0.99), "weight_decay": 0.2},
    "LAMB": {"lr": 0.01, "betas": (0.9, 0.8), "weight_decay": 0.2},
    "LARS": {"lr": 0.01, "weight_decay": 0.2, "trust_coefficient": 0.5},
}
CASES = [
    *[(name, option) for name in ("Adam", "AdamW") for option in ADAM],
    *[("Adam", {"decoupled_weight_decay": True})] * DECOUPLES,
    *[("SGD", option) for option in SGD],
    *[(name, option) for name, own in OTHERS.items() for option in (*COMMON, *own)],
    ("RMSprop", {"centered": True, "momentum": 0.9}),
]


def movement(make, shape=(40, 131)):
    """Weights near 1 make decay count, and shrinking gradients make amsgrad count."""
    torch.manual_seed(0)
    start = torch.randn(shape)
    param = torch.nn.Parameter(start.clone())
    optimizer = make(param)
    for step in range(20):
        param.grad = (torch.randn(shape) + 0.3) * 0.85**step
        optimizer.step()
    return param.detach() - start


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("name", "option"), CASES, ids=str)
@pytest.mark.parametrize(
    ("bits", "bound"), [(32, 2e-5), pytest.param(16, 2e-3, marks=pytest.mark.slow)]
)
def test_each_option_acts_as_in_torch(name, option, backend, bits, bound):
    ours, torchs, base = getattr(lowbit, name), reference(name), BASES[name]
    if name == "Lion" and bits == 16:
        bound = 0.01  # a few signs turn
    truth = movement(lambda p: torchs([p], **(base | option)))
    assert error(movement(lambda p: torchs([p], **base)), truth) > 0.02, "the option must matter"
    chosen = {"bits": bits, "backend": backend}
    assert error(movement(lambda p: ours([p], **(base | option), **chosen)), truth) < bound
    in_group = movement(lambda p: ours([{"params": [p], **option}], **base, **chosen))
    assert error(in_group, truth) < bound


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("option", MUON, ids=str)
@pytest.mark.parametrize("shape", [(16, 48), (48, 16)], ids=str)
def test_each_option_of_muon_acts_as_in_torch(option, shape, backend):
    torchs, base = reference("Muon"), {"lr": 0.1}
    truth = movement(lambda p: torchs([p], **(base | option)), shape)
    assert error(movement(lambda p: torchs([p], **base), shape), truth) > 0.02
    groups = movement(
        lambda p: lowbit.Muon([{"params": p, **option}], **base, bits=32, backend=backend), shape
    )
    assert error(groups, truth) < Setup("muon", "fp32", backend).tolerance


@pytest.mark.parametrize(
    "own", [{}, {"lr": 0.02, "betas": (0.5, 0.9), "eps": 0.1, "weight_decay": 2}]
)
def test_muons_other_groups_are_adamw(own):
    def muon(param):
        return lowbit.Muon([{"params": param, "use_muon": False, **own}], lr=9, eps=9, bits=32)

    assert error(movement(muon), movement(lambda p: torch.optim.AdamW([p], **own))) < 1e-4


@pytest.mark.parametrize("name", ["LAMB", "LARS"])
@pytest.mark.parametrize("decay", [0, 0.5])
def test_zero_weights_and_gradients_get_a_trust_of_one(name, decay):
    ours = [torch.nn.Parameter(torch.full((16, 512), x)) for x in (0.0, 1.0)]
    theirs = twins(ours)
    for make, params in ((getattr(lowbit, name), ours), (reference(name), theirs)):
        params[0].grad, params[1].grad = torch.ones(16, 512), torch.zeros(16, 512)
        make(params, lr=0.1, weight_decay=decay).step()
    assert ours[0].mean().item() == pytest.approx(-0.1, rel=1e-4)
    torch.testing.assert_close(ours, theirs)


def test_ademamixs_warm_up_never_takes_beta3_above_its_final_value():
    arguments = {"lr": 0.01, "betas": (0.9, 0.8, 0.5), "t_beta3": 15}
    truth = movement(lambda p: reference("AdEMAMix")([p], **arguments))
    assert error(movement(lambda p: lowbit.AdEMAMix([p], **arguments, bits=32)), truth) < 2e-5


@pytest.mark.parametrize("backend", BACKENDS)
def test_centered_rmsprop_stays_finite_where_rounding_makes_the_variance_negative(backend):
    """This gradient's variance is far under the last place of its mean square."""
    [param] = weights((16, 512))
    optimizer = lowbit.RMSprop([param], alpha=0.6, centered=True, bits=32, backend=backend)
    steady = torch.randn_like(param)
    for _ in range(60):
        param.grad = steady * (1 + 1e-5 * torch.randn_like(param))
        optimizer.step()
    state = optimizer.state[param]
    assert (state["square_avg"] < state["grad_avg"] ** 2).any()
    assert param.isfinite().all()


@pytest.mark.parametrize(("name", "max_unorm"), [("LAMB", 0.5), ("LARS", 3.0)])
def test_bitsandbytes_lamb_and_lars_shorten_only_a_direction_that_is_too_long(name, max_unorm):
    """The direction is the step of torch's Adam or SGD at a learning rate of 1."""
    lr, decay, momentum = 0.01, 0.2, {"momentum": 0.9} if name == "LARS" else {}
    start = torch.randn(40, 131)
    param, probe = twins([start.requires_grad_(), start])
    ours = getattr(bnb.optim, name)(
        [param], lr, weight_decay=decay, max_unorm=max_unorm, **momentum
    )
    if name == "LAMB":
        plain, kept = torch.optim.Adam([probe], 1.0), 1 - lr * decay
    else:
        plain, kept = torch.optim.SGD([probe], 1.0, weight_decay=decay, **momentum), 1
    truth, shares = start.detach(), []
    for _ in range(20):
        param.grad = probe.grad = torch.randn_like(param) + 0.3
        probe.data.copy_(truth)
        ours.step()
        plain.step()
        direction = truth - probe.detach()
        shares.append(max_unorm * truth.norm().item() / direction.norm().item())
        truth = kept * truth - lr * min(shares[-1], 1) * direction
    assert min(shares) < 0.9 < 1.1 < max(shares), "the cap must bind in some steps only"
    assert error(param, truth, start) < 2e-5


@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD", "RMSprop", "Adagrad", "Muon"])
def test_each_signature_starts_with_torchs(name):
    def described(cls):
        parameters = inspect.signature(cls).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters]

    theirs = described(reference(name) if name == "Muon" else getattr(torch.optim, name))
    assert described(getattr(lowbit, name))[: len(theirs)] == theirs


@pytest.mark.parametrize("name", ["Lion", "AdEMAMix", "LAMB", "LARS"])
def test_default_hyperparameters_are_the_papers(name):
    given = {"lr": 1.0} if name == "LARS" else {}
    ours, paper = (
        make(weights((4,)), **given) for make in (getattr(lowbit, name), reference(name))
    )
    assert paper.defaults.items() <= ours.defaults.items()


@over(formats=["fp32"])
def test_32_bit_state_has_torchs_keys_and_values(setup):
    [a] = weights((16, 512))
    [b] = twins([a])
    ours, theirs = setup.ours([a]), setup.torchs([b])
    train(ours, theirs)
    with setup.showing_torchs_keys(ours):
        for key, truth in theirs.state[b].items():
            assert state_error(ours.state[a][key], truth) < 1e-6


@over(optimizers=["sgd"], formats=["auto16", "fp32"])
def test_momentum_can_start_pause_and_resume(setup):
    [a] = weights((16, 512))
    [b], [start] = twins([a]), twins([a])
    both = [make([p], dampening=0.5) for make, p in ((setup.ours, a), (setup.torchs, b))]
    for momentum in (0, 0.9, 0, 0.8):
        for optimizer in both:
            optimizer.param_groups[0]["momentum"] = momentum
        both[0].load_state_dict(both[0].state_dict())
        train(*both, steps=3)
    assert error(a, b, start) < setup.tolerance
