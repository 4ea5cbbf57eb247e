"""A model with 8-bit weights and stacked experts, in each form that a release saved it in.

These must always open, and are never rewritten. `PYTHONPATH=tests python
tests/checkpoint/test_frozen_int8.py` writes a set for the installed version, if there is none.
The files "record" have the values that the version held when it saved, and after one more step.
"""

import os
from importlib import metadata
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed.checkpoint as dcp
from sharded import mesh_of, spread, whole
from table import assert_identical, needs_llvm
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import lowbit
from lowbit.state.int8.tensor import is_int8

FOLDER = Path(__file__).parents[1] / "frozen"
each_release = pytest.mark.parametrize(
    "folder", sorted(FOLDER.glob("*/int8")), ids=lambda x: x.parent.name
)
pytestmark = [
    needs_llvm,
    ranks.on_the_cpu,
    pytest.mark.filterwarnings("ignore:an 8-bit weight's momentum still holds"),
]


def new_run(is_sharded=False):
    """A stack with long rows, one whose experts are a row each, and a matrix.

    The modules are torch's own, so that a pickle names no class of this file.
    """
    experts = {"long": torch.randn(2, 3, 133) * 0.02, "short": torch.randn(3, 9, 16) * 0.02}
    model = nn.Module()
    for name, values in experts.items():
        model.register_parameter(f"{name}_experts", nn.Parameter(values))
    model.layer = nn.Linear(133, 5, bias=False)
    lowbit.quantize_weights(model.bfloat16(), experts=True, min_size=0)
    if is_sharded:
        fully_shard(model, mesh=mesh_of())
    return model, lowbit.AdamW(model.parameters(), lr=3e-3, factored=True, min_size=0)


def values_of(model):
    return [x.detach().clone().float() for x in whole(list(model.parameters()))]


def step(model, optimizer, gradients):
    for param, grad in zip(model.parameters(), gradients, strict=True):
        is_sharded = isinstance(param, DTensor)
        param.grad = spread(grad, param.device_mesh, param.placements) if is_sharded else grad
    optimizer.step()
    optimizer.zero_grad()


def moments_of(optimizer):
    states = whole(list(optimizer.dense_state_dict()["state"].values()))
    return [{key: state[key] for key in ("step", "exp_avg", "exp_avg_sq")} for state in states]


def assert_goes_on_as_recorded(model, optimizer, folder):
    record = torch.load(folder / "record", weights_only=True)
    assert all(map(is_int8, model.parameters()))
    assert_identical(values_of(model), record["weights"])
    torch.testing.assert_close(moments_of(optimizer), record["moments"], rtol=1e-6, atol=0)
    step(model, optimizer, record["gradients"])
    # Rounding noise is no part of a format, so the weights agree only to about a grid step.
    columns = values_of(model), record["next weights"], record["weights"]
    for found, truth, before in zip(*columns, strict=True):
        grid_step = before.abs().max() / 100
        distance, moved = ((x - truth).square().mean().sqrt() for x in (found, before))
        assert distance < grid_step < moved / 2


@each_release
def test_the_state_dicts_resume(folder):
    (model, optimizer), saved = new_run(), torch.load(folder / "state.pt", weights_only=True)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_goes_on_as_recorded(model, optimizer, folder)


@each_release
def test_the_pickle_resumes(folder):
    model, optimizer = torch.load(folder / "run.pickle", weights_only=False)
    assert_goes_on_as_recorded(model, optimizer, folder)


def _sharded_state(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def _resume_sharded(folder):
    state = _sharded_state(*(run := new_run(is_sharded=True)))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(*run, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert_goes_on_as_recorded(*run, folder)


@each_release
@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="FSDP2 refuses 8-bit weights before")
def test_the_distributed_checkpoint_of_two_ranks_resumes_on_three(folder):
    ranks.run(3, _resume_sharded, folder / "distributed")


def _train_and_record(is_sharded, save):
    torch.manual_seed(0)
    model, optimizer = new_run(is_sharded)
    gradients = [torch.randn(x.shape, dtype=x.dtype) for x in model.parameters()]
    for _ in range(3):
        step(model, optimizer, gradients)
    save(model, optimizer)
    record = {"weights": values_of(model), "moments": moments_of(optimizer), "gradients": gradients}
    step(model, optimizer, gradients)
    return record | {"next weights": values_of(model)}


def _save_plainly(model, optimizer):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "state.pt")
    torch.save((model, optimizer), "run.pickle")


def _write_sharded(folder):
    os.chdir(folder)  # the checkpoint's metadata holds the path that it was saved under
    record = _train_and_record(
        True, lambda *run: dcp.save(_sharded_state(*run), checkpoint_id="distributed")
    )
    if torch.distributed.get_rank() == 0:
        torch.save(record, "distributed/record")


if __name__ == "__main__":
    (target := FOLDER.resolve() / f"release-{metadata.version('lowbit')}" / "int8").mkdir()
    ranks.run(2, _write_sharded, target)
    os.chdir(target)
    torch.save(_train_and_record(False, _save_plainly), "record")
