"""The arguments and checkpoints of Adafactor, CAME, Prodigy and schedule-free AdamW."""

import inspect
from functools import partial

import pytest
import torch
from table import (
    NATIVE,
    TWO_BITS,
    Setup,
    error,
    nothing_prepared,
    over,
    params_of,
    ready,
    through_file,
    train,
    twins,
    weights,
)

import lowbit
from lowbit.memory import state_bytes

_RELATIVE = {"lr": None, "beta1": None, "relative_step": True, "scale_parameter": True}
_SLICED = {"betas": (0, 0.99), "weight_decay": 5.0, "decouple": False, "slice_p": 22}
#: Further arguments for a row of the table. Every one that changes the arithmetic is here.
VARIANTS = {
    "adafactor": [
        {},
        {"lr": 0.5, "beta2_decay": -0.5, "eps": (0.9, 0.1), "d": 1.5, "weight_decay": 0.01}
        | {"maximize": True},
    ],
    "transformers": [
        {"weight_decay": 0.1},
        _RELATIVE,
        _RELATIVE
        | {"eps": (0.1, 5.0), "clip_threshold": 0.5, "decay_rate": -0.5, "warmup_init": True},
    ],
    "came": [
        {"lr": 1e-3, "weight_decay": 0.1},
        {"lr": 1e-3, "eps": (0.1, 0.1), "clip_threshold": 0.5, "betas": (0.8, 0.9, 0.99)},
    ],
    "prodigy": [
        {},
        {"lr": 0.5, "betas": (0.8, 0.99), "beta3": 0.9, "eps": 0.1, "weight_decay": 0.5}
        | {"use_bias_correction": True, "safeguard_warmup": True, "d_coef": 8.0}
        | {"growth_rate": 1.2},
        _SLICED,
    ],
    "schedule-free": [
        {"weight_decay": 0.1, "warmup_steps": 3},
        {"betas": (0.8, 0.9), "eps": 0.1, "r": 1.0, "weight_lr_power": 1.0, "warmup_steps": 5},
    ],
}
#: Ragged with two bands, twice so that they share a launch; a stack; a convolution; small ones.
SHAPES = [(131, 300), (131, 300), (3, 20, 130), (40, 16, 3, 3), (5, 7), (130,)]


def makers(name, arguments):
    setup = Setup(name, "auto8", "auto")
    return partial(setup.ours, **arguments), partial(setup.torchs, **arguments)


def assert_moved_alike(ours, theirs, start, bound):
    for found, expected, first in zip(params_of(ours), params_of(theirs), start, strict=True):
        assert error(found, expected, first.detach()) < bound, found.shape


@over(VARIANTS, ["auto8"], NATIVE)
def test_the_arguments_and_defaults_are_the_references(setup):
    theirs = inspect.signature(type(setup.torchs(weights((2,))))).parameters
    ours = inspect.signature(setup.row.kind).parameters
    assert [(x.name, x.default, x.kind) for x in ours.values()][:-1] == [
        (x.name, x.default, x.kind) for x in theirs.values()
    ]


@pytest.mark.parametrize(
    ("name", "arguments"), [(name, x) for name in VARIANTS for x in VARIANTS[name]]
)
def test_at_32_bits_it_moves_as_its_reference_does(name, arguments):
    make_ours, make_theirs = makers(name, arguments)
    start = weights(*SHAPES)
    ours, theirs = make_ours(twins(start), bits=32), make_theirs(twins(start))
    train(ours, theirs, steps=2)
    train(ours, theirs, steps=1)
    with nothing_prepared():
        train(ours, theirs, steps=12)
    assert_moved_alike(ours, theirs, start, 1e-4)
    exported, expected = ours.dense_state_dict(), theirs.state_dict()
    for key, state in expected["state"].items():
        assert exported["state"][key].keys() == state.keys()
        for slot, value in state.items():
            found, value = exported["state"][key][slot], torch.as_tensor(value).float()
            assert found.shape == value.shape
            assert error(found, value) < 1e-4, slot
    expected["param_groups"][0].pop("foreach", None)  # the reference runs in its plainest form
    for key, value in expected["param_groups"][0].items():
        close = pytest.approx(value, rel=1e-4) if isinstance(value, float) else value
        assert exported["param_groups"][0][key] == close, key


@pytest.mark.parametrize(
    ("name", "arguments"), [*((name, VARIANTS[name][0]) for name in VARIANTS), ("prodigy", _SLICED)]
)
def test_at_8_bits_it_stays_close_and_swaps_checkpoints_with_its_reference(name, arguments):
    make_ours, make_theirs = makers(name, arguments)
    start = weights(*SHAPES, (70_000,))
    start[1].data.zero_()  # Prodigy saves such a start as a single number
    ours, theirs = make_ours(twins(start)), make_theirs(twins(start))
    train(ours, theirs, steps=12)
    assert_moved_alike(ours, theirs, start, 0.05)

    # A program may load its weights after its optimizer.
    resumed, exported = make_ours(twins(start)), make_theirs(twins(params_of(ours)))
    resumed.load_state_dict(through_file(theirs.state_dict()))
    for param, saved in zip(params_of(resumed), params_of(theirs), strict=True):
        param.data.copy_(saved)
    exported.load_state_dict(through_file(ours.dense_state_dict()))
    starts = twins(params_of(theirs)), twins(params_of(ours))
    train(ours, theirs, resumed, exported, steps=6)
    assert_moved_alike(resumed, theirs, starts[0], 0.05)
    assert_moved_alike(exported, ours, starts[1], 0.05)
    assert state_bytes(resumed) == state_bytes(ours)


@over(["adamw", "factored", *VARIANTS], ["auto8", TWO_BITS], NATIVE)
def test_the_monitor_follows_it_and_the_report_has_its_bytes(setup):
    model = torch.nn.ParameterList(weights((256, 384), (3, 20, 130), (40, 16, 3, 3)))
    optimizer = setup.ours(model.parameters())
    with lowbit.Monitor(optimizer, model) as monitor:
        train(optimizer, steps=25)
    bound = 0.5 if setup.bits == 2 else 0.05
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
        Setup(name, "auto8", "auto").ours(weights((2, 2)), **bad)


def test_transformers_schedule_reads_the_rate_that_adafactor_chose():
    schedule = pytest.importorskip("transformers.optimization").AdafactorSchedule
    start = weights((64, 128))
    pair = [make(twins(start)) for make in makers("transformers", _RELATIVE)]
    schedules = list(map(schedule, pair))
    train(*pair, steps=3)
    assert schedules[0].get_lr() == pytest.approx([float(x) for x in schedules[1].get_lr()])
