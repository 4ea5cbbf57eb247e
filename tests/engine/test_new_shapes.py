"""A program whose parameters keep changing their shape, as in Gaussian splatting."""

import gc

import pytest
import torch
from table import params_of, train, twins, weights

import lowbit
from lowbit.engine import plan
from lowbit.state.int8 import packing


def live_plans():
    return sum(type(x) is plan.Plan for x in gc.get_objects())


@pytest.fixture
def four_plans(monkeypatch):
    monkeypatch.setattr(plan, "_MOST_PLANS", 4)


def test_plans_for_shapes_that_are_gone_do_not_pile_up(four_plans):
    optimizer, before = lowbit.AdamW(weights((32, 128))), live_plans()
    for rows in range(33, 63):
        optimizer.state.clear()
        optimizer.param_groups[0]["params"] = weights((rows, 128))
        train(optimizer, steps=1)
    gc.collect()
    assert live_plans() <= before + 4


def test_a_model_with_more_shapes_than_plans_follows_torch(four_plans):
    start = weights(*[(rows, 7) for rows in range(1, 12)])
    ours, theirs = lowbit.AdamW(twins(start)), torch.optim.AdamW(twins(start))
    train(ours, theirs)
    torch.testing.assert_close(params_of(ours), params_of(theirs))


def test_the_layouts_of_8_bit_weights_do_not_pile_up():
    for rows in range(1, 2001):
        packing.packed_size((rows, 128))
    assert packing._places.cache_info().currsize < 2000
