"""Assigning to a quantized slot after other code has looked for it in vain."""

import operator
from contextlib import nullcontext

import pytest
import torch
from table import assert_identical, params_of, snapshot, train, twins, weights

import lowbit

SHAPE = (32, 128)
SEARCHES = {"get": lambda state: state.get("exp_avg"), "in": lambda state: "exp_avg" in state}
ASSIGNMENTS = {
    "item": lambda state, values: operator.setitem(state, "exp_avg", values),
    "update": lambda state, values: state.update(exp_avg=values),
    "|=": lambda state, values: operator.ior(state, {"exp_avg": values}),
}


def state_of(optimizer):
    return optimizer.state[params_of(optimizer)[0]]


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("assign", ASSIGNMENTS)
@pytest.mark.parametrize("value", [0.0, 0.25])
@pytest.mark.parametrize("steps_between", [0, 1])
def test_it_takes_effect_and_warns_if_it_may_be_filling_in(search, assign, value, steps_between):
    start = weights(SHAPE)
    searched, untouched = (lowbit.AdamW(twins(start)) for _ in range(2))
    train(searched, untouched)
    assert not SEARCHES[search](state_of(searched))
    train(searched, untouched, steps=steps_between)
    warns = pytest.warns(UserWarning, match=r"replaces exp_avg.*dense_state\(\)")
    with nullcontext() if steps_between else warns:
        ASSIGNMENTS[assign](state_of(searched), torch.full(SHAPE, value))
    ASSIGNMENTS[assign](state_of(untouched), torch.full(SHAPE, value))
    found = searched.dense_state_dict()["state"][0]["exp_avg"]
    torch.testing.assert_close(found, torch.full(SHAPE, value), rtol=0.05, atol=0)
    train(searched, untouched, steps=1)
    assert_identical(snapshot(searched), snapshot(untouched))


def test_an_assignment_inside_dense_state_needs_no_warning():
    train(optimizer := lowbit.AdamW(weights(SHAPE)))
    assert state_of(optimizer).get("exp_avg") is None
    with optimizer.dense_state():
        state_of(optimizer)["exp_avg"] = torch.zeros(SHAPE)
    assert not optimizer.dense_state_dict()["state"][0]["exp_avg"].any()
