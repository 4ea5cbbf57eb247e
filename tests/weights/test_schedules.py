"""8-bit weights follow torch's while lr, betas, momentum and weight decay change in mid-run."""

import pytest
import torch
from int8 import WITH_FEEDBACK, beside_truth, grid_steps, int8_weight
from strategies import hypothesis, quick, st
from table import slow_after, train, twins

SHAPE = (16, 256)


def take_steps(weight, plain, pair, count, schedulers=()):
    for _ in range(count):
        weight.grad = plain.grad = torch.randn(SHAPE) + 0.03
        for stepped in (*pair, *schedulers):
            stepped.step()


def set_decays(group, first, second=None):
    """The first is the momentum's, and the second that of the second moment, if there is one."""
    if "betas" in group:
        group["betas"] = first, second or group["betas"][1], *group["betas"][2:]
    else:
        group["beta1" if "beta1" in group else "momentum"] = first


def distance_after(name, stages):
    """Each stage has its steps, lr as a share of the usual, two decays, and a weight decay."""
    plain, pair = beside_truth(WITH_FEEDBACK[name], weight := int8_weight(SHAPE))
    for count, share, *decays, weight_decay in stages:
        for optimizer in pair:
            [group] = optimizer.param_groups
            group.update(lr=optimizer.defaults["lr"] * share, weight_decay=weight_decay)
            set_decays(group, *decays)
        take_steps(weight, plain, pair, count)
    return grid_steps(weight, plain)


@pytest.mark.parametrize("before", [0.5, 0.9])
@pytest.mark.parametrize("name", slow_after(1, WITH_FEEDBACK))
def test_a_longer_momentum_does_not_multiply_the_errors_that_it_holds(name, before):
    share = 0.2 if name == "Adafactor" else 0.4  # steps of about 2e-5
    stages = [(150, share, before, None, 0.0), (100, share, 0.99, None, 0.0)]
    assert distance_after(name, stages) < 2


def test_a_great_rise_at_once_costs_the_true_momentum_and_no_more():
    """The manual's exception. Here that momentum is worth more than three steps of the grid."""
    plain, (ours, restarted) = beside_truth(WITH_FEEDBACK["AdamW"], weight := int8_weight(SHAPE))
    kept = torch.optim.AdamW([twin := twins([plain])[0]], **WITH_FEEDBACK["AdamW"][2])
    for lr, count in ((1e-6, 100), (1e-3, 40)):
        for optimizer in (ours, restarted, kept):
            optimizer.param_groups[0]["lr"] = lr
        train(ours, restarted, kept, steps=count)
        restarted.state[plain]["exp_avg"].zero_()
    assert grid_steps(weight, plain) < 1.5 < 3 < grid_steps(weight, twin)


@pytest.mark.parametrize("name", ["AdamW", "factored", "SGD", "nesterov", "RMSprop", "LARS"])
def test_it_follows_one_cycle_of_lr_and_momentum(name):
    plain, pair = beside_truth(WITH_FEEDBACK[name], weight := int8_weight(SHAPE))
    schedulers = [
        torch.optim.lr_scheduler.OneCycleLR(x, x.defaults["lr"], 201, base_momentum=0.8)
        for x in pair
    ]
    take_steps(weight, plain, pair, 200, schedulers)
    assert grid_steps(weight, plain) < 2


def test_an_lr_that_jitters_is_not_taken_for_a_trend():
    shares = 1 + 0.1 * (2 * torch.rand(500) - 1)
    assert distance_after("AdamW", [(1, x, 0.9, None, 0.0) for x in shares.tolist()]) < 1


STAGES = st.tuples(
    st.integers(1, 40),
    st.sampled_from([0.0, 1e-6, 0.01, 0.1, 0.3, 0.5, 1.0]),
    st.sampled_from([0.3, 0.5, 0.8, 0.9, 0.95]),
    st.sampled_from([0.99, 0.999]),
    st.sampled_from([0.0, 0.1, 1.0]),
)


@pytest.mark.parametrize("name", slow_after(1, WITH_FEEDBACK))
@quick(8)
@hypothesis.given(stages=st.lists(STAGES, min_size=2, max_size=5))
def test_any_changes_leave_it_within_three_steps_of_the_grid(name, stages):
    torch.manual_seed(0)
    assert distance_after(name, stages) < 3
