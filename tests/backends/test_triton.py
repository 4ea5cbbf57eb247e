"""The Triton back end: its launches, its compiled code, and what only a GPU can show."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from table import (
    BASIC,
    DEVICE,
    assert_identical,
    error,
    over,
    params_of,
    run_python,
    snapshot,
    through_file,
    train,
    twins,
    weights,
)

import lowbit
from lowbit.backends.base import Kernel

pytest.importorskip("triton")

from lowbit.backends import table as tables

needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs LOWBIT_TEST_DEVICE=cuda")
triton_only = {"backends": ["triton"]}


@over(**triton_only)
def test_follows_torch_and_resumes(setup):
    ours = setup.ours(weights((13, 300)), min_size=64)
    theirs, [start] = setup.torchs(twins(params_of(ours))), twins(params_of(ours))
    train(ours, theirs, steps=3)
    resumed = setup.ours(twins(params_of(ours)), min_size=64)
    resumed.load_state_dict(through_file(ours.state_dict()))
    train(ours, theirs, resumed, steps=2)
    assert_identical(snapshot(resumed), snapshot(ours))
    assert error(params_of(ours)[0], params_of(theirs)[0], start) < setup.tolerance


@over(BASIC, formats=["auto8", "fp32"], **triton_only)
@pytest.mark.parametrize("length", [8, 24, 260])
def test_wide_narrow_and_staged_launches_give_the_same_bits(setup, length, monkeypatch):
    monkeypatch.setattr(Kernel, "piece_size", 2048)
    [aligned] = weights((2500 // length, length), dtype=torch.bfloat16)
    flat = torch.ones(aligned.numel() + 2, dtype=aligned.dtype)
    odd = flat[1:-1].view(aligned.shape).copy_(aligned.detach())
    strided = aligned.detach().t().contiguous().t()
    params = [aligned, torch.nn.Parameter(odd), torch.nn.Parameter(strided)]
    optimizers = [setup.ours([param], min_size=0) for param in params]
    train(*optimizers, steps=2)
    for other in optimizers[1:]:
        assert_identical(snapshot(other), snapshot(optimizers[0]))
    assert flat[0] == flat[-1] == 1


@over(BASIC, formats=["auto8"], **triton_only)
def test_many_tensors_share_a_launch(setup):
    params = weights(*[(1 + i % 5, 128 + 100 * i) for i in range(11)])
    together = setup.ours(params, min_size=0)
    eager = replace(setup, backend="torch").ours(twins(params), min_size=0)
    train(together, eager, steps=1)
    torch.testing.assert_close(params, params_of(eager))
    with mock.patch.object(tables, "filled", wraps=tables.filled) as filled:
        together.step()
    assert [len(call.args[2].noise_keys) for call in filled.call_args_list] == [11]


def test_importing_lowbit_does_not_import_triton():
    assert "triton" not in run_python("import lowbit; print(*sys.modules)").split()


@pytest.mark.parametrize(
    ("script", "cause"),
    [("sys.modules['triton'] = None", "ModuleNotFoundError"), ("pass", "it needs a GPU")],
)
def test_a_named_backend_that_cannot_run_raises(script, cause):
    printed = run_python(
        f"""
        {script}
        try:
            step(backend="triton")
        except RuntimeError as error:
            print(error)
        """,
        TRITON_INTERPRET="0",
    )
    assert "'triton' back end is not available" in printed
    assert cause in printed


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_kernels_compile_ahead_of_time_with_wide_loads_and_no_spills(target, tmp_path):
    script = Path(__file__).parents[2] / "benchmarks" / "compiled.py"
    done = subprocess.run(
        [sys.executable, script, "--json", "--targets", target],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    kernels = {row["kernel"]: row for row in json.loads(done.stdout)}
    assert {name: row["spilled bytes"] for name, row in kernels.items()} == dict.fromkeys(
        kernels, 0
    )
    # Every byte of the weight and the gradient.
    for name, size in {"fp32": 8, "bf16": 4, "rows of 16": 8, "dynamic": 8, "SGD": 8}.items():
        assert kernels[name]["bytes in wide loads"] >= size
    assert kernels["unaligned"]["bytes in wide loads"] <= 1  # at most one, from the table
    assert kernels["fp32"]["instructions"] < 125  # the wrong order of axes takes 140


@needs_gpu
@over(formats=["auto8", "dynamic", "fp32"])
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_step_never_waits_for_the_device(setup):
    lr = torch.tensor(1e-3)
    params = weights((64, 512), (300, 16), (67, 101), (1, 7))
    params.append(torch.nn.Parameter(torch.randn(300, 70).t()))
    optimizer, plain = setup.ours(params, lr=lr), setup.ours(twins(params), lr=1e-3)
    train(optimizer, plain, steps=1)
    lr.mul_(4)
    plain.param_groups[0]["lr"] *= 4
    try:
        torch.cuda.set_sync_debug_mode("error")
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    plain.step()
    torch.testing.assert_close(params, params_of(plain))


@needs_gpu
@over(formats=["auto8"])
def test_a_step_runs_on_the_current_stream(setup):
    side, plain = setup.ours(weights((64, 512))), setup.ours(weights((64, 512)))
    [a], [b] = params_of(side), params_of(plain)
    b.data.copy_(a.data)
    train(side, plain, steps=1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a step on another stream would overtake the new gradient
        a.grad.neg_()
        side.step()
    torch.cuda.synchronize()
    b.grad.neg_()
    plain.step()
    assert_identical(a, b)


@needs_gpu
@pytest.mark.filterwarnings("ignore:.*back end is not available")  # the CPU may lack llvmlite
def test_every_gpu_and_the_cpu_in_one_optimizer():
    devices = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    start, grad = torch.randn(2, 64, 512)
    params = [torch.nn.Parameter(start.to(device, copy=True)) for device in devices]
    for param in params:
        param.grad = grad.to(param.device)
    lowbit.AdamW(params, lr=torch.tensor(0.1)).step()
    for param in params:
        torch.testing.assert_close(
            param.to(start.device), start * 0.999 - 0.1 * grad.sign(), atol=1e-3, rtol=0
        )


def test_a_step_refuses_to_be_captured(monkeypatch):
    optimizer = lowbit.AdamW(weights((16, 512)), backend="triton")
    train(optimizer, steps=1)
    before = snapshot(optimizer)
    with monkeypatch.context() as capturing:
        capturing.setattr(torch.cuda, "is_initialized", lambda: True)
        capturing.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        with pytest.raises(RuntimeError, match="outside the graph"):
            optimizer.step()
    assert_identical(snapshot(optimizer), before)
