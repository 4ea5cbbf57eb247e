"""At 4 bits, a step also moves the weight by what its momentum has lost to rounding.

Errors of that width are too large for a comparison of whole runs to show whether this move is
right. So these tests take one step from the same state, and follow docs/formats.md exactly.
"""

from dataclasses import replace

import pytest
import torch
from table import NATIVE, error, over, train, twins, weights

import lowbit

STEPS, EPS = 6, 1e-12


def one_step_beside_the_reference(setup, rounding="auto", **arguments):
    """Our weight's move and state, then the reference's, after a step from the same state."""
    [a] = weights((16, 512))
    ours = setup.ours([a], rounding=rounding, **arguments)
    train(ours, steps=STEPS - 1)
    [b], start = twins([a]), a.detach().clone()
    theirs = setup.torchs([b], **arguments)
    theirs.state[b] = ours.dense_state_dict()["state"][0]
    a.grad = b.grad = torch.randn_like(a) * 0.3  # Most second moments now fall below their peak.
    ours.step()
    theirs.step()
    stored = ours.dense_state_dict()["state"][0]
    return a.detach() - start, stored, b.detach() - start, theirs.state[b]


def ratio(state):
    return state["exp_avg"] / (state["exp_avg_sq"].sqrt() + EPS)


@over(["adamw", "amsgrad", "ademamix", "lamb"], ["auto4", "codebook4"], NATIVE, fully=True)
@pytest.mark.parametrize(("beta1", "later_steps"), [(0.5, 1), (0.9, 9), (0.95, 10)])
def test_the_weight_moves_at_once_by_what_rounding_took_from_the_momentum(
    setup, beta1, later_steps
):
    """Later steps would have applied it beta1 / (1 - beta1) times, which counts as at most 10."""
    beta2 = 0.9
    betas = (beta1, beta2, 0.9999) if setup.optimizer == "ademamix" else (beta1, beta2)
    move, stored, true_move, exact = one_step_beside_the_reference(
        setup, lr=0.01, betas=betas, eps=EPS
    )
    step_size = 0.01 * (1 - beta2**STEPS) ** 0.5
    if setup.optimizer == "lamb":  # Its trust ratio shows in the size of the true move.
        step_size = true_move.norm() / ratio(exact).norm() * (1 - beta1**STEPS)
    if setup.optimizer == "amsgrad":  # It divides by the peak.
        step_size = step_size * (exact["exp_avg_sq"] / exact["max_exp_avg_sq"]).sqrt()
    expected = -step_size * later_steps * (ratio(exact) - ratio(stored))
    assert error(move - true_move, expected) < 1e-3


@pytest.mark.parametrize(
    ("rounding", "bits"), [("stochastic", 4), ("nearest", 4), ("auto", 8)], ids=str
)
@over(["adamw", "lamb"], ["auto8"], NATIVE)
def test_a_named_rounding_or_8_bits_get_no_compensation(setup, rounding, bits):
    setup = replace(setup, format=f"auto{bits}")
    move, _, true_move, _ = one_step_beside_the_reference(setup, eps=EPS, rounding=rounding)
    assert error(move, true_move) < 1e-4


@over(["sgd", "rmsprop", "lars"], ["auto4"], NATIVE)
def test_a_momentum_with_no_divisor_gets_no_compensation(setup):
    move, _, true_move, _ = one_step_beside_the_reference(setup)
    assert error(move, true_move) < 1e-4


def growth_on_a_steep_bowl(kind, **options):
    """The loss is w**2 / 2. Under so large an eps, Adam is SGD with a rate of 2."""
    weight = torch.nn.Parameter(1e-6 * torch.randn(16, 512))
    optimizer = kind([weight], lr=2e-3, eps=1e-3, weight_decay=0, **options)
    for _ in range(200):
        weight.grad = weight.detach().clone()
        optimizer.step()
    return weight.detach().square().mean().sqrt().item() / 1e-6


@pytest.mark.parametrize("bits", [4, 2])
def test_compensation_is_unstable_on_a_steep_loss_and_the_manuals_remedy_is_not(bits):
    assert growth_on_a_steep_bowl(lowbit.AdamW, bits=bits) > 50
    assert growth_on_a_steep_bowl(torch.optim.AdamW) < 1e-3
    assert growth_on_a_steep_bowl(lowbit.AdamW, bits=4, rounding="stochastic") < 1e-3


def test_2_bits_move_a_weight_as_a_shorter_momentum_would():
    """Each step's movement is projected on the gradients of that step and of earlier ones."""
    [weight] = weights((256, 512))
    optimizer = lowbit.AdamW([weight], weight_decay=0, bits=2)
    gradients = [torch.randn_like(weight) for _ in range(100)]
    for weight.grad in gradients:
        before = weight.detach().clone()
        optimizer.step()
    shares = [((before - weight.detach()) * x).mean().item() / 1e-3 for x in gradients[::-1]]
    assert sum(shares[:30]) == pytest.approx(1, abs=0.05)
    assert 0.7 < 1 - shares[0] < 0.8  # in fp32, this is beta1
