"""Other code keeps values in `optimizer.state`, assigns to it, and replaces groups."""

import copy
import pickle
import runpy
import sys
from pathlib import Path

import pytest
import torch
from table import (
    EVERY_QUANTIZED,
    NATIVE,
    UNCOMPENSATED,
    assert_identical,
    error,
    is_quantized,
    lacking,
    over,
    params_of,
    raw_snapshot,
    snapshot,
    through_file,
    train,
    twins,
    weights,
)
from torch.utils._pytree import tree_map_only

import lowbit
from lowbit.compat import bitsandbytes as bnb
from lowbit.conversion import convert

SHAPES = [(8, 512), (1, 7)]
CODES = "exp_avg:ratio8:128:codes"


def foreign_values(param):
    """torch's own loading would spoil the first three."""
    exact = {"copy": param.detach().float() / 3, "visits": torch.arange(3), "label": "text"}
    return exact | {7: [1.5, None], "nested": {"a": torch.ones(2)}}


def assert_kept(state, values):
    assert_identical({key: state[key] for key in values}, values)


@over(formats=["auto8", "fp32"])
@pytest.mark.parametrize("early", [False, True], ids=["after a step", "before the first"])
def test_a_wrappers_keys_survive_and_change_nothing(setup, early):
    ours = setup.ours(weights(*SHAPES, dtype=torch.bfloat16), master_bits=24)
    plain = setup.ours(twins(params_of(ours)), master_bits=24)
    train(ours, plain, steps=0 if early else 1)
    param = params_of(ours)[0]
    held, values = ours.state[param], foreign_values(param)
    held.update(copy.deepcopy(values))
    for bits in (setup.bits, 16, 32):
        for saved in (ours.state_dict(), ours.dense_state_dict()):
            resumed = setup.ours(twins(params_of(ours)), master_bits=24)
            resumed.param_groups[0]["bits"] = ours.param_groups[0]["bits"]
            resumed.load_state_dict(through_file(saved))
            train(resumed, steps=1)
            assert_kept(resumed.state[params_of(resumed)[0]], values)
        ours.param_groups[0]["bits"] = plain.param_groups[0]["bits"] = bits
        train(ours, plain, steps=2)
        ours.set_master_weight(param, ours.master_weight(param))
        assert ours.state[param] is held
        assert_kept(held, values)
    assert_identical(params_of(ours), params_of(plain))


def lookahead(optimizer):
    """`make test` installs timm off the path, since its package cannot be imported here."""
    path = Path(sys.prefix, "timm", "timm", "optim", "lookahead.py")
    if not path.exists():
        pytest.skip("timm is not installed")
    return runpy.run_path(str(path))["Lookahead"](optimizer, k=2)


def schedule_free(optimizer):
    wrapper = pytest.importorskip("schedulefree").ScheduleFreeWrapper(optimizer)
    wrapper.train()
    return wrapper


@over(lacking(state_follows_weight=True), ["auto8", "fp32"], NATIVE)  # they move the weights
@pytest.mark.parametrize("wrap", [lookahead, schedule_free])
def test_real_wrappers_follow_torch_and_resume_to_the_bit(setup, wrap):
    start = weights(*SHAPES)
    ours, theirs = setup.ours(twins(start)), setup.torchs(twins(start))
    first = wrap(copy.deepcopy(ours))
    train(first, steps=5)
    second = wrap(setup.ours(twins(params_of(first))))
    second.load_state_dict(through_file(first.state_dict()))
    train(first, second)
    assert_identical(snapshot(second), snapshot(first))

    train(ours, theirs, steps=1)  # torch's cannot start on state that has a wrapper's keys
    train(wrap(ours), wrap(theirs), steps=10)
    assert error(params_of(ours)[0], params_of(theirs)[0], start[0]) < setup.tolerance


@over(formats=["auto8"], backends=NATIVE)
def test_lookahead_takes_checkpoints_of_torch_and_of_runs_without_it(setup):
    train(wrapped := lookahead(setup.torchs(weights(*SHAPES))))
    train(bare := setup.ours(twins(params_of(wrapped))))
    ours = lookahead(setup.ours(twins(params_of(wrapped))))
    ours.load_state_dict(bare.state_dict())
    ours.load_state_dict(wrapped.state_dict())
    slow = [x.state_dict()["state"][0]["lookahead_slow_buff"] for x in (ours, wrapped)]
    assert_identical(*slow)
    assert slow[0].data_ptr() != slow[1].data_ptr()
    with pytest.warns(UserWarning, match="'lookahead_slow_buff', which .* keeps but does not use"):
        bare.load_state_dict(wrapped.state_dict())


@pytest.mark.parametrize(
    ("write", "read"),
    [
        (torch.optim.NAdam, lowbit.LAMB),
        (torch.optim.Adamax, lowbit.Lion),
        (torch.optim.AdamW, lowbit.Lion),
        (lambda params: lowbit.AdamW(params, bits=32), lowbit.Lion),
        (lambda params: lowbit.AdEMAMix(params, bits=32), lowbit.AdamW),
    ],
)
def test_another_optimizers_slots_are_not_taken_for_a_wrappers(write, read):
    train(other := write(weights(*SHAPES)))
    ours = read(params_of(other))
    with pytest.raises(ValueError, match="another optimizer's"):
        ours.load_state_dict(ours.state_dict() | {"state": other.state_dict()["state"]})


def test_entries_that_belong_to_no_parameter_are_kept_and_convert_passes_all_on():
    strays = {"n_steps": 5, "best": torch.ones(3), "meta": {"step": 2, "shape": "round"}, 99: 1.0}
    train(theirs := torch.optim.AdamW(weights(*SHAPES)))
    param = params_of(theirs)[0]
    theirs.state.update(strays)
    theirs.state[param] = (values := foreign_values(param)) | theirs.state[param]
    shrunk, _ = convert(theirs.state_dict(), {})
    for saved in (theirs.state_dict(), shrunk, convert(shrunk, {})[0]):
        ours = lowbit.AdamW(twins(params_of(theirs)))
        ours.load_state_dict(through_file(saved))
        train(ours, steps=2)
        for again in (ours.state_dict(), ours.dense_state_dict()):
            assert_kept(again["state"], strays)
            assert_kept(again["state"][0], values)


@over(formats=UNCOMPENSATED)
@pytest.mark.parametrize("saved_first", [False, True], ids=["step", "save"])
def test_assigned_values_replace_each_slot(setup, saved_first):
    start = weights(*SHAPES)
    ours, theirs = setup.ours(twins(start)), setup.torchs(twins(start))
    train(ours, theirs)
    [param, _], [twin, _] = params_of(ours), params_of(theirs)
    names = [key for key in theirs.state[twin] if key != "step"]
    for assigned in [names, *([name] for name in names)]:
        with setup.showing_torchs_keys(ours):
            for name in assigned:
                old = theirs.state[twin][name]
                values = old * (-0.5 if old.min() < 0 else 4.0) * (assigned is not names)
                shape = param.shape if old.numel() == param.numel() else old.shape
                ours.state[param][name] = values.clone().view(shape)
                theirs.state[twin][name] = values
        if saved_first:
            ours.load_state_dict(through_file(ours.state_dict()))
        twin.data.copy_(origin := param.detach().clone())
        train(ours, theirs, steps=3)
        assert error(param, twin, origin) < 2 * setup.tolerance, assigned
        assert is_quantized(ours, param) == setup.quantizes_matrices


@over(["sgd"], UNCOMPENSATED)
def test_sgds_momentum_starts_again_when_it_is_set_to_none(setup):
    start = weights(*SHAPES)
    ours, theirs = (make(twins(start), dampening=0.5) for make in (setup.ours, setup.torchs))
    for saved_first in (False, True):
        train(ours, theirs)
        for state in (*ours.state.values(), *theirs.state.values()):
            state["momentum_buffer"] = None
        if saved_first:
            ours.load_state_dict(ours.state_dict())
        origins = twins(params_of(ours)), twins(params_of(theirs))
        train(ours, theirs, steps=1)
        for a, a0, b, b0 in zip(
            params_of(ours), origins[0], params_of(theirs), origins[1], strict=True
        ):
            assert error(a - a0, b - b0) < 1e-4


@over(["adamw", "ademamix"], ["auto8", "codebook8"], NATIVE, fully=True)
def test_zeroing_some_second_moments_leaves_their_neighbours_momenta(setup):
    train(optimizer := setup.ours(params := weights(SHAPES[0])))
    before = optimizer.dense_state_dict()["state"][0]
    optimizer.state[params[0]]["exp_avg_sq"] = before["exp_avg_sq"] * (torch.arange(512) % 10 > 0)
    after = optimizer.dense_state_dict()["state"][0]
    assert error(after["exp_avg"], before["exp_avg"]) < setup.tolerance


def test_state_can_move_to_a_larger_parameter_if_every_slot_is_assigned():
    train(optimizer := lowbit.AdamW(weights(SHAPES[0], dtype=torch.bfloat16), master_bits=24))
    [old], [new] = params_of(optimizer), weights((9, 512), dtype=torch.bfloat16)
    optimizer.param_groups[0]["params"], optimizer.state[new] = [new], optimizer.state.pop(old)
    optimizer.state[new].update(exp_avg=torch.zeros_like(new), exp_avg_sq=torch.zeros_like(new))
    train(optimizer, steps=1)
    assert optimizer.state[new]["step"] == 6
    assert optimizer.state[new][CODES].shape == (9, 512)


@pytest.mark.parametrize(
    "copied", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize(
    "use",
    [
        lambda x: x["exp_avg"],
        lambda x: x.pop("exp_avg", None),
        lambda x: x.__delitem__("exp_avg"),
        lambda x: x.setdefault("exp_avg", torch.zeros(SHAPES[0])),
    ],
)
def test_reading_or_removing_a_quantized_slot_names_dense_state(use, copied):
    train(optimizer := lowbit.AdamW(weights(SHAPES[0])))
    optimizer.load_state_dict(optimizer.state_dict())
    [state] = copied(optimizer).state.values()
    with pytest.raises(KeyError, match=r"exp_avg is quantized.*dense_state\(\)"):
        use(state)
    with pytest.raises(KeyError, match=r"^'other'$"):
        state["other"]
    assert_identical(dict(through_file(state)), dict(state))


def test_a_state_dict_shares_each_parameters_dict_as_torchs_does():
    train(optimizer := lowbit.AdamW(params := weights(*SHAPES)))
    saved = optimizer.state_dict()
    saved["state"][1]["step"] = torch.tensor(40.0)
    train(optimizer, steps=1)
    assert optimizer.state[params[1]]["step"] == 41
    assert tree_map_only(torch.Tensor, torch.numel, saved)["state"][0][CODES] == 8 * 512


def test_the_compat_classes_refuse_a_reset_that_is_written_for_bitsandbytes():
    train(optimizer := bnb.optim.Adam8bit(params := weights(*SHAPES)))
    optimizer.state[params[0]]["state1"] = torch.zeros(SHAPES[0])
    optimizer.load_state_dict(optimizer.state_dict())
    with pytest.raises(RuntimeError, match=r"'state1'.*dense_state"):
        optimizer.step()


def test_pickling_inside_dense_state_is_refused():
    train(optimizer := lowbit.AdamW(weights(*SHAPES)))
    with optimizer.dense_state(), pytest.raises(RuntimeError, match="pickling cannot happen"):
        pickle.dumps(optimizer)


def without_our_keys(optimizer):
    theirs = optimizer.dense_state_dict()["param_groups"]
    pairs = zip(theirs, optimizer.param_groups, strict=True)
    optimizer.param_groups = [plain | {"params": group["params"]} for plain, group in pairs]


USES = {
    "step": lambda optimizer: None,
    "save": lambda optimizer: optimizer.state_dict(),
    "pickle": pickle.dumps,
    "report": lowbit.memory_report,
    "master": lambda optimizer: optimizer.master_weight(params_of(optimizer)[-1]),
}


@over(formats=["auto8"], backends=NATIVE)
@pytest.mark.parametrize("use", USES)
def test_groups_without_our_keys_take_the_defaults(setup, use):
    start = weights(*SHAPES, (16, 256))
    ours, truth = (setup.ours(twins(start[:2]), seed=3) for _ in range(2))
    train(ours, truth)
    without_our_keys(ours)
    ours.param_groups.append({"params": iter(twins(start[2:])), "weight_decay": 0.02})
    truth.add_param_group({"params": twins(start[2:]), "weight_decay": 0.02})
    if use in ("step", "master"):
        ours.param_groups[1]["params"] = list(ours.param_groups[1]["params"])
    USES[use](ours)
    train(ours, truth)
    assert_identical(snapshot(ours), snapshot(truth))


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (lowbit.Muon, {"use_muon": False}),
        (lambda params: bnb.optim.SGD8bit(params, lr=0.1, momentum=0.9), {"momentum": 0.5}),
    ],
)
@pytest.mark.filterwarnings("ignore:bitsandbytes ignores")
@pytest.mark.parametrize("mode", [lowbit.quantize_gradients, lowbit.step_in_backward])
def test_an_appended_group_gets_what_add_param_group_would_give_it(make, settings, mode):
    start, ends = weights(*SHAPES), []
    for add in (lambda x, group: x.param_groups.append(group), lambda x, g: x.add_param_group(g)):
        params = twins(start)
        with mode(optimizer := make(params[:1])):
            add(optimizer, {"params": params[1:], **settings})
            for _ in range(2):
                sum(param.square().sum() for param in params).backward()
                optimizer.step()
        ends.append(snapshot(optimizer))
    assert_identical(*ends)


#: Each gets the optimizer and its first parameter's state, after the message that it must cause.
DAMAGES = {
    "lacks 'shape'": lambda o, s: s.pop("shape"),
    "lacks .*codes": lambda o, s: s.pop(CODES),
    "lacks 'exp_avg_sq'": lambda o, s: s.update(exp_avg_sq=None),
    "has dtype": lambda o, s: s.update({CODES: s[CODES].float()}),
    "has shape": lambda o, s: s.update(exp_avg=torch.zeros(3)),
    "is a float, not a tensor": lambda o, s: s.update(exp_avg=0.0),
    "exp_avg_sq' holds impossible": lambda o, s: s.update(exp_avg_sq=-torch.ones(8, 512)),
    "scales' holds impossible": lambda o, s: s["exp_avg:ratio8:128:scales"].neg_(),
    "'step' must be a whole number": lambda o, s: s.update(step=2.5),
    "'number' must be a whole number": lambda o, s: s.update(number="mine"),
    "'slots' is|lacks": lambda o, s: s.update(slots=7),
    "not a dictionary": lambda o, s: o.state.update({params_of(o)[1]: [1]}),
    "dense_state": lambda o, s: setattr(params_of(o)[0], "data", torch.zeros(9, 512)),
    "in no group; delete it": lambda o, s: o.param_groups[0]["params"].pop(),
    "state for 1, which is in no group": lambda o, s: o.state.update({1: "mine"}),
    "state for 'old', which is in no group": lambda o, s: o.state.update(old=dict(s)),
    r"betas\[1\] must be": lambda o, s: o.param_groups[0].update(betas=(0.9, 1.5)),
    "lr must be": lambda o, s: o.param_groups[0].update(lr=float("nan")),
    "'amsgrad' must be True or False": lambda o, s: o.param_groups[0].update(amsgrad="no"),
    "version is 9": lambda o, s: o.param_groups[0].update(lowbit_format=9),
}


@pytest.mark.parametrize("message", DAMAGES)
def test_what_loading_would_refuse_is_refused_at_the_save(message):
    train(optimizer := lowbit.AdamW(weights(*SHAPES)))
    DAMAGES[message](optimizer, optimizer.state[params_of(optimizer)[0]])
    with pytest.raises(ValueError, match=message):
        optimizer.state_dict()


@over(formats=EVERY_QUANTIZED, backends=NATIVE)
def test_a_bad_assignment_stops_the_step_with_nothing_changed(setup):
    train(optimizer := setup.ours(weights(SHAPES[0], SHAPES[0])))
    slot = list(optimizer.state[params_of(optimizer)[1]])[-1].split(":")[0]
    optimizer.state[params_of(optimizer)[1]][slot] = torch.zeros(512, 8)
    before = raw_snapshot(optimizer)
    with pytest.raises(ValueError, match=f"parameter 1 of group 0.*'{slot}' has shape"):
        optimizer.step()
    assert_identical(raw_snapshot(optimizer), before)


def test_codes_that_are_written_over_fp32_slots_are_not_ignored():
    train(quantized := lowbit.AdamW(weights(SHAPES[0])))
    train(optimizer := lowbit.AdamW(params := params_of(quantized), bits=32))
    optimizer.state[params[0]].update(quantized.state[params[0]])
    for action in (optimizer.step, optimizer.state_dict):
        with pytest.raises(ValueError, match="two formats are mixed"):
            action()


def test_merely_looking_up_another_tensor_does_not_stop_a_save():
    train(optimizer := lowbit.AdamW(weights(*SHAPES)))
    assert not optimizer.state[torch.zeros(3)]
    assert list(optimizer.state_dict()["state"]) == [0, 1]


def test_state_takes_its_codebook_along_to_another_group():
    codebook, params = lowbit.fit_codebook(torch.randn(64, 128)), weights(*SHAPES)
    train(optimizer := lowbit.AdamW([{"params": params, "scheme": codebook}]))
    without_our_keys(optimizer)
    assert optimizer.state_dict()["param_groups"][0]["codebooks"] == (codebook.levels,)
