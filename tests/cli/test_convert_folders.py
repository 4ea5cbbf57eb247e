"""`lowbit convert` on what trainers and distributed runs really write, and between widths."""

import argparse
import json
import os
import pickle
import runpy
import signal
import stat
import sys
from pathlib import Path
from unittest import mock

import pytest
import ranks
import torch
import torch.distributed.checkpoint as dcp
from sharded import SHAPES, Tensors, step_alike, under_fsdp, whole
from table import (
    DECOUPLES,
    assert_identical,
    error,
    is_quantized,
    needs_llvm,
    params_of,
    snapshot,
    train,
    twins,
    weights,
)
from tiny import tiny_trainer
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import lowbit
from lowbit.frameworks.wrappers import unwrapped
from lowbit.integrations.transformers import attach
from lowbit.state.options import pin

pytestmark = [
    pytest.mark.slow,
    needs_llvm,
    pytest.mark.filterwarnings("ignore::UserWarning:(lightning|torch)"),
]


on_posix = pytest.mark.skipif(os.name != "posix", reason="it needs pipes, modes or signals")


def files_in(folder):
    return {x.relative_to(folder): x.read_bytes() for x in Path(folder).rglob("*") if x.is_file()}


def test_changing_the_width_gives_what_a_live_optimizer_would(command):
    params = weights((64, 300), (64, 300), (64, 300), (7,), dtype=torch.bfloat16)
    pin(params[1])
    groups = [{"params": [*params[:2], params[3]]}, {"params": [params[2]], "bits": 32}]
    train(live := lowbit.AdamW(groups, master_bits=24))
    torch.save(live.state_dict(), "in")
    code, out, errors = command("convert", "in", "out", "--bits", 4)
    assert (code, "recoded" in out, errors) == (0, True, "")
    copies = twins(params_of(live))
    pin(copies[1])
    groups = [{"params": copies[:3]}, {"params": copies[3:], "bits": 32}]
    converted = lowbit.AdamW(groups, bits=4, master_bits=24)
    converted.load_state_dict(torch.load("out"))
    assert [is_quantized(converted, x) for x in copies] == [True, False, False, False]
    live.param_groups[0]["bits"] = 4
    train(live, converted, steps=1)
    assert_identical(snapshot(converted), snapshot(live))


def test_a_trainers_folder_goes_to_lowbit_and_back(command, tmp_path):
    pytest.importorskip("transformers")
    (straight := tiny_trainer(tmp_path / "run")).train()
    before = files_in("run/checkpoint-2")
    assert command("convert", "run/checkpoint-2", "small")[0] == 0
    assert command("convert", "small", "large")[0] == 0
    assert files_in("run/checkpoint-2") == before
    after, name = files_in("small"), Path("optimizer.pt")
    assert len(after.pop(name)) < 0.4 * len(before.pop(name))
    assert after == before
    attach(ours := tiny_trainer(tmp_path / "ours"))
    theirs = tiny_trainer(tmp_path / "theirs")
    start = theirs.model.lm_head.weight.detach().clone()
    for trainer, folder in [(ours, "small"), (theirs, "large")]:
        trainer.train(resume_from_checkpoint=folder)
        assert error(trainer.model.lm_head.weight, straight.model.lm_head.weight, start) < 0.02
    assert is_quantized(unwrapped(ours.optimizer), ours.model.lm_head.weight)


def test_a_lightning_file_resumes_as_the_unconverted_one_does(command):
    pytest.importorskip("lightning")
    run = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "with_lightning.py"))["train"]
    run(torch.optim.AdamW, epochs=1).save_checkpoint("in.ckpt")
    assert command("convert", "in.ckpt", "out.ckpt")[0] == 0
    assert os.path.getsize("out.ckpt") < 0.7 * os.path.getsize("in.ckpt")
    assert_identical(*(snapshot(*run(checkpoint=x).optimizers) for x in ("in.ckpt", "out.ckpt")))


def _sharded_run(kind, **options):
    model = under_fsdp(Tensors([*SHAPES, (70_000,)]))
    return model, kind(model.parameters(), **options)


def _save_torchs(folder):
    model, optimizer = _sharded_run(torch.optim.AdamW)
    step_alike(optimizer)
    saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(saved | {"epoch": 3}, checkpoint_id=folder / "in")
    torch.save(whole(saved), folder / f"whole{torch.distributed.get_rank()}")


def _load_ours(folder):
    model, ours = _sharded_run(lowbit.AdamW, bits=4)
    loaded = dict(zip(("model", "optimizer"), get_state_dict(model, ours), strict=True), epoch=0)
    if not DECOUPLES:  # the converter cannot tell it, so it is left to the optimizer that loads
        del loaded["optimizer"]["param_groups"][0]["decoupled_weight_decay"]
    dcp.load(loaded, checkpoint_id=folder / "out")
    set_state_dict(
        model, ours, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    saved = torch.load(folder / "whole0")
    assert_identical((whole(dict(model.state_dict())), loaded["epoch"]), (dict(saved["model"]), 3))
    found, expected = whole(ours.dense_state_dict()["state"]), saved["optimizer"]["state"]
    for i, state in found.items():
        assert error(state["exp_avg"], expected[f"tensors.{i}"]["exp_avg"]) < 0.2
    assert is_quantized(ours, params_of(ours)[0])
    step_alike(ours)


@ranks.on_the_cpu
def test_a_distributed_checkpoint_is_shrunk_and_loads_on_other_ranks(command, tmp_path):
    ranks.run(2, _save_torchs, tmp_path)
    before = files_in("in")
    assert command("convert", "in", "out", "--bits", 4)[0] == 0
    assert files_in("in") == before
    ranks.run(3, _load_ours, tmp_path)


def test_a_programs_saved_arguments_and_a_link_that_leads_nowhere_are_kept(command):
    train(optimizer := torch.optim.AdamW(weights((64, 128))), steps=1)
    arguments = argparse.Namespace(lr=0.1, data=Path("corpus"))
    os.mkdir("in"), os.symlink("checkpoint-9", "in/latest")
    torch.save({"optimizer": optimizer.state_dict(), "args": arguments}, "in/optimizer.bin")
    assert command("convert", "in", "out")[0] == 0
    assert torch.load("out/optimizer.bin", weights_only=False)["args"] == arguments
    assert os.readlink("out/latest") == "checkpoint-9"


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("it ran",)


def distributed(**more):
    train(optimizer := torch.optim.AdamW(weights((64, 128))), steps=1)
    dcp.save({"optimizer": optimizer.state_dict(), **more}, checkpoint_id="in/part")


@pytest.mark.parametrize(
    ("spoil", "target", "message"),
    [
        (lambda: None, "in/out", "the output is inside it"),
        (lambda: os.symlink("out", "out"), "out", "a folder is never replaced"),
        (lambda: os.mkdir("out"), "out", "a folder is never replaced"),
        (lambda: Path("in/optimizer.pt").write_text("x"), "out", "optimizer.pt': it is cut short"),
        (lambda: os.truncate("in/part/__0_0.distcp", 5000), "out", "cannot be read"),
        (lambda: os.remove("in/part/.metadata"), "out", "it holds no optimizer"),
        (lambda: Path("in/part/.metadata").write_bytes(pickle.dumps(RunsCode())), "out", "mkdir"),
        (lambda: distributed(other=RunsCode()), "out", "cannot be read"),
        (lambda: os.symlink(".", "in/loop"), "out", "loop': it is a link to a folder that holds"),
        (lambda: os.symlink("../..", "in/part/up"), "out", "up': it is a link to a folder"),
        pytest.param(lambda: os.mkfifo("in/log"), "out", "log': it is no ordinary", marks=on_posix),
        (lambda: os.rename("in/part/.metadata", "in/part/__0.metadata"), "out", "use_collectives"),
    ],
)
def test_a_bad_folder_gets_one_line_runs_no_code_and_leaves_nothing(
    spoil, target, message, command
):
    distributed()
    assert command("convert", "in", "sound")[0] == 0
    spoil()
    before, names = files_in("."), os.listdir()
    code, out, errors = command("convert", "in", target)
    assert (code, out, errors.count("\n")) == (1, "", 1)
    assert message in errors
    assert (files_in("."), os.listdir()) == (before, names)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch has no use_collectives")
def test_a_checkpoint_saved_rank_by_rank_is_copied_only_if_it_has_no_optimizer(command):
    distributed()
    dcp.save({"weight": torch.ones(3)}, checkpoint_id="in/model", use_collectives=False)
    assert command("convert", "in", "out/")[0] == 0
    assert files_in("out/model") == files_in("in/model")
    optimizer = torch.optim.AdamW(weights((64, 128)))
    dcp.save({"optimizer": optimizer.state_dict()}, checkpoint_id="in/own", use_collectives=False)
    assert "own': it was saved with use_collectives=False" in command("convert", "in", "new")[2]


@on_posix
def test_a_pipe_as_the_input_is_refused(command):
    os.mkfifo("in")
    assert "it is no ordinary file" in command("convert", "in", "out")[2]


@on_posix
def test_what_was_private_stays_private(command, request):
    umask = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(umask))
    distributed()
    torch.save(torch.optim.AdamW(weights((64, 128))).state_dict(), "in/optimizer.pt")
    Path("in/notes").touch(), Path("in/run.sh").touch()
    modes = {".": 0o750, "part": 0o700, "optimizer.pt": 0o600, "notes": 0o640, "run.sh": 0o755}
    modes |= {"part/.metadata": 0o600, "part/__0_0.distcp": 0o600}
    for name, mode in modes.items():
        Path("in", name).chmod(mode)
    assert command("convert", "in", "out")[0] == 0
    assert {name: stat.S_IMODE(Path("out", name).stat().st_mode) for name in modes} == modes
    for target, mode in [("new", 0o600), ("out/notes", 0o640)]:
        assert command("convert", "in/optimizer.pt", target)[0] == 0
        assert stat.S_IMODE(os.stat(target).st_mode) == mode


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP" if os.name == "posix" else "SIGBREAK"])
@pytest.mark.parametrize("source", ["in", "in/optimizer.pt"])
def test_a_signal_in_mid_write_leaves_nothing_and_then_takes_effect(source, name, command, request):
    distributed()
    torch.save(torch.optim.AdamW(weights((64, 128))).state_dict(), "in/optimizer.pt")
    number, send, ends = getattr(signal, name), signal.raise_signal, []
    handler = signal.signal(number, signal.SIG_DFL)
    request.addfinalizer(lambda: signal.signal(number, handler))

    def arrive(_):
        assert callable(signal.getsignal(number))  # or else it would end the tests
        send(number)

    def end(number):
        ends.append((number, signal.getsignal(number), os.listdir()))

    with mock.patch("os.fsync", arrive), mock.patch("signal.raise_signal", end):
        assert command("convert", source, "out")[0] == 128 + number
    assert ends == [(number, signal.SIG_DFL, ["in"])]


def test_numpys_generator_and_numbers_are_kept(command):
    np = pytest.importorskip("numpy")
    generator = np.random.RandomState(0)
    values = [np.float32(0.25), np.arange(6.0).reshape(2, 3).T, np.array(["a", None]), np.str_("b")]
    kept = {"rng": generator.get_state(), "values": tuple(values)}
    distributed(**kept)
    train(optimizer := torch.optim.AdamW(weights((64, 128)), lr=np.float64(0.1)), steps=1)
    torch.save({"optimizer": optimizer.state_dict(), **kept}, "in/optimizer.pt")
    assert command("convert", "in", "out")[1].count("shrunk") == 2
    from_file = torch.load("out/optimizer.pt", weights_only=False)
    assert from_file["optimizer"]["param_groups"][0]["lr"] == 0.1
    assert b"numpy_values" not in b"".join(files_in("out").values())
    dcp.load(from_folder := dict.fromkeys(kept), checkpoint_id="out/part")
    expected = generator.rand()
    for found in (from_file, from_folder):
        generator.set_state(found["rng"])
        assert (generator.rand(), repr(found["values"])) == (expected, repr(kept["values"]))
    with mock.patch.dict(sys.modules, numpy=None):
        assert "pip install numpy" in command("convert", "in/optimizer.pt", "new")[2]


def tied_in_8_bits():
    model = torch.nn.Sequential(torch.nn.Embedding(64, 128), torch.nn.Linear(128, 64)).bfloat16()
    model[1].weight = model[0].weight
    lowbit.quantize_weights(model)
    return model


@pytest.mark.parametrize("source", ["in", "in/last.ckpt"])
def test_8_bit_weights_anywhere_in_a_file_become_floats_and_stay_tied(source, command):
    model = tied_in_8_bits()
    os.mkdir("in")
    torch.save({"state_dict": model.state_dict(), "rng": torch.get_rng_state()}, "in/last.ckpt")
    code, out, _ = command("convert", source, "out", "--json")
    assert (code, json.loads(out)["decoded_weights"]) == (0, 1)
    saved = torch.load("out/last.ckpt" if source == "in" else "out")
    lowbit.dequantize_weights(model)
    assert_identical(saved, {"state_dict": model.state_dict(), "rng": torch.get_rng_state()})
    assert saved["state_dict"]["0.weight"].data_ptr() == saved["state_dict"]["1.weight"].data_ptr()


def test_with_an_option_the_weights_stay_packed(command):
    model = tied_in_8_bits()
    train(optimizer := torch.optim.AdamW(weights((64, 128))))
    torch.save([model.state_dict(), optimizer.state_dict()], "both")
    assert command("convert", "both", "out", "--bits", 4)[0] == 0
    assert_identical(torch.load("out")[0], model.state_dict())
    torch.save(model.state_dict(), "alone")
    assert "give no option" in command("convert", "alone", "out", "--bits", 4)[2]
