"""torch.distributed.checkpoint, across world sizes. Each `_function` runs on every rank."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed.checkpoint as dcp
from sharded import Tensors, assert_same_run, mesh_of, spread, step_alike, under_fsdp, whole
from table import HANG_SECONDS, assert_identical, error, params_of, snapshot
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.tensor import Shard

import lowbit

pytestmark = [pytest.mark.slow, ranks.on_the_cpu]

RUNS = {
    "adamw": (torch.float32, lowbit.AdamW, {}),
    "4-bit": (torch.bfloat16, lowbit.AdamW, {"bits": 4, "master_bits": 24}),
    "sgd": (torch.float32, lowbit.SGD, {"momentum": 0.9}),
}


def state_of(model, optimizer, **options):
    return dict(
        zip(
            ("model", "optimizer"),
            get_state_dict(model, optimizer, options=StateDictOptions(**options)),
            strict=True,
        )
    )


def restore(model, optimizer, state, **options):
    set_model_state_dict(model, state["model"], options=StateDictOptions(**options))
    set_optimizer_state_dict(
        model, optimizer, state["optimizer"], options=StateDictOptions(**options)
    )


def _save_or_resume(folder, saving):
    for flat in (False, True):
        for name, (dtype, kind, options) in RUNS.items():
            torch.manual_seed(0)
            single = Tensors(dtype=dtype)
            model, path = under_fsdp(single), folder / f"{name}-{flat}"
            ours, theirs = (kind(m.parameters(), **options) for m in (model, single))
            step_alike(theirs, *[ours] * saving)
            state = state_of(model, ours, flatten_optimizer_state_dict=flat)
            if saving:
                dcp.save(state, checkpoint_id=path)
                continue
            dcp.load(state, checkpoint_id=path)
            restore(model, ours, state, flatten_optimizer_state_dict=flat)
            step_alike(ours, theirs)
            assert_same_run(ours, theirs)


def test_a_run_resumes_to_the_bit_on_other_world_sizes(tmp_path):
    ranks.run(2, _save_or_resume, tmp_path, True)
    for world_size in (1, 3):
        ranks.run(world_size, _save_or_resume, tmp_path, False)
    model = Tensors()  # and in a process with no ranks at all
    optimizer = lowbit.AdamW(model.parameters())
    state = state_of(model, optimizer)
    with pytest.warns(UserWarning, match="single process"):
        dcp.load(state, checkpoint_id=tmp_path / "adamw-False")
    restore(model, optimizer, state)
    torch.manual_seed(0)
    step_alike(truth := lowbit.AdamW(Tensors().parameters()))
    assert_identical(snapshot(optimizer), snapshot(truth))


def _full_state():
    single = Tensors()
    model = under_fsdp(single)
    ours, theirs = (lowbit.AdamW(m.parameters()) for m in (model, single))
    step_alike(ours, theirs)
    full = state_of(model, ours, full_state_dict=True)
    assert_identical(full, state_of(single, theirs))
    on_first = state_of(model, ours, full_state_dict=True, cpu_offload=True)
    for state, broadcast in ((full, False), (on_first, True)):
        fresh = under_fsdp(Tensors())
        resumed = lowbit.AdamW(fresh.parameters())
        restore(fresh, resumed, state, full_state_dict=True, broadcast_from_rank0=broadcast)
        assert_same_run(resumed, theirs)
    for state in (theirs.state_dict(), ours.state_dict()):  # whole tensors, and DTensors
        resumed = lowbit.AdamW(model.parameters())
        resumed.load_state_dict(state)
        assert_same_run(resumed, theirs)


def test_full_state_dicts_go_both_ways():
    ranks.run(3, _full_state)


def _long_vector():
    single = Tensors([(70001,)])
    ours, theirs = (lowbit.AdamW(m.parameters()) for m in (under_fsdp(single), single))
    step_alike(ours, theirs)
    assert "exp_avg" not in theirs.state_dict()["state"][0]
    ours.load_state_dict(theirs.state_dict())
    assert_identical(
        whole(ours.state_dict()["state"][0]["exp_avg"]),
        theirs.dense_state_dict()["state"][0]["exp_avg"],
    )


def test_a_long_vector_keeps_fp32_when_sharded_and_loading_converts_it():
    ranks.run(2, _long_vector)


def _with_torch(folder, saving):
    single = Tensors()
    model, start = under_fsdp(single), [p.detach().clone() for p in single.parameters()]
    truth = torch.optim.AdamW(single.parameters())
    if saving:
        step_alike(optimizer := torch.optim.AdamW(model.parameters()))
        dcp.save(state_of(model, optimizer), checkpoint_id=folder)
        return
    step_alike(truth)
    ours = lowbit.AdamW(model.parameters(), bits=32)
    state = state_of(model, ours)
    dcp.load(state, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    restore(model, ours, state)
    ours.param_groups[0]["bits"] = 8
    step_alike(ours, truth)
    assert "exp_avg" not in ours.state[params_of(ours)[0]]

    other = under_fsdp(single)
    with pytest.raises(ValueError, match=r"two formats are mixed.*bits=32"):
        restore(
            other, lowbit.AdamW(other.parameters()), state_of(single, truth), full_state_dict=True
        )

    back = torch.optim.AdamW(model.parameters())
    back.load_state_dict(ours.dense_state_dict())
    step_alike(back, truth)
    ours.load_state_dict(back.state_dict())
    step_alike(ours, truth)
    assert ours.state[params_of(ours)[0]]["step"] == 12
    for found, expected, first in zip(whole(params_of(ours)), params_of(truth), start, strict=True):
        assert error(found, expected, first) < 0.02


def test_a_run_comes_from_torchs_sharded_checkpoint_and_goes_back(tmp_path):
    ranks.run(2, _with_torch, tmp_path, True)
    ranks.run(3, _with_torch, tmp_path, False)


def _sharded_otherwise():
    values = torch.zeros(32, 256)
    rows, columns = (
        lowbit.AdamW([torch.nn.Parameter(spread(values, mesh_of(), [Shard(d)]))]) for d in (0, 1)
    )
    step_alike(rows, columns)
    for optimizer in (columns, lowbit.AdamW([torch.nn.Parameter(values)])):
        before = whole(snapshot(optimizer))
        with pytest.raises(ValueError, match="not sharded as the parameter is"):
            optimizer.load_state_dict(rows.state_dict())
        assert_identical(whole(snapshot(optimizer)), before)


def test_state_that_is_sharded_otherwise_is_refused():
    ranks.run(2, _sharded_otherwise)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="by itself, FSDP2 on a CPU needs torch 2.10")
def test_the_example_resumes_under_torchrun(tmp_path):
    def launch(count):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        flags = [f"--nproc-per-node={count}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        example = Path(__file__).parents[2] / "examples" / "fsdp.py"
        command = [sys.executable, "-m", "torch.distributed.run", *flags, example, tmp_path]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": ranks.LOOPBACK}
        done = subprocess.run(
            command, capture_output=True, text=True, env=environment, timeout=HANG_SECONDS
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    first, second = launch(2), launch(1)
    assert (first[1], second[1]) == ("20", "40")
    assert float(second[-1]) < 0.8 * float(first[-1])
