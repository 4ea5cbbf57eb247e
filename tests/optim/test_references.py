"""Adafactor, CAME, Prodigy and schedule-free AdamW, against the packages that they stand in for."""

import inspect

import pytest
import torch
from references import CASES, EVERY_CASE, SHAPES, VARIANTS, each, ready
from table import (
    EVERY_BACKEND,
    NATIVE,
    assert_identical,
    error,
    feed,
    nothing_prepared,
    params_of,
    snapshot,
    through_file,
    train,
    twins,
    weights,
)

import lowbit
from lowbit.memory import state_bytes


def assert_moved_alike(ours, theirs, start, bound):
    for found, expected, first in zip(params_of(ours), params_of(theirs), start, strict=True):
        assert error(found, expected, first.detach()) < bound, found.shape


@each(CASES)
def test_the_arguments_and_defaults_are_the_references(case):
    theirs = inspect.signature(type(case.theirs(weights((2,))))).parameters
    ours = inspect.signature(case.kind).parameters
    assert [(x.name, x.default, x.kind) for x in ours.values()][:-1] == [
        (x.name, x.default, x.kind) for x in theirs.values()
    ]


@each(CASES | VARIANTS)
def test_at_32_bits_it_moves_as_its_reference_does(case):
    start = weights(*SHAPES[:-1])
    ours, theirs = case.ours(twins(start), bits=32), case.theirs(twins(start))
    train(ours, theirs, steps=2)
    train(ours, theirs, steps=1)
    with nothing_prepared():
        train(ours, theirs, steps=12)
    assert_moved_alike(ours, theirs, start, 1e-4)
    exported, expected = ours.dense_state_dict(), theirs.state_dict()
    for key, state in expected["state"].items():
        assert exported["state"][key].keys() == state.keys()
        for name, value in state.items():
            found, value = exported["state"][key][name], torch.as_tensor(value).float()
            assert found.shape == value.shape
            assert error(found, value) < 1e-4, name
    for key, value in expected["param_groups"][0].items():
        close = pytest.approx(value, rel=1e-4) if isinstance(value, float) else value
        assert exported["param_groups"][0][key] == close, key


@each(CASES | {"prodigy-sliced": VARIANTS["prodigy-sliced"]})
def test_at_8_bits_it_stays_close_and_swaps_checkpoints_with_its_reference(case):
    start = weights(*SHAPES[:-1], (70_000,))
    start[1].data.zero_()  # Prodigy saves such a start as a single number
    ours, theirs = case.ours(twins(start)), case.theirs(twins(start))
    train(ours, theirs, steps=12)
    assert_moved_alike(ours, theirs, start, 0.05)

    # A program may load its weights after its optimizer.
    resumed, exported = case.ours(twins(start)), case.theirs(twins(params_of(ours)))
    resumed.load_state_dict(through_file(theirs.state_dict()))
    for param, saved in zip(params_of(resumed), params_of(theirs), strict=True):
        param.data.copy_(saved)
    exported.load_state_dict(through_file(ours.dense_state_dict()))
    starts = twins(params_of(theirs)), twins(params_of(ours))
    train(ours, theirs, resumed, exported, steps=6)
    assert_moved_alike(resumed, theirs, starts[0], 0.05)
    assert_moved_alike(exported, ours, starts[1], 0.05)
    assert state_bytes(resumed) == state_bytes(ours)


@each(EVERY_CASE)
def test_a_resume_is_exact_and_so_is_a_look_at_dense_state(case):
    train(first := case.ours(weights(*SHAPES, (0, 5), dtype=torch.bfloat16)), steps=3)
    second = case.ours(twins(params_of(first)))
    second.load_state_dict(through_file(first.state_dict()))
    with second.dense_state():
        keys = set(second.state[params_of(second)[0]]) | {"step"}
    assert keys == set(first.dense_state_dict()["state"][0]) | {"step"}
    train(first, second, steps=3)
    assert_identical(snapshot(second), snapshot(first))
    assert all(param.isfinite().all() for param in params_of(first))


@each(EVERY_CASE)
@pytest.mark.parametrize("backend", [x for x in EVERY_BACKEND if x not in NATIVE])
def test_every_back_end_takes_the_same_step(case, backend):
    start = weights((131, 133), (2, 3, 128))
    train(native := case.ours(start, min_size=0), steps=2)
    other = case.ours(twins(start), min_size=0, backend=backend)
    other.load_state_dict(native.state_dict())
    before = twins(start)
    train(native, other, steps=1)
    assert_moved_alike(other, native, before, 1e-2 if case.arguments.get("bits") == 2 else 1e-4)


@each(CASES)
def test_bf16_weights_move_as_the_references_fp32_ones_do(case):
    start = weights((64, 256), dtype=torch.bfloat16)
    ours = case.ours(twins(start), master_bits=32)
    theirs = case.theirs([torch.nn.Parameter(start[0].detach().float())])
    train(ours, theirs, steps=12)
    assert error(ours.master_weight(params_of(ours)[0]), params_of(theirs)[0], start[0]) < 0.05


@each(CASES)
def test_a_change_of_width_keeps_the_run_on_its_way(case):
    start = weights((64, 256))
    ours, theirs = case.ours(twins(start), bits=32), case.theirs(twins(start))
    for bits in (32, 8, 32, 16):
        ours.param_groups[0]["bits"] = bits
        train(ours, theirs, steps=4)
    assert_moved_alike(ours, theirs, start, 0.03)


@each({name: case for name, case in EVERY_CASE.items() if name != "prodigy"})
def test_stepping_in_backward_gives_the_same_run(case):
    start = weights(*SHAPES[:2], (130,))
    plain, early = case.ours(twins(start)), case.ours(twins(start), gradients="backward")
    for _ in range(4):
        for a, b in zip(params_of(plain), params_of(early), strict=True):
            a.grad = torch.randn_like(a)
            feed(b, a.grad.clone())
        plain.step(), early.step()
    assert_identical(snapshot(early), snapshot(plain))


@each(EVERY_CASE)
def test_clipping_is_clip_grad_norms(case):
    start = weights(*SHAPES[:2], (130,))
    inside, outside = case.ours(twins(start), max_grad_norm=0.5), case.ours(twins(start))
    for step in range(4):
        for a, b in zip(params_of(inside), params_of(outside), strict=True):
            a.grad = torch.randn_like(a) * 10.0**step
            b.grad = a.grad.clone()
        torch.nn.utils.clip_grad_norm_(params_of(outside), 0.5)
        inside.step(), outside.step()
    assert_moved_alike(inside, outside, start, 0.1 if case.arguments.get("bits") == 2 else 1e-2)


@each(EVERY_CASE)
def test_the_monitor_follows_it_and_the_report_has_its_bytes(case):
    model = torch.nn.ParameterList(weights((256, 384), (3, 20, 130), (40, 16, 3, 3)))
    optimizer = case.ours(model.parameters())
    with lowbit.Monitor(optimizer, model) as monitor:
        train(optimizer, steps=25)
    bound = 0.5 if case.arguments.get("bits") == 2 else 0.05
    assert all(layer.drift < bound for layer in monitor.layers().values())
    assert not monitor.suggestions()
    assert lowbit.memory_report(optimizer).recipes["this optimizer"].state == state_bytes(optimizer)


@pytest.mark.parametrize(
    ("kind", "arguments", "most"),
    [
        (lowbit.AdamW, {"factored": True}, 1.04),
        (lowbit.AdamW, {"factored": True, "bits": 4}, 0.54),
        (lowbit.AdamW, {"factored": True, "bits": 2}, 0.30),
        (lowbit.CAME, {"lr": 1e-3}, 1.05),
        (lowbit.AdamWScheduleFree, {}, 3.1),
        (lowbit.Prodigy, {}, 5.2),
    ],
)
def test_bytes_per_parameter(kind, arguments, most):
    train(optimizer := ready(kind(weights((1024, 1024)), **arguments)), steps=1)
    assert state_bytes(optimizer) / 1024**2 <= most


@pytest.mark.parametrize(
    ("name", "bad", "message"),
    [
        ("adafactor", {"eps": 1e-8}, "eps must be a pair"),
        ("adafactor", {"d": 0.5}, "d must be at least 1"),
        ("adafactor", {"beta2_decay": 0.8}, "at most 0"),
        ("transformers", {"relative_step": True}, "lr has no effect"),
        ("transformers", {"lr": None}, "lr must be a number"),
        ("came", {"lr": None}, "lr must be a number"),
        ("came", {"betas": (0.9, 0.999)}, "betas must be 3 numbers"),
        ("came", {"bits": 2}, "only for Adam and AdamW"),
        ("prodigy", {"d0": 0}, "d0 must be above 0"),
        ("prodigy", {"slice_p": 0}, "slice_p must be an int"),
        ("prodigy", {"bits": 2}, "only for Adam and AdamW"),
        ("schedule-free", {"betas": (0, 0.999)}, "no average to evaluate"),
    ],
)
def test_bad_arguments_are_refused(name, bad, message):
    with pytest.raises(ValueError, match=message):
        CASES[name].ours(weights((2, 2)), **bad)


@each(CASES)
def test_another_optimizers_checkpoint_is_refused(case):
    train(optimizer := case.ours(weights((64, 128))), steps=1)
    for other in (x for x in EVERY_CASE.values() if x is not case):
        with pytest.raises(ValueError, match="another optimizer"):
            other.ours(weights((64, 128))).load_state_dict(optimizer.state_dict())


def test_transformers_schedule_reads_the_rate_that_adafactor_chose():
    schedule = pytest.importorskip("transformers.optimization").AdafactorSchedule
    case, start = VARIANTS["transformers-defaults"], weights((64, 128))
    pair = case.ours(twins(start)), case.theirs(twins(start))
    schedules = list(map(schedule, pair))
    train(*pair, steps=3)
    assert schedules[0].get_lr() == pytest.approx([float(x) for x in schedules[1].get_lr()])
