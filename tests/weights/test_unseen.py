"""A program that does not know of its 8-bit weights sees floats wherever they leave the model."""

import copy
import io
import os
import pickle
import sys
import tempfile

import pytest
import torch
from int8 import file_behind
from table import assert_identical, needs_llvm, train
from torch import nn

import lowbit
from lowbit.state import mapped
from lowbit.state.int8.tensor import Int8Weight
from lowbit.weights import quantize_unseen

pytestmark = needs_llvm
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def tied(rows=64):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(rows, 128), nn.Linear(128, 128), nn.Linear(128, rows))
    model[2].weight = model[0].weight
    return model


def unseen(rows=64):
    quantize_unseen(model := tied(rows))
    return model


def assert_holds_floats(model):
    saved = model.state_dict()
    assert all(isinstance(layer.weight, Int8Weight) for layer in model)
    assert {type(x) for x in saved.values()} == {torch.Tensor}
    assert_identical(saved["1.weight"], model[1].weight.detach().clone())
    assert b"lowbit" not in pickle.dumps(model)


@pytest.mark.parametrize("rows", [64, 20_000], ids=["small", "mapped"])
def test_the_state_dict_holds_floats_that_a_plain_model_loads(rows):
    model = unseen(rows)
    saved = model.state_dict()
    assert saved["0.weight"] is saved["2.weight"]
    assert_identical(saved["0.weight"], model[0].weight.detach().clone())
    torch.save(saved, file := io.BytesIO())
    assert b"lowbit" not in file.getvalue()
    (plain := tied(rows)).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    torch.testing.assert_close(plain(torch.arange(4)), model(torch.arange(4)))


@pytest.mark.parametrize("by_a_step", [True, False])
def test_a_second_snapshot_in_one_dict_is_not_taken_for_a_tied_weight(by_a_step):
    saved = (model := unseen()).state_dict(prefix="old.")
    if by_a_step:
        train(lowbit.AdamW(model.parameters(), lr=0.1), steps=1)
    else:
        model[0].weight.data.zero_()
    model.state_dict(destination=saved, prefix="new.")
    assert_identical(saved["new.0.weight"], model[0].weight.detach().clone())
    assert saved["new.0.weight"] is saved["new.2.weight"]


def test_a_later_state_dict_has_the_later_values():
    model = unseen()
    first = model.state_dict()
    before = first["2.weight"].clone()
    model.load_state_dict({key: 2 * x for key, x in first.items()})
    assert_identical(model.state_dict()["2.weight"], 2 * before)
    assert_identical(first["2.weight"], before)
    assert_identical(model.state_dict(destination=first)["2.weight"], 2 * before)


@on_linux
def test_large_floats_are_in_a_file_that_has_no_name_and_no_descriptor(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    model, descriptors = unseen(4096), len(os.listdir("/proc/self/fd"))
    saved = model.state_dict()
    assert ".lowbit-" in file_behind(saved["0.weight"])
    assert (len(os.listdir("/proc/self/fd")), os.listdir(tmp_path)) == (descriptors, [])


@on_linux
def test_a_folder_in_memory_is_passed_over(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    monkeypatch.setattr(mapped, "_LEFT_FREE", 0)
    name = file_behind(unseen(4096).state_dict()["0.weight"])
    assert ".lowbit-" in name
    assert not name.startswith("/dev/shm")


def test_without_room_on_a_disk_the_floats_are_held_in_memory(monkeypatch):
    monkeypatch.setattr(mapped, "_LEFT_FREE", 2**70)
    model = unseen(4096)
    with pytest.warns(UserWarning, match="set TMPDIR"):
        assert_identical(model.state_dict()["0.weight"], model[0].weight.detach().clone())


def test_a_write_to_the_state_dict_is_noticed():
    model = unseen()
    with pytest.warns(UserWarning, match="only through load_state_dict"):
        model.state_dict()["1.weight"][0].zero_()


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_a_plain_model(copied):
    model = unseen()
    model[1].register_state_dict_post_hook(hook_of_the_program)
    twin = copied(model)
    assert {type(x) for x in twin.parameters()} == {nn.Parameter}
    assert twin[0].weight is twin[2].weight
    assert vars(twin[1]).keys() == vars(tied()[1]).keys()
    assert list(twin[1]._state_dict_hooks.values()) == [hook_of_the_program]
    assert_identical(twin.state_dict(), model.state_dict())
    assert_holds_floats(model)


def hook_of_the_program(*_):
    pass


def test_it_stays_unseen_when_it_moves_or_loads():
    model = unseen().to(torch.bfloat16)
    assert_holds_floats(model)
    saved = model.state_dict()
    assert model.to("meta").state_dict()["1.weight"].shape == (128, 128)
    assert_holds_floats(model.to_empty(device="cpu").requires_grad_(False).apply(zeroed))
    model.load_state_dict(saved, assign=True)
    assert_holds_floats(model)


def zeroed(layer):
    for param in layer.parameters(recurse=False):
        param.zero_()


def test_it_may_be_called_again_and_leaves_explicit_weights_packed():
    model = tied()
    lowbit.quantize_weights(model[1])
    for part in (model[0], model, model):
        quantize_unseen(part)
    dtypes = [model.state_dict()[f"{i}.weight"].dtype for i in range(3)]
    assert dtypes == [torch.float32, torch.uint8, torch.float32]
    assert isinstance(copy.deepcopy(model)[1].weight, Int8Weight)
    lowbit.quantize_weights(model)
    assert copy.deepcopy(model).state_dict()["0.weight"].dtype == torch.uint8


def test_dequantizing_leaves_nothing_behind():
    lowbit.dequantize_weights(model := unseen())
    assert vars(model[1]).keys() == vars(tied()[1]).keys()
    assert b"lowbit" not in pickle.dumps(model)


def test_a_pickle_of_detached_weights_is_plain():
    quantize_unseen(layer := nn.Linear(128, 64))
    saved = pickle.dumps([layer.weight.data, layer.weight.detach().T])
    assert b"lowbit" not in saved
    assert [type(x) for x in pickle.loads(saved)] == [torch.Tensor] * 2
    assert torch.equal(pickle.loads(saved)[1], layer.weight.clone().T)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_copying_its_own_floats_back_is_exact_and_other_floats_warn(dtype):
    quantize_unseen(layer := nn.Linear(256, 64, dtype=dtype))
    packed, saved = layer.weight.packed.clone(), layer.state_dict()["weight"]
    with pytest.warns(UserWarning, match="copied into an 8-bit weight are rounded"):
        layer.weight.data.copy_(torch.randn_like(saved))
    layer.weight.data.copy_(saved)
    assert_identical(layer.weight.packed, packed)


def test_a_write_to_the_state_dict_that_torch_does_not_count_warns():
    quantize_unseen(layer := nn.Linear(128, 64))
    (saved := layer.state_dict())["weight"].numpy().fill(1)
    with pytest.warns(UserWarning, match="was changed in place"):
        saved.clear()


@pytest.mark.parametrize("made", [torch.jit.script, lambda x: torch.jit.trace(x, torch.ones(128))])
def test_torchscript_refuses_to_save_it_and_takes_a_copy(made, tmp_path):
    quantize_unseen(layer := nn.Linear(128, 64))
    for target in (tmp_path / "model", io.BytesIO()):
        with pytest.raises(RuntimeError, match="TorchScript cannot save 8-bit weights"):
            torch.jit.save(made(layer), target)
        torch.jit.save(made(copy.deepcopy(layer)), target)
    assert torch.equal(torch.jit.load(tmp_path / "model").weight, layer.weight.clone())
