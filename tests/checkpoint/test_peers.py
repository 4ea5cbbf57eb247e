"""Resuming from the files that bitsandbytes and torchao write."""

import pytest
import torch
from table import (
    DEVICE,
    assert_identical,
    error,
    is_quantized,
    params_of,
    snapshot,
    through_file,
    train,
    twins,
    weights,
)

import lowbit
from lowbit.checkpoint.bitsandbytes import read_state
from lowbit.checkpoint.peers import from_torchao, has_torchao_tensors
from lowbit.compat import bitsandbytes as compat

bnb = pytest.importorskip("bitsandbytes")
ao = pytest.importorskip("torchao.optim")
pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="uses the peers' CPU kernels")

NESTED = "__bnb_optimizer_quant_state__"
#: Theirs, its arguments, and ours, with other hyperparameters that loading must replace.
PAIRS = {
    "AdamW8bit": ({"weight_decay": 3.0}, lowbit.AdamW),
    "Adam8bit": ({"weight_decay": 3.0}, lowbit.Adam),
    "AdamW32bit": ({"amsgrad": True}, lowbit.AdamW),
    "AdEMAMix8bit": ({"alpha": 8.0, "t_beta3": 100}, lowbit.AdEMAMix),
    "Lion8bit": ({}, lowbit.Lion),
    "SGD8bit": ({"lr": 0.1, "momentum": 0.8, "dampening": 0.3}, lowbit.SGD),
    "RMSprop8bit": ({"alpha": 0.9, "momentum": 0.9}, lowbit.RMSprop),
    "Adagrad8bit": ({}, lowbit.Adagrad),
}


def trained(name):
    optimizer = getattr(bnb.optim, name)(weights((37, 301), (100,)), **PAIRS[name][0])
    train(optimizer, steps=10)
    return optimizer


def assert_goes_on(ours, theirs, saved, bound):
    ours.load_state_dict(saved)
    start = twins(params_of(ours))
    assert is_quantized(ours, params_of(ours)[0])
    train(ours, theirs, steps=3)
    for found, truth, first in zip(params_of(ours), params_of(theirs), start, strict=True):
        assert error(found, truth, first.detach()) < bound


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("flat", [False, True])
def test_a_bitsandbytes_run_goes_on(name, flat):
    theirs = trained(name)
    saved = through_file(torch.optim.Optimizer.state_dict(theirs) if flat else theirs.state_dict())
    assert (NESTED in saved["state"][0]) != flat
    ours = PAIRS[name][1](twins(params_of(theirs)))
    assert_goes_on(ours, theirs, saved, 0.2 if "Lion" in name else 0.05)


def test_bitsandbytes_lars_goes_on_in_the_compatible_class_only():
    train(theirs := bnb.optim.LARS(weights((37, 301)), 0.1, 0.8))
    ours = compat.optim.LARS(twins(params_of(theirs)), 1.0, 0.9)
    ours.load_state_dict(through_file(theirs.state_dict()))
    start = twins(params_of(ours))[0].detach()
    train(ours, theirs)
    assert error(params_of(ours)[0], params_of(theirs)[0], start) < 1e-3
    for kind in (lowbit.LARS, lowbit.SGD):
        with pytest.raises(ValueError, match="its own LAMB and LARS are in"):
            kind(params_of(ours), 0.1).load_state_dict(theirs.state_dict())


def test_a_file_from_before_the_first_step_loads():
    ours = lowbit.AdamW(params := weights((4,)))
    ours.load_state_dict(bnb.optim.AdamW8bit(params, lr=0.5).state_dict())
    assert ours.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_channels_last_weights_state_is_read_in_the_order_of_its_device(device):
    values = torch.rand(8, 4, 3, 3)
    stored = values.contiguous(memory_format=torch.channels_last)
    if device != "cpu":  # a GPU kernel has written it through a bare pointer
        stored = values.as_strided(values.shape, stored.stride())
    param = torch.empty_like(values, device=device)
    with pytest.warns(UserWarning, match="channels_last"):
        state = read_state(
            lowbit.Lion([param]).current_view(), {"step": 1, "state1": stored}, param
        )
    assert torch.equal(state["exp_avg"], values)


@pytest.mark.parametrize("size", [256, 2048])
def test_blocks_are_decoded_with_the_saved_table(size):
    theirs = trained("AdamW8bit")
    saved = through_file(theirs.state_dict())
    table, values = torch.linspace(-1, 1, 256), torch.randn(37, 301) * torch.rand(37, 1)
    codes, parts = bnb.functional.quantize_blockwise(values, table, blocksize=size)
    saved["state"][0][NESTED].update(state1=codes, qmap1=table, absmax1=parts.absmax)
    ours = lowbit.AdamW(params_of(theirs), bits=32)
    ours.load_state_dict(saved)
    truth = bnb.functional.dequantize_blockwise(codes, parts)
    torch.testing.assert_close(ours.state[params_of(ours)[0]]["exp_avg"], truth)


@pytest.mark.parametrize("kernel", ["cpu", "gpu"])
@pytest.mark.parametrize("size", [256 * 20, 256 * 20 + 77])
@pytest.mark.parametrize("idle_from", [None, 256 * 15], ids=["all busy", "last blocks idle"])
def test_ademamixs_slow_momentum_gets_its_own_scales(kernel, size, idle_from):
    [param] = weights((size,))
    theirs = bnb.optim.AdEMAMix8bit([param])
    param.grad = torch.randn(size) * 10.0 ** (torch.arange(size) // 256 % 3)
    if idle_from:
        param.grad[idle_from:] = 0
    theirs.step()
    saved = through_file(theirs.state_dict())["state"][0]
    if kernel == "gpu":  # emulated: the slow momentum's scales start at size // 256
        fast, slow = saved[NESTED]["absmax1"]
        scales = torch.cat([fast, torch.zeros_like(slow)])
        scales[size // 256 :][: len(slow)] = slow
        saved[NESTED]["absmax1"] = scales.view(2, -1)
    state = read_state(lowbit.AdEMAMix([param]).current_view(), saved, param)
    assert error(state["exp_avg_slow"], (1 - 0.9999) * param.grad) < 0.02


@pytest.mark.parametrize("flat", [False, True])
def test_a_wrappers_keys_pass_through_bitsandbytes_state(flat):
    theirs = trained("AdamW8bit")
    param = params_of(theirs)[0]
    wrappers = {"slow_buffer": torch.randn(37, 301), 7: "a key need not be a string"}
    theirs.state[param].update(wrappers)
    saved = (torch.optim.Optimizer.state_dict(theirs) if flat else theirs.state_dict())["state"][0]
    ours = lowbit.AdamW([param]).current_view()
    state = read_state(ours, saved, param)
    assert state.keys() == {"step", "exp_avg", "exp_avg_sq", *wrappers}
    assert_identical({key: state[key] for key in wrappers}, wrappers)
    assert_identical(read_state(ours, wrappers, param), wrappers)
    with pytest.raises(ValueError, match="'exp_avg' beside bitsandbytes' own"):
        read_state(ours, saved | {"exp_avg": torch.zeros(37, 301)}, param)


def test_a_wrappers_keys_pass_through_torchaos_state():
    theirs = ao.AdamW8bit(weights((32, 384)))
    with torch.compiler.set_stance("force_eager"):
        train(theirs, steps=1)
    wrappers = {"slow_buffer": torch.randn(32, 384), "calls": 3, 7: None}
    state = from_torchao(theirs.state_dict()["state"][0] | wrappers)
    assert_identical({key: state[key] for key in wrappers}, wrappers)
    assert not has_torchao_tensors(state)


def test_a_second_moment_that_it_rounded_to_zero_costs_no_neighbour_its_momentum():
    [param] = weights((16, 512))
    theirs = bnb.optim.AdamW8bit([param])
    param.grad = torch.randn(16, 512) * torch.tensor([1.0, 1e-4]).repeat(256)
    theirs.step()
    theirs.state[param]["state2"][:, 1::2] = 0  # the nearest level; its CPU kernel takes another
    ours = lowbit.AdamW([param])
    ours.load_state_dict(theirs.state_dict())
    assert error(ours.dense_state_dict()["state"][0]["exp_avg"], 0.1 * param.grad) < 0.05


@pytest.mark.parametrize(
    ("name", "kind", "change", "message"),
    [
        ("AdamW8bit", lowbit.Lion, {}, "another of bitsandbytes' optimizers"),
        ("AdEMAMix8bit", lowbit.AdamW, {}, "another of bitsandbytes' optimizers"),
        ("Lion8bit", lowbit.SGD, {}, "another of bitsandbytes' optimizers"),
        ("RMSprop8bit", lowbit.Adagrad, {}, "another of bitsandbytes' optimizers"),
        ("AdamW8bit", lowbit.RMSprop, {}, "it has 'state2'"),
        ("Lion8bit", lowbit.AdamW, {}, "it lacks 'state2'"),
        ("AdamW8bit", lowbit.AdamW, {"absmax1": torch.ones(7)}, "7 scales fit no block size"),
        ("AdamW8bit", lowbit.AdamW, {"qmap2": None}, "lacks the tensor 'qmap2'"),
        ("AdamW8bit", lowbit.AdamW, {"qmap1": torch.ones(16)}, "not 256 floats"),
        ("AdamW8bit", lowbit.AdamW, {"state1": torch.ones(301, 37)}, "has shape"),
        ("AdamW8bit", lowbit.AdamW, {"max1": torch.ones(1)}, "block_wise=False"),
    ],
)
def test_an_unfit_file_changes_nothing(name, kind, change, message):
    saved = through_file(trained(name).state_dict())
    saved["state"][0][NESTED].update(change)
    train(ours := kind(weights((37, 301), (100,))))
    before = snapshot(ours)
    with pytest.raises(ValueError, match=message):
        ours.load_state_dict(saved)
    assert_identical(snapshot(ours), before)


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "Adam8bit", "AdamWFp8"])
def test_a_torchao_run_goes_on(name):
    theirs = getattr(ao, name)(weights((32, 384), (100,)), weight_decay=3.0)
    with torch.compiler.set_stance("force_eager"):
        train(theirs, steps=10)
        saved, kind = (
            through_file(theirs.state_dict()),
            (lowbit.AdamW if "W" in name else lowbit.Adam),
        )
        exact = kind(params_of(theirs), bits=32)
        exact.load_state_dict(saved)
        for key in ("exp_avg", "exp_avg_sq"):
            torch.testing.assert_close(
                exact.state_dict()["state"][0][key], saved["state"][0][key].dequantize()
            )
        assert_goes_on(kind(twins(params_of(theirs))), theirs, saved, 0.2 if "4" in name else 0.05)
    saved["state"][0]["exp_avg"].scale = torch.ones(5)
    with pytest.raises(ValueError, match=r"parameter 0 .* do not fit its shape"):
        exact.load_state_dict(saved)
