"""The step of an 8-bit weight, against torch's optimizers on a plain one."""

import copy
import math

import papers
import pytest
import torch
import torch.distributed.checkpoint as dcp
from int8 import (
    WITH_FEEDBACK,
    Network,
    beside_truth,
    fit,
    grid_steps,
    int8_weight,
    plain_copy,
    quantized,
    tokens,
)
from table import EVERY_BACKEND, assert_identical, nothing_prepared, slow_after, snapshot, train
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import lowbit
from lowbit.formats.int8_weight import SCALES
from lowbit.state.debt import Debt

NO_FEEDBACK = "only rounded stochastically"


def distance_after(case, steps, schedule=lambda step: 1.0, weight=None, **options):
    weight = int8_weight() if weight is None else weight
    plain, pair = beside_truth(case, weight, **options)
    for step in range(steps):
        for optimizer in pair:
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * schedule(step)
        weight.grad = (torch.randn(weight.shape) + 0.03).to(weight.dtype)
        plain.grad = weight.grad.float()
        pair[0].step(), pair[1].step()
    return grid_steps(weight, plain)


@pytest.mark.parametrize("name", WITH_FEEDBACK)
def test_feedback_keeps_the_weight_within_a_step_of_fp32s(name):
    assert distance_after(WITH_FEEDBACK[name], 600) < 0.9


@pytest.mark.parametrize("options", [{"bits": 32}, {"bits": 16}, {"max_grad_norm": 1e9}], ids=str)
def test_feedback_works_with_other_options_and_in_bf16(options):
    weight = int8_weight(dtype=torch.bfloat16)
    assert distance_after(WITH_FEEDBACK["AdamW"], 600, weight=weight, **options) < 0.9


SCHEDULES = {
    "from 0 and back to 0": lambda step: min(step / 50, (599 - step) / 549),
    "a hundredfold jump": lambda step: 0.01 if step < 550 else 1.0,
    "a hundredfold drop and back": lambda step: 0.01 if 300 < step < 303 else 1.0,
    "a pause at 0": lambda step: 0.0 if 300 < step < 305 else 1.0,
    "next to nothing": lambda step: 1e-30 if step < 300 else 1.0,
    "restarts": lambda step: 0.5 + 0.5 * math.cos(math.pi * (step % 250) / 250),
}


@pytest.mark.parametrize("name", slow_after(1, ["AdamW", "factored", "SGD"]))
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_feedback_holds_while_lr_changes(name, schedule):
    assert distance_after(WITH_FEEDBACK[name], 600, SCHEDULES[schedule]) < 1.1


@pytest.mark.parametrize("name", ["AdamW", "factored", "SGD"])
@pytest.mark.parametrize("shares", [(1, 0.01, 0.01), (0.01, 0.01, 1)], ids=str)
@pytest.mark.parametrize("saved_as", [copy.deepcopy, plain_copy])
def test_loading_other_weights_does_not_magnify_the_momentum(name, shares, saved_as):
    kind, _, arguments = WITH_FEEDBACK[name]
    layer = quantized(nn.Linear(300, 64, bias=False))
    plain = plain_copy(layer)
    pair = [kind(x.parameters(), **arguments) for x in (layer, plain)]

    def train_at(share):
        for optimizer in pair:
            optimizer.param_groups[0]["lr"] = share * arguments["lr"]
        train(*pair, steps=30)

    train_at(shares[0])
    saved = saved_as(layer)
    train_at(shares[1])
    layer.load_state_dict(saved.state_dict())
    plain.load_state_dict(plain_copy(layer).state_dict())
    train_at(shares[2])
    assert grid_steps(layer.weight, plain.weight) < 1.5


MAGNIFIED = "an lr above 1e-06 would magnify them"


@pytest.mark.parametrize("change", ["dequantize", "bits"])
@pytest.mark.filterwarnings(f"ignore:.*{NO_FEEDBACK}")
def test_going_on_without_feedback_warns_once_of_the_errors_left_in_the_momentum(change):
    model = quantized(Network())
    fit(model, optimizer := lowbit.AdamW(model.parameters(), lr=1e-6), range(2))
    if change == "bits":
        optimizer.param_groups[0]["bits"] = 4
    else:
        lowbit.dequantize_weights(model)
    with pytest.warns(UserWarning, match=MAGNIFIED):
        fit(model, optimizer, range(1))
    fit(model, optimizer, range(1))


@pytest.mark.parametrize("dequantizes_first", [False, True])
def test_state_that_goes_to_torch_gets_the_same_warning(dequantizes_first):
    model = quantized(Network())
    fit(model, optimizer := lowbit.AdamW(model.parameters(), lr=1e-6), range(2))
    if dequantizes_first:
        lowbit.dequantize_weights(model)
    with pytest.warns(UserWarning, match=MAGNIFIED):
        saved = optimizer.dense_state_dict()
    torch.optim.AdamW(model.parameters()).load_state_dict(saved)


def as_version_0_2_saved_it(optimizer, name):
    for state in optimizer.state.values():
        if "feedback_lr" in state:
            state["feedback_lr"] = Debt.of(state).lr
            if name in ("LARS", "Adafactor"):
                del state["feedback_lr"]


@pytest.mark.parametrize(
    ("name", "is_flat"), [("AdamW", False), ("AdamW", True), ("LARS", False), ("Adafactor", False)]
)
@pytest.mark.parametrize("is_old", [False, True])
def test_a_distributed_checkpoint_resumes_exactly_at_another_lr(
    name, is_flat, is_old, tmp_path, one_rank
):
    kind, _, arguments = WITH_FEEDBACK[name]
    arguments = {"beta1": 0.9} if name == "Adafactor" else arguments  # it then picks its own lr
    options = StateDictOptions(flatten_optimizer_state_dict=is_flat)
    models = [quantized(Network()) for _ in range(2)]
    if is_flat and torch.__version__ < "2.7":  # it cannot unflatten any state of a tied weight
        for model in models:
            model.head.weight = int8_weight(model.head.weight.shape)
    pairs = [(model, kind(model.parameters(), **arguments)) for model in models]
    fit(*pairs[0], range(3))
    if is_old:
        as_version_0_2_saved_it(pairs[0][1], name)
    saved, loaded = (
        dict(zip("mo", get_state_dict(*x, options=options), strict=True)) for x in pairs
    )
    dcp.save(saved, checkpoint_id=tmp_path)
    dcp.load(loaded, checkpoint_id=tmp_path)
    set_state_dict(
        *pairs[1], model_state_dict=loaded["m"], optim_state_dict=loaded["o"], options=options
    )
    for model, optimizer in pairs:
        if lr := optimizer.param_groups[0]["lr"]:
            optimizer.param_groups[0]["lr"] = 20 * lr
        fit(model, optimizer, range(3, 5))
    assert_identical(*(x.state_dict() for x in models))


def test_state_from_version_0_2_keeps_a_rise_of_lr_from_multiplying_its_errors():
    plain, pair = beside_truth(WITH_FEEDBACK["AdamW"], weight := int8_weight())
    for lr in (1e-6, 1e-4):
        as_version_0_2_saved_it(pair[0], "AdamW")
        pair[0].param_groups[0]["lr"] = pair[1].param_groups[0]["lr"] = lr
        train(*pair, steps=60)
    assert grid_steps(weight, plain) < 1.5


def test_a_transposed_view_is_refused_also_after_a_whole_weight_of_its_shape_has_stepped():
    train(lowbit.AdamW([weight := int8_weight((128, 128))]), steps=1)
    with pytest.raises(RuntimeError, match="only a whole one can step"):
        train(lowbit.AdamW([nn.Parameter(weight.data.t())]), steps=1)
    with pytest.raises(RuntimeError, match="or a view"):
        weight.data = weight.data.t()


@pytest.mark.parametrize("factored", [False, True])
def test_at_lr_0_the_weight_keeps_its_bytes_and_the_state_is_a_plain_weights(factored):
    weight = int8_weight((256, 512))
    train(lowbit.AdamW([weight], lr=1e-3), steps=20)
    before, plain = weight.packed.clone(), nn.Parameter(weight.detach().clone())
    pair = [lowbit.AdamW([x], lr=0.0, bits=32, factored=factored) for x in (weight, plain)]
    train(*pair, steps=30)
    assert_identical(weight.packed, before)
    ours, plains = (x.dense_state_dict()["state"][0] for x in pair)
    assert_identical(ours, plains | {"feedback_lr": 0})


def test_scales_move_rarely_but_follow_weights_that_grow_from_zero_or_shrink():
    weight = int8_weight()
    before = weight.parts[SCALES].clone()
    train(lowbit.AdamW([weight], lr=2e-5), steps=50)
    assert (weight.parts[SCALES] == before).float().mean() > 0.95
    weight.data.zero_()
    assert distance_after(WITH_FEEDBACK["AdamW"], 300, weight=weight) < 1.5
    decay = lowbit.AdamW, torch.optim.AdamW, {"lr": 1e-6, "weight_decay": 1e4}
    weight = int8_weight()
    assert distance_after(decay, 300, weight=weight) < 1.5
    assert weight.parts[SCALES].max() < 0.1 * before.max()


WITHOUT_FEEDBACK = {
    "SGD": (lowbit.SGD, torch.optim.SGD, {"lr": 5e-5}),
    "Adam at beta1 0": (lowbit.Adam, torch.optim.Adam, {"lr": 5e-5, "betas": (0.0, 0.999)}),
    "4 bits": (lambda x, **k: lowbit.AdamW(x, bits=4, **k), torch.optim.AdamW, {"lr": 5e-5}),
    "Adagrad": (lowbit.Adagrad, torch.optim.Adagrad, {"lr": 2e-4}),
    "Lion": (lowbit.Lion, papers.Lion, {"lr": 5e-5}),
    "LAMB": (lowbit.LAMB, papers.LAMB, {"lr": 2e-3}),
    "Muon": (lowbit.Muon, None, {"lr": 5e-4}),
    "Adafactor": (lowbit.Adafactor, torch.optim.Adafactor, {"lr": 2e-3}),
    "CAME": (lowbit.CAME, None, {"lr": 1e-6}),
    "Prodigy": (lowbit.Prodigy, None, {"lr": 1.0, "d0": 5e-5, "d_coef": 0.0}),
}


@pytest.mark.parametrize("name", WITHOUT_FEEDBACK)
def test_without_a_fitting_momentum_it_warns_and_rounds_without_bias(name):
    start = (weight := int8_weight()).detach().clone()
    plain, pair = beside_truth(WITHOUT_FEEDBACK[name], weight)
    with pytest.warns(UserWarning, match=NO_FEEDBACK):
        train(*pair, steps=40)
    moved, expected = weight.detach() - start, plain.detach() - start
    assert ((moved * expected).sum() / expected.square().sum()).item() == pytest.approx(1, abs=0.06)


def test_rounding_alone_strays_further_than_the_bound_on_feedback():
    with pytest.warns(UserWarning, match=NO_FEEDBACK):
        assert distance_after(WITHOUT_FEEDBACK["Adam at beta1 0"], 600) > 2


@pytest.mark.parametrize("backend", EVERY_BACKEND[1:])
@pytest.mark.parametrize("name", ["AdamW", "factored", "SGD"])
def test_back_ends_agree_on_a_step(name, backend):
    kind, _, arguments = WITH_FEEDBACK[name]
    train(first := kind([int8_weight((32, 200))], **arguments), steps=5)
    second = copy.deepcopy(first)
    second.defaults["backend"] = backend
    for optimizer in (first, second):
        optimizer.param_groups[0]["lr"] *= 2
    train(first, second, steps=1)
    ours, theirs = (x.param_groups[0]["params"][0].parts for x in (first, second))
    assert (ours["weight"] != theirs["weight"]).float().mean() < 2e-3
    assert_identical(*(list(x.values())[1:] for x in (ours, theirs)))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_shows_in_its_block_alone(bad):
    train(optimizer := lowbit.AdamW([weight := int8_weight()]), steps=2)
    weight.grad[3, 130] = bad
    optimizer.step()
    train(optimizer, steps=2)
    assert weight.isnan()[3, 128:256].all()
    assert weight.isnan().sum() == 128


@pytest.mark.parametrize("factored", [False, True])
def test_stepping_in_backward_is_the_same_and_quantized_gradients_are_close(factored):
    models = [copy.deepcopy(x) for x in [quantized(Network())] * 3]
    start = models[0](tokens()).item()
    for model, mode in zip(models, (None, "backward", "quantized"), strict=True):
        optimizer = lowbit.AdamW(model.parameters(), 3e-3, factored=factored, gradients=mode)
        fit(model, optimizer, range(3))
        with nothing_prepared():
            fit(model, optimizer, range(3, 10))
    assert_identical(models[1].state_dict(), models[0].state_dict())
    plain, _, close = (model(tokens()).item() for model in models)
    assert abs(close - plain) < 0.05 * (start - plain)


def test_a_grad_scaler_skips_an_overflow():
    model, scaler = quantized(Network()), torch.amp.GradScaler(torch.get_default_device().type)
    optimizer = lowbit.AdamW(model.parameters())
    for factor in (1, 1, 1, math.inf, 1):
        before = model.head.weight.packed.clone()
        scaler.scale(model(tokens()) * factor).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        assert torch.equal(model.head.weight.packed, before) == (factor != 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"scheme": "dynamic"}, "block_size=128"), ({"master_bits": 24}, "leave out master_bits")],
)
def test_options_that_cannot_work_are_refused_before_anything_changes(options, message):
    optimizer = lowbit.AdamW([nn.Parameter(torch.ones(3)), int8_weight()], **options)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=message):
        train(optimizer, steps=1)
    assert_identical(snapshot(optimizer)[0], before[0])
    assert not any(optimizer.state.values())


def test_schedule_free_is_refused():
    with pytest.raises(ValueError, match="cannot train 8-bit weights"):
        lowbit.AdamWScheduleFree([int8_weight()])


def test_a_monitor_measures_the_drift_and_gives_no_false_advice():
    model = quantized(Network())
    optimizer = lowbit.AdamW(model.parameters(), lr=3e-3)
    monitor = lowbit.Monitor(optimizer, model)
    fit(model, optimizer, range(30))
    assert 0 < monitor.layers()["table.weight"].drift < 0.2
    assert not monitor.suggestions()
    assert "8-bit weights are not judged" in str(monitor)
    assert_identical(optimizer.master_weight(model.head.weight), model.head.weight.clone())
