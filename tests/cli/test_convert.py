"""`lowbit convert`."""

import json
import os
import pickle
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from table import (
    NATIVE,
    TWO_BITS,
    assert_identical,
    having,
    lacking,
    needs_llvm,
    over,
    params_of,
    snapshot,
    train,
    twins,
    weights,
)

import lowbit
from lowbit.compat import bitsandbytes as bnb

pytestmark = needs_llvm


def load(path):
    return torch.load(path, weights_only=True)


def saved_by(make, params=None):
    train(optimizer := make(params or weights((64, 300), (7, 9))), steps=2)
    torch.save(optimizer.state_dict(), "in")
    return optimizer


@over(["adamw", "amsgrad", "sgd", "rmsprop", "adagrad", "muon"], ["auto8", "auto4"], NATIVE)
def test_shrinking_gives_what_loading_would(setup, command):
    theirs = saved_by(setup.torchs)
    code, out, _ = command("convert", "in", "out", "--json", "--bits", setup.bits)
    sizes = json.loads(out)
    assert (code, sizes["bytes_after"]) == (0, os.path.getsize("out"))
    assert (
        sizes["optimizers"][0]["bytes_after"]
        < setup.bits / 29 * sizes["optimizers"][0]["bytes_before"]
    )
    direct, converted = (setup.ours(twins(params_of(theirs))) for _ in range(2))
    direct.load_state_dict(load("in")), converted.load_state_dict(load("out"))
    assert_identical(snapshot(converted), snapshot(direct))


@over(["adamw", *having(coupled_by="means"), "prodigy"], ["auto8", TWO_BITS], NATIVE)
def test_state_with_other_shapes_than_its_weights_shrinks_and_expands(setup, command):
    flags = [*(f"--{option}" for option in setup.row.options), "--bits", setup.bits]
    make = torch.optim.AdamW if setup.row.kind is lowbit.AdamW else setup.torchs
    theirs = saved_by(make, weights((64, 300), (3, 20, 130), (7, 9), (70_000,)))
    assert command("convert", "in", "small", *flags)[0] == 0
    direct, converted = (setup.ours(twins(params_of(theirs))) for _ in range(2))
    direct.load_state_dict(load("in")), converted.load_state_dict(load("small"))
    assert_identical(converted.state_dict()["state"], direct.state_dict()["state"])
    assert command("convert", "small", "out")[0] == 0
    assert_identical(load("out")["state"], direct.dense_state_dict()["state"])


@over(having(state_follows_weight=True), ["auto8"], NATIVE)
def test_state_that_is_relative_to_the_weights_can_only_change_its_width(setup, command):
    saved_by(setup.torchs)
    code, _, errors = command("convert", "in", "out")
    assert (code, "distance from the weights" in errors) == (1, True)
    ours = saved_by(setup.ours)
    assert "distance from the weights" in command("convert", "in", "out")[2]
    assert command("convert", "in", "out", "--bits", 16)[0] == 0
    (wider := setup.ours(twins(params_of(ours)), bits=16)).load_state_dict(load("out"))
    found, expected = (x.dense_state_dict()["state"] for x in (wider, ours))
    torch.testing.assert_close(found, expected, rtol=0.01, atol=1e-6)
    ours.param_groups[0]["bits"] = 32  # until its next step, the state is as it was
    torch.save(ours.state_dict(), "in")
    assert "distance from the weights" in command("convert", "in", "out")[2]


@over(lacking(state_follows_weight=True), ["auto8", "auto4", "auto16", "dynamic"], NATIVE)
def test_expanding_gives_the_dense_state(setup, command):
    params = weights((64, 300), (7, 9), (3, 3), (5000, 1)) + weights((9, 9), dtype=torch.float64)
    if setup.row.takes_complex:
        params += weights((64, 301), dtype=torch.complex64)
    if setup.row.takes_any_shape:
        params += weights((), (40, 16, 3, 3))
    ours = saved_by(setup.ours, params)
    del ours.state[params[2]]
    torch.save(ours.state_dict(), "in")
    code, out, _ = command("convert", "in", "out")
    assert (code, "expanded" in out) == (0, True)
    assert_identical(load("out"), ours.dense_state_dict())


def test_the_rest_of_a_file_and_its_names_are_kept(command):
    state = saved_by(torch.optim.AdamW).state_dict()
    state["state"] = dict(zip("ab", state["state"].values(), strict=True))
    state["param_groups"][0]["params"] = ["a", "b"]
    state["param_groups"][0].pop("decoupled_weight_decay", None)  # as before torch 2.7
    model = torch.nn.BatchNorm1d(3).state_dict()
    torch.save({"model": model, "optimizer_states": [state, dict(state)], "epoch": 3}, "in")
    assert command("convert", "in", "out")[1].count("shrunk") == 2
    found = load("out")
    assert_identical(
        [found["model"], found["model"]._metadata, found["epoch"]], [model, model._metadata, 3]
    )
    assert list(found["optimizer_states"][1]["state"]) == ["a", "b"]
    for kind, decoupled in ((lowbit.Adam, False), (lowbit.AdamW, True)):
        (optimizer := kind(weights((64, 300), (7, 9)))).load_state_dict(
            found["optimizer_states"][0]
        )
        assert optimizer.param_groups[0]["decoupled_weight_decay"] == decoupled


def test_what_a_file_holds_in_many_places_is_converted_once(command):
    contents = saved_by(torch.optim.AdamW).state_dict()
    for _ in range(50):
        contents = [contents, contents]
    torch.save(contents, "in")
    assert command("convert", "in", "out")[1].count("shrunk") == 1
    first, second = load("out")
    assert first is second


def test_convert_says_when_it_drops_residuals(command):
    saved_by(lambda p: lowbit.AdamW(p, master_bits=32), weights((64, 300), dtype=torch.bfloat16))
    assert "master_bits" in command("convert", "in", "out")[2]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems take only Unicode names")
def test_names_that_are_not_utf_8_are_converted(command):
    saved_by(torch.optim.AdamW)
    assert command("convert", "in", "out")[0] == 0
    source, target = (os.fsdecode(name.encode("latin-1")) for name in ("entrée", "résumé"))
    os.rename("in", source)
    assert command("convert", source, target)[0] == 0
    assert_identical(load(target), load("out"))


def test_a_name_is_no_pattern(command):
    saved_by(torch.optim.AdamW)
    Path("é1").write_text("mine")
    assert command("convert", "in", "é[1]")[0] == 0
    assert command("convert", "é[1]", "日本語")[0] == 0
    assert (sorted(os.listdir()), Path("é1").read_text()) == (
        ["in", "é1", "é[1]", "日本語"],
        "mine",
    )


@pytest.mark.parametrize("kind", ["PosixPath", "WindowsPath"])
def test_a_distributed_checkpoint_from_any_system_is_converted(kind, command):
    shutil.copytree(Path(__file__).parents[1] / "frozen" / "release-0.2.0" / "distributed", "in")
    metadata = Path("in/.metadata").read_bytes()
    old, new = (bytes([len(name)]) + name.encode() for name in ("PosixPath", kind))
    assert metadata.count(old) == 1
    unframed = metadata[:2] + metadata[11:]  # a frame's length would no longer be right
    Path("in/.metadata").write_bytes(unframed.replace(old, new))
    code, out, errors = command("convert", "in", "out")
    assert (code, "expanded" in out) == (0, True), errors


def saved_again(**options):
    return lambda: torch.save(load("in"), "in", **options)


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("it ran",)


def rewritten(change):
    def spoil():
        change(saved := load("in"))
        torch.save(saved, "in")

    return spoil


def overwrite_the_middle():
    with open("in", "r+b") as file:
        file.seek(50000)
        file.write(bytes(64))


def cycle():
    (contents := []).append(contents)
    torch.save(contents, "in")


def cycle_beside_an_optimizer():
    contents = {"optimizer": load("in")}
    contents["self"] = contents
    torch.save(contents, "in")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: os.truncate("in", 50000), "cut short"),
        (lambda: os.truncate("in", 0), "cut short"),
        (lambda: Path("in").write_text("hello\n"), "no file of torch.save"),
        (overwrite_the_middle, "damaged"),
        (saved_again(pickle_protocol=4), "pickle protocol 4"),
        (saved_again(pickle_protocol=1), "pickle protocol 0 or 1"),
        (saved_again(pickle_protocol=5, _use_new_zipfile_serialization=False), "protocol 5"),
        (lambda: Path("in").write_bytes(pickle.dumps({}, 4)), "no file of torch.save"),
        (lambda: saved_by(bnb.optim.LAMB), "max_unorm"),
        (lambda: os.remove("in"), "No such file"),
        (lambda: torch.save({"x": torch.ones(3)}, "in"), "no optimizer's state dict"),
        (lambda: torch.save(RunsCode(), "in"), "weights_only"),
        (cycle, "a list in it contains itself"),
        (cycle_beside_an_optimizer, "a dict in it contains itself"),
        (rewritten(lambda x: x.update(self=x)), "a dict in it contains itself"),
        (lambda: saved_by(torch.optim.RAdam), "an algorithm that lowbit does not have"),
        (rewritten(lambda x: x.update(state=3)), "not those of an optimizer"),
        (rewritten(lambda x: x["state"][0].pop("exp_avg")), "lacks 'exp_avg'"),
        (
            rewritten(lambda x: x["state"][0].update(exp_avg=torch.ones(1).expand(10**6, 10**6))),
            "more elements",
        ),
        (lambda: os.remove("out") or os.link("in", "out"), "never overwritten"),
        (lambda: os.remove("out") or os.symlink("in", "out"), "never overwritten"),
    ],
)
def test_a_bad_input_gets_one_line_and_changes_no_file(spoil, message, command):
    saved_by(torch.optim.AdamW)
    Path("out").write_text("mine")
    spoil()
    before = {path: path.read_bytes() for path in Path().iterdir()}
    code, out, errors = command("convert", "in", "out")
    assert (code, out, errors.count("\n")) == (1, "", 1)
    assert message in errors
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("target", ["new/", "new/.", "./"])
def test_a_file_is_not_written_under_a_folders_name(target, command):
    saved_by(torch.optim.AdamW)
    code, _, errors = command("convert", "in", target)
    assert (code, "names a folder" in errors, os.listdir()) == (1, True, ["in"])


def test_a_failed_write_leaves_the_old_output(command):
    saved_by(torch.optim.AdamW)
    Path("out").write_text("mine")
    with mock.patch("os.fsync", side_effect=OSError(28, "No space left on device")):
        assert command("convert", "in", "out")[::2] == (
            1,
            "lowbit: cannot write 'out': No space left on device\n",
        )
    assert (sorted(os.listdir()), Path("out").read_text()) == (["in", "out"], "mine")
    assert "cannot write" in command("convert", "in", "missing/out")[2]
    assert "cannot write" in command("convert", "in", "o" * 300)[2]
