import copy
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from table import (
    ANY_SHAPE,
    DECOUPLES,
    EVERY_QUANTIZED,
    FORMATS,
    NATIVE,
    OPTIMIZERS,
    TWO_BITS,
    UNCOMPENSATED,
    assert_identical,
    error,
    is_quantized,
    lacking,
    needs_llvm,
    over,
    params_of,
    ready,
    snapshot,
    state_error,
    through_file,
    train,
    twins,
    weights,
)
from torch.distributed.checkpoint import state_dict as distributed

import lowbit
from lowbit.memory import state_bytes

SHAPES = [(16, 500), (1, 7), (16, 512)]


def trained(make, dtype=torch.float32, **options):
    optimizer = make(weights(*SHAPES, dtype=dtype), **options)
    train(optimizer, steps=3)
    return optimizer


@over(formats=[*FORMATS, TWO_BITS])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_resume_is_bit_exact(setup, dtype):
    first = trained(setup.ours, dtype, seed=11, lr=0.01)
    second = setup.ours(twins(params_of(first)))
    second.load_state_dict(through_file(first.state_dict()))
    assert_identical(snapshot(second), snapshot(first))
    train(first, second, steps=3)
    assert_identical(snapshot(second), snapshot(first))


@over(formats=["auto8"])
def test_resume_with_a_pending_change_of_format(setup):
    first = trained(setup.ours)
    first.param_groups[0]["bits"] = 16
    second = setup.ours(twins(params_of(first)), bits=16)
    second.load_state_dict(first.state_dict())
    train(first, second, steps=2)
    assert_identical(snapshot(second), snapshot(first))


def test_loads_without_lowbit(tmp_path):
    torch.save(trained(lowbit.AdamW).state_dict(), tmp_path / "state.pt")
    script = "import sys, torch; torch.load(sys.argv[1], weights_only=True); print(*sys.modules)"
    command = [sys.executable, "-c", script, tmp_path / "state.pt"]
    modules = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    assert "torch" in modules
    assert "lowbit" not in modules


@over()
def test_saved_state_is_plain_and_live(setup):
    optimizer = trained(setup.ours)
    saved = optimizer.state_dict()
    assert list(saved["state"]) == [0, 1, 2]
    assert "backend" not in saved["param_groups"][0]
    assert saved["param_groups"][0]["lowbit_format"] == 1
    for state, param in zip(saved["state"].values(), params_of(optimizer), strict=True):
        for key, value in state.items():
            assert value is optimizer.state[param][key]
            assert type(value) in (int, torch.Tensor)
            if torch.is_tensor(value):
                assert value.untyped_storage().nbytes() == value.nbytes
                assert not key.isidentifier() or value.dtype in (torch.float32, torch.int64)


@over()
def test_loading_copies(setup):
    source = trained(setup.ours)
    before = snapshot(source)
    optimizer = setup.ours(twins(params_of(source)))
    optimizer.load_state_dict(source.state_dict())
    train(optimizer, steps=1)
    assert_identical(snapshot(source), before)


@over(formats=["auto16", "dynamic", "fp32"])
def test_our_checkpoint_restores_its_format_but_not_its_backend(setup):
    first = trained(setup.ours)
    second = replace(setup, format="auto8", backend="auto").ours(twins(params_of(first)))
    with pytest.warns(UserWarning, match="own format is restored: (bits|scheme)="):
        second.load_state_dict(first.state_dict())
    assert_identical(snapshot(second), snapshot(first))
    assert second.defaults["backend"] == "auto"


@over()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_torchs_checkpoint_is_converted(setup, dtype):
    saved = through_file(trained(setup.torchs, dtype, lr=0.01).state_dict())
    start = weights(*SHAPES)
    ours, theirs = setup.ours(twins(start)), setup.torchs(twins(start))
    theirs.load_state_dict(saved)
    saved["param_groups"][0].pop("maximize", None)  # as in files of older versions
    ours.load_state_dict(saved)
    at_once = setup.quantizes_matrices and not setup.row.state_follows_weight
    assert is_quantized(ours, params_of(ours)[0]) == at_once
    train(ours, theirs, steps=3)
    assert is_quantized(ours, params_of(ours)[0]) == setup.quantizes_matrices
    for found, truth, origin in zip(params_of(ours), params_of(theirs), start, strict=True):
        assert error(found, truth, origin) < setup.tolerance


@over(formats=UNCOMPENSATED)
def test_torch_continues_from_the_dense_state(setup):
    ours = setup.ours(weights(*SHAPES), lr=0.01)
    straight = setup.torchs(twins(params_of(ours)), lr=0.01)
    train(ours, straight)
    before, dense, truth = snapshot(ours), ours.dense_state_dict(), straight.state_dict()
    [group], [true_group] = dense["param_groups"], truth["param_groups"]
    if not DECOUPLES:
        group.pop("decoupled_weight_decay", None)
    if setup.row.keeps_state_in_groups:
        floats = {key: x for key, x in true_group.items() if isinstance(x, float)}
        true_group |= {key: pytest.approx(x, rel=setup.tolerance) for key, x in floats.items()}
    assert group | {"foreach": None} == true_group | {"foreach": None, "maximize": False}
    for i, state in truth["state"].items():
        assert dense["state"][i].keys() == state.keys()
        for key, value in state.items():
            assert dense["state"][i][key].dtype == torch.float32
            assert dense["state"][i][key].shape == torch.as_tensor(value).shape
            assert state_error(dense["state"][i][key], value) < setup.tolerance
    start = twins(params_of(straight))
    resumed = setup.torchs(twins(start))
    resumed.load_state_dict(dense)
    train(resumed, straight)
    assert error(params_of(resumed)[0], params_of(straight)[0], start[0]) < setup.tolerance
    assert_identical(snapshot(ours), before)


@over(ANY_SHAPE, UNCOMPENSATED)
def test_a_model_can_change_to_double_precision(setup):
    single = trained(setup.ours)
    double = setup.ours([torch.nn.Parameter(p.detach().double()) for p in params_of(single)])
    double.load_state_dict(single.state_dict())
    start = twins(params_of(single))
    train(single, double, steps=1)
    assert error(params_of(double)[0], params_of(single)[0], start[0]) < 1e-4


@over(formats=["auto8"])
def test_load_hooks_run_around_the_real_state(setup):
    source, seen = trained(setup.ours), []
    optimizer = setup.ours(twins(params_of(source)))
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    optimizer.register_load_state_dict_post_hook(lambda o: seen.append(snapshot(o)))
    for _ in range(2):
        optimizer.load_state_dict({"wrapped": source.state_dict()})
    assert_identical(seen, [snapshot(source)] * 2)


@over(ANY_SHAPE, formats=["auto8", "dynamic", "fp32"])
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torchs_distributed_checkpoint_in_one_process(setup, flatten, tmp_path):
    options = distributed.StateDictOptions(flatten_optimizer_state_dict=flatten)
    model = torch.nn.Linear(500, 16, dtype=torch.bfloat16)
    other = copy.deepcopy(model)
    first, second = setup.ours(model.parameters(), seed=4), setup.ours(other.parameters())
    train(first)
    other.load_state_dict(model.state_dict())
    saved = distributed.get_optimizer_state_dict(model, first, options=options)
    torch.distributed.checkpoint.save(saved, checkpoint_id=tmp_path)
    target = distributed.get_optimizer_state_dict(other, second, options=options)
    torch.distributed.checkpoint.load(target, checkpoint_id=tmp_path)
    distributed.set_optimizer_state_dict(other, second, target, options=options)
    train(first, second)
    assert_identical(snapshot(second), snapshot(first))


# A distributed load cannot fill a slot that the original saves flattened, as Prodigy's does.
@over(lacking(ANY_SHAPE, coupled_by="totals"), formats=["auto8"], backends=NATIVE)
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torchs_distributed_checkpoint_loads_at_32_bits_and_then_switches(setup, tmp_path):
    model = torch.nn.Linear(500, 16)
    other = copy.deepcopy(model)
    theirs, ours = (
        setup.torchs(model.parameters(), lr=0.01),
        setup.ours(other.parameters(), bits=32, **dict.fromkeys(setup.row.options, False)),
    )
    train(theirs)
    other.load_state_dict(model.state_dict())
    dcp = torch.distributed.checkpoint
    dcp.save(distributed.get_optimizer_state_dict(model, theirs), checkpoint_id=tmp_path)
    target = distributed.get_optimizer_state_dict(other, ours)
    dcp.load(
        target, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True)
    )
    distributed.set_optimizer_state_dict(other, ours, target)
    ours.param_groups[0].update(setup.row.options, bits=8)
    [start] = twins([model.weight])
    train(ours, theirs)
    assert is_quantized(ours, other.weight) == setup.quantizes_matrices
    assert error(other.weight, model.weight, start) < setup.tolerance


@needs_llvm
@over(lacking(coupled_by="totals"), formats=["auto8"], backends=NATIVE)
def test_zero_redundancy_optimizer_resumes(setup, one_rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def wrap(params):
        plain = setup.ours(params)
        wrapper = ZeroRedundancyOptimizer(params, type(plain), **setup.arguments_of(plain))
        wrapper.param_groups[0].update(ready(wrapper.optim).param_groups[0])
        return wrapper

    first = trained(wrap)
    first.consolidate_state_dict()
    second = wrap(twins(params_of(first)))
    second.load_state_dict(through_file(first.state_dict()))
    second.state.clear()  # the wrapper's own float copy of the codes
    train(first, second)
    assert_identical(snapshot(second.optim), snapshot(first.optim))
    assert state_bytes(second) + state_bytes(second.optim) == state_bytes(first.optim)


def zero_all_state(optimizer):
    for state in optimizer.state.values():
        for tensor in filter(torch.is_tensor, state.values()):
            tensor.zero_()


@over(formats=["auto8", "dynamic", "fp32"], backends=NATIVE)
@pytest.mark.parametrize("meddle", [zero_all_state, lambda o: o.param_groups[0].update(lr=-1e-4)])
def test_whatever_steps_also_resumes(setup, meddle):
    first = trained(setup.ours)
    meddle(first)
    train(first, steps=1)
    second = setup.ours(twins(params_of(first)))
    with torch.inference_mode():
        second.load_state_dict(first.state_dict())
    train(first, second, steps=1)
    assert_identical(snapshot(second), snapshot(first))


def assert_refused(optimizer, saved, message):
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer), before)


@over(backends=NATIVE)
def test_every_key_is_checked(setup):
    optimizer, good = trained(setup.ours), trained(setup.ours, lr=0.5).state_dict()
    for key, value in good["state"][2].items():
        spoiled = [None, "text", -1]
        if torch.is_tensor(value) and value.dim():
            spoiled += [value[:-1], value.flatten()[:-1], value.to("meta")]
        if ":" in key:
            spoiled.append(value.double())
        for bad in spoiled:
            saved = copy.deepcopy(good)
            saved["state"][2][key] = bad
            if bad is None:
                del saved["state"][2][key]
            assert_refused(optimizer, saved, f"parameter 2 of group 0.*{key.split(':')[0]}")


@over(formats=EVERY_QUANTIZED, backends=NATIVE)
def test_impossible_scales_are_refused(setup):
    train(optimizer := setup.ours(weights(setup.quantizable(SHAPES[0]))), steps=3)
    assert is_quantized(optimizer, *params_of(optimizer))
    good = optimizer.state_dict()
    for key in [key for key in good["state"][0] if ":" in key and "codes" not in key]:
        saved = copy.deepcopy(good)
        tensor = saved["state"][0][key]
        tensor[3] = float("nan") if tensor.is_floating_point() else 127
        assert_refused(optimizer, saved, f"{key}.*impossible")


@over(backends=NATIVE)
def test_a_lost_slot_is_refused(setup):
    optimizer = trained(setup.ours)
    stored = {key.split(":")[0] for key in optimizer.state_dict()["state"][0]}
    for slot in stored - {"step", "number", "shape", "slots"}:
        saved = copy.deepcopy(optimizer.state_dict())
        saved["state"][0] = {k: v for k, v in saved["state"][0].items() if k.split(":")[0] != slot}
        assert_refused(optimizer, saved, f"lacks '{slot}'")


@over(ANY_SHAPE, backends=NATIVE)
@pytest.mark.parametrize("shape", [(16, 4, 129), (4, 16, 128), (16, 4, 2, 64), (8192,)], ids=str)
def test_state_of_another_shape_is_refused(setup, shape):
    for make in (setup.ours, setup.torchs):
        other = make(weights(*SHAPES[:2], shape))
        train(other, steps=1)
        ours = setup.ours(weights(*SHAPES[:2], (16, 4, 128)))
        train(ours, steps=1)
        assert_refused(ours, other.state_dict(), "parameter 2 of group 0.*shape")


@pytest.mark.slow
@over(formats=["auto8", "fp32"], backends=NATIVE)
def test_state_of_another_optimizer_is_refused(setup):
    optimizer = trained(setup.ours)
    for name in sorted(OPTIMIZERS.keys() - {setup.optimizer}):
        rival = replace(setup, optimizer=name)
        if not {rival.row.kind, setup.row.kind} <= {lowbit.Adam, lowbit.AdamW}:
            for make in (rival.ours, rival.torchs):
                causes = "saved by|another|betas|lacks 'step', 'exp_avg'"
                assert_refused(optimizer, trained(make).state_dict(), causes)
    has_adams_keys = "exp_avg_sq" in [slot.name for slot in optimizer.slots]
    rival = replace(setup, optimizer="adagrad" if has_adams_keys else "adamw")
    saved = optimizer.state_dict() | {"state": trained(rival.ours).state_dict()["state"]}
    assert_refused(optimizer, saved, "another optimizer's")


@pytest.mark.skipif(not DECOUPLES, reason="this torch's files do not say")
def test_coupled_decay_does_not_turn_into_adamws():
    optimizer = trained(lowbit.AdamW)
    assert_refused(optimizer, trained(torch.optim.Adam, weight_decay=0.1).state_dict(), "Adam")
    optimizer.load_state_dict(trained(torch.optim.Adam).state_dict())
    assert optimizer.param_groups[0]["decoupled_weight_decay"]


@over(formats=["auto8"], backends=NATIVE)
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: s["param_groups"][0].update(lowbit_format=2), "version is 2.*upgrade"),
        (lambda s: s["param_groups"][0].update(bits=5), "group 0: bits must be"),
        (lambda s: s["param_groups"][0].update(lr=float("nan")), "group 0: lr must be"),
        (lambda s: s["param_groups"][0].pop("seed"), "lacks .'seed'"),
        (lambda s: s["param_groups"][0]["params"].pop(), "has 2 parameters"),
        (lambda s: s["param_groups"].append({}), "has 2 parameter groups"),
        (lambda s: s["state"].update({9: {}}), "state for 9"),
        (lambda s: s["state"].update({0: torch.ones(3)}), "not a dictionary"),
        (lambda s: s.pop("state"), "needs 'state'"),
    ],
)
def test_a_damaged_state_dict_is_refused(setup, spoil, message):
    saved = copy.deepcopy(trained(setup.ours, lr=0.5).state_dict())
    spoil(saved)
    assert_refused(trained(setup.ours), saved, message)
