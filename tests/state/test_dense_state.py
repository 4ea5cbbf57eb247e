"""`dense_state`: code that was written for torch.optim's state gives torch.optim's result."""

import contextlib
import re
from pathlib import Path
from unittest import mock

import pytest
import ranks
import torch
from sharded import Tensors, assert_same_run, step_alike, under_fsdp
from table import (
    EVERY_FORMAT,
    NATIVE,
    TWO_BITS,
    UNCOMPENSATED,
    assert_identical,
    error,
    has_rows,
    is_quantized,
    needs_llvm,
    over,
    params_of,
    snapshot,
    through_file,
    train,
    twins,
    weights,
    with_rows,
)
from torch import nn

import lowbit

SHAPES = [(16, 512), (1, 7)]
PAGE = Path(__file__).parents[2] / "docs" / "state.md"


def trained(make=lowbit.AdamW, dtype=torch.float32, **options):
    train(optimizer := make(weights(*SHAPES, dtype=dtype), **options))
    return optimizer


@over(formats=[*EVERY_FORMAT, TWO_BITS])
def test_dense_state_shows_torchs_keys_and_reading_changes_no_bit(setup):
    optimizer = trained(setup.ours, torch.bfloat16, master_bits=24)
    before, dense = snapshot(optimizer), optimizer.dense_state_dict()["state"]
    with optimizer.dense_state():
        for i, param in enumerate(params_of(optimizer)):
            state = dict(optimizer.state[param])
            assert state.pop("step") == 5
            if setup.row.coupled_by == "totals":  # its original's checkpoints are flattened
                state = {key: x.view_as(dense[i][key]) for key, x in state.items()}
            assert_identical(state, {key: x for key, x in dense[i].items() if key != "step"})
    assert_identical(snapshot(optimizer), before)


def keep_rows(optimizer, rows):
    old = params_of(optimizer)[0]
    new = optimizer.param_groups[0]["params"][0] = nn.Parameter(old.detach()[rows])
    state = optimizer.state[new] = optimizer.state.pop(old)
    state.update(with_rows(state, old, rows))


def edit_in_place(optimizer, rows):
    for key, values in optimizer.state[param := params_of(optimizer)[0]].items():
        if has_rows(key, values):
            values.data.view(len(param), -1)[rows] = 0  # which no version counter sees


def forget(optimizer, rows):
    del optimizer.state[params_of(optimizer)[0]]


@over(formats=UNCOMPENSATED)
@pytest.mark.parametrize("edit", [keep_rows, edit_in_place, forget])
def test_edits_have_the_effect_that_they_have_in_torch(setup, edit):
    if (setup.optimizer, edit) == ("adagrad", forget):
        pytest.skip("torch's Adagrad makes its state in the constructor")
    start, rows = weights(*SHAPES), torch.tensor([0, 3, 3, 4, 9, 10, 11, 15, 1, 2])
    ours, theirs = setup.ours(twins(start)), setup.torchs(twins(start))
    train(ours, theirs)
    with ours.dense_state(params_of(ours)[0]):
        edit(ours, rows)
    edit(theirs, rows)
    param, twin = params_of(ours)[0], params_of(theirs)[0]
    at_once = setup.quantizes_matrices and not setup.row.state_follows_weight
    assert edit is forget or is_quantized(ours, param) == at_once
    ours.load_state_dict(through_file(ours.state_dict()))
    twin.data.copy_(origin := param.detach().clone())
    train(ours, theirs)
    assert error(param, twin, origin) < 2 * setup.tolerance


def test_only_the_named_parameters_are_opened_and_blocks_can_be_nested():
    train(optimizer := lowbit.AdamW(params := weights(SHAPES[0], SHAPES[0])))
    with optimizer.dense_state(params[0]):
        assert [is_quantized(optimizer, param) for param in params] == [False, True]
        with optimizer.dense_state():
            assert [is_quantized(optimizer, param) for param in params] == [False, False]
        assert [is_quantized(optimizer, param) for param in params] == [False, True]
    assert all(is_quantized(optimizer, param) for param in params)


def test_master_weights_and_a_wrappers_keys_outlast_an_edit_or_a_reset():
    optimizer = trained(dtype=torch.bfloat16, master_bits=32)
    params = params_of(optimizer)
    masters = [optimizer.master_weight(param) for param in params]
    optimizer.state[params[0]]["mine"] = 3
    with optimizer.dense_state():
        assert optimizer.state[params[0]]["mine"] == 3
        optimizer.state[params[0]]["exp_avg"].zero_()
        optimizer.state[params[1]].clear()
    assert optimizer.state[params[0]]["mine"] == 3
    assert_identical([optimizer.master_weight(param) for param in params], masters)
    train(optimizer, steps=1)
    assert [optimizer.state[param]["step"] for param in params] == [6, 1]


@pytest.mark.parametrize(
    ("spoil", "kind", "message"),
    [
        (lambda x: x.update(exp_avg=torch.ones(3)), ValueError, "has shape.*as it was before"),
        (lambda x: x.pop("exp_avg_sq"), ValueError, "lacks 'exp_avg_sq'"),
        (lambda x: x.pop("step"), ValueError, "lacks 'step'"),
        (lambda x: x["exp_avg_sq"].neg_(), ValueError, "impossible values"),
        (lambda x: x["misspelt"], KeyError, "misspelt"),
    ],
)
def test_after_a_mistake_the_state_is_as_it_was(spoil, kind, message):
    optimizer = trained(dtype=torch.bfloat16, master_bits=24)
    before = snapshot(optimizer)

    def edit():
        with optimizer.dense_state():
            first, second = optimizer.state.values()
            first["exp_avg"].zero_()
            spoil(second)

    with pytest.raises(kind, match=message):
        edit()
    assert_identical(snapshot(optimizer), before)


def test_a_resize_that_forgets_the_state_raises_and_can_be_put_right():
    optimizer = trained()
    param, truth = params_of(optimizer)[0], optimizer.dense_state_dict()["state"][0]
    with pytest.raises(ValueError, match=r"has shape.*to be put right"), optimizer.dense_state():
        param.data, param.grad = param.data[:12].clone(), None
    with pytest.raises(ValueError, match="has shape"):
        train(optimizer)
    for key in ("exp_avg", "exp_avg_sq"):
        assert_identical(optimizer.state[param][key], truth[key])
        optimizer.state[param][key] = optimizer.state[param][key][:12]
    train(optimizer, steps=1)
    assert is_quantized(optimizer, param)
    assert optimizer.state[param]["step"] == 6


@pytest.mark.parametrize(
    "action",
    [
        lambda x: x.step(),
        lambda x: x.state_dict(),
        lambda x: x.load_state_dict({}),
        lambda x: x.master_weight(params_of(x)[0]),
    ],
)
def test_what_needs_the_real_state_is_refused_inside(action):
    optimizer = trained()
    before = snapshot(optimizer)
    with optimizer.dense_state(), pytest.raises(RuntimeError, match="cannot happen inside"):
        action(optimizer)
    assert_identical(snapshot(optimizer), before)


def test_bad_arguments_are_named():
    optimizer = trained()
    with pytest.raises(TypeError, match="one by one"), optimizer.dense_state(params_of(optimizer)):
        pass
    with pytest.raises(ValueError, match="not one of"), optimizer.dense_state(torch.zeros(1)):
        pass


def _edit_shards():
    single = Tensors()
    both = [lowbit.AdamW(model.parameters()) for model in (under_fsdp(single), single)]
    step_alike(*both)
    for optimizer in both:
        with optimizer.dense_state():
            for state in optimizer.state.values():
                state["exp_avg"] = state["exp_avg"] * 0.3
    step_alike(*both)
    for optimizer in both:
        for param, state in optimizer.state.items():
            state["exp_avg_sq"] = torch.ones_like(param)
    step_alike(*both)
    assert_same_run(*both)


@ranks.on_the_cpu
def test_shards_are_edited_as_the_whole_is():
    ranks.run(3, _edit_shards)


def run_example(name, make, model, call):
    """Train, call a function from the manual, and train on. Gives the movement after the call."""
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.S)
    [code] = (x for x in examples if f"def {name}(" in x)
    exec(code, scope := {"torch": torch})
    torch.manual_seed(1)
    train(optimizer := make(model.parameters()), steps=10)
    optimizer.zero_grad()
    if not hasattr(optimizer, "dense_state"):
        optimizer.dense_state = mock.Mock(return_value=contextlib.nullcontext())
    call(scope[name], optimizer, model)
    starts = twins(params_of(optimizer))
    train(optimizer, steps=5)
    optimizer.load_state_dict(optimizer.state_dict())
    return [param - start for param, start in zip(params_of(optimizer), starts, strict=True)]


def assert_example_follows_torch(name, make_model, call):
    results = []
    for make in (lowbit.AdamW, torch.optim.AdamW):
        torch.manual_seed(0)
        results.append(run_example(name, make, make_model(), call))
    for found, truth in zip(*results, strict=True):
        assert error(found, truth) < 0.03
    return [tuple(x.shape) for x in results[0]]


@needs_llvm
def test_the_manuals_pruning_follows_torch():
    def call(prune_and_add, optimizer, model):
        keep, new_rows = torch.arange(1000) % 4 > 0, torch.randn(30, 48)
        model[0] = prune_and_add(optimizer, model[0], keep, new_rows)

    shapes = assert_example_follows_torch(
        "prune_and_add", lambda: nn.ParameterList(weights((1000, 48))), call
    )
    assert shapes == [(780, 48)]


@needs_llvm
def test_the_manuals_relora_reset_follows_torch():
    def call(relora_reset, optimizer, model):
        relora_reset(optimizer, list(model))
        moments = optimizer.state_dict()["state"][0]
        if isinstance(optimizer, lowbit.AdamW):
            moments = optimizer.dense_state_dict()["state"][0]
        assert 0.005 < moments["exp_avg_sq"].count_nonzero() / (16 * 512) < 0.02

    assert_example_follows_torch(
        "relora_reset", lambda: nn.ParameterList(weights((16, 512), (512, 16))), call
    )


@needs_llvm
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("size", [90, 130])
def test_the_manuals_resize_of_embeddings_follows_torch(tied, size):
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layer": 1, "n_embd": 64, "n_head": 2, "n_positions": 8, "vocab_size": 100}
    config = {**sizes, "tie_word_embeddings": tied, "bos_token_id": 0, "eos_token_id": 0}

    def call(resize_embeddings, optimizer, model):
        resize_embeddings(optimizer, model, size)
        assert set(params_of(optimizer)) == set(model.parameters()) == set(optimizer.state)

    def model():
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**config))

    shapes = assert_example_follows_torch("resize_embeddings", model, call)
    assert shapes.count((size, 64)) == 2 - tied


@over(["adamw"], ["auto8"], NATIVE)
def test_a_resize_outside_it_gets_an_error_that_names_it(setup):
    optimizer = trained(setup.ours)
    param = params_of(optimizer)[0]
    param.data, param.grad = torch.zeros(20, 512), None
    with pytest.raises(ValueError, match=r"state is for shape \(16, 512\).*dense_state\(\)"):
        train(optimizer)
