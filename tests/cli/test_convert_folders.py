"""`lowbit convert` on what trainers and distributed runs really write, and between widths."""

import argparse
import os
import pickle
import runpy
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed.checkpoint as dcp
from sharded import SHAPES, Tensors, step_alike, under_fsdp, whole
from table import (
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
from lowbit.engine.frameworks import unwrapped
from lowbit.integrations.transformers import attach
from lowbit.state.options import pin

pytestmark = [needs_llvm, pytest.mark.filterwarnings("ignore::UserWarning:(lightning|torch)")]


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
