"""With 32-bit state, each optimizer is its torch namesake."""

import inspect
from functools import partial

import pytest
import torch
from table import BACKENDS, EVERY_FORMAT, error, over, train, twins, weights

import lowbit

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
BASES = {
    "Adam": {"lr": 0.01, "betas": (0.9, 0.8), "weight_decay": 0.2},
    "AdamW": {"lr": 0.01, "betas": (0.9, 0.8), "weight_decay": 0.2},
    "SGD": {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.2},
}
CASES = [
    *[(name, option) for name in ("Adam", "AdamW") for option in ADAM],
    ("Adam", {"decoupled_weight_decay": True}),
    *[("SGD", option) for option in SGD],
]


def movement(make, dtype=torch.float32):
    """Weights near 1 make decay count, and shrinking gradients make amsgrad count."""
    torch.manual_seed(0)
    start = torch.randn(40, 131).to(dtype)
    param = torch.nn.Parameter(start.clone())
    optimizer = make(param)
    for step in range(20):
        param.grad = ((torch.randn(40, 131) + 0.3) * 0.85**step).to(dtype)
        optimizer.step()
    return param.detach() - start


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("name", "option"), CASES, ids=str)
@pytest.mark.parametrize(("bits", "bound"), [(32, 2e-5), (16, 2e-3)])
def test_each_option_acts_as_in_torch(name, option, backend, bits, bound):
    ours, torchs, base = (
        getattr(lowbit, name),
        partial(getattr(torch.optim, name), foreach=False),
        BASES[name],
    )
    truth = movement(lambda p: torchs([p], **(base | option)))
    assert error(movement(lambda p: torchs([p], **base)), truth) > 0.02, "the option must matter"
    chosen = {"bits": bits, "backend": backend}
    assert error(movement(lambda p: ours([p], **(base | option), **chosen)), truth) < bound
    in_group = movement(lambda p: ours([{"params": [p], **option}], **base, **chosen))
    assert error(in_group, truth) < bound


@pytest.mark.parametrize("name", BASES)
def test_signature_is_torchs(name):
    def described(cls):
        parameters = inspect.signature(cls).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters]

    theirs = described(getattr(torch.optim, name))
    assert described(getattr(lowbit, name))[: len(theirs)] == theirs


@over(formats=EVERY_FORMAT)
def test_every_format_follows_torch(setup):
    ours = weights((16, 512), (70, 101), (100,))
    theirs, start = twins(ours), twins(ours)
    train(setup.ours(ours), setup.torchs(theirs), steps=30)
    for found, truth, origin in zip(ours, theirs, start, strict=True):
        assert error(found, truth, origin) < setup.tolerance


@over(formats=["fp32"])
def test_32_bit_state_has_torchs_keys_and_values(setup):
    [a] = weights((16, 512))
    [b] = twins([a])
    ours, theirs = setup.ours([a]), setup.torchs([b])
    train(ours, theirs)
    for key, truth in theirs.state[b].items():
        assert error(ours.state[a][key], truth) < 1e-6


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
