"""The Triton back end: its launches and its compiled code."""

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
    HANG_SECONDS,
    assert_identical,
    error,
    needs_emulator,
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

from lowbit.backends.triton import TritonKernel, device_table
from lowbit.backends.triton.source import Style, print_kernel
from lowbit.backends.variants import Variant

pytestmark = pytest.mark.slow

triton_only = {"backends": ["triton"]}


def spy_on(method):
    original = getattr(TritonKernel, method)
    return mock.patch.object(TritonKernel, method, autospec=True, side_effect=original)


@over(["adamw"], ["auto8", "auto4"], **triton_only)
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
@pytest.mark.parametrize("length", [8, 24, 256, 260])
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
    with spy_on("_run") as run:
        together.step()
    jobs = {call.args[1]: len(call.args[2].table.stop_tasks) for call in run.call_args_list}
    assert (jobs, run.call_count) == ({Variant.FULL_BLOCKS: 1, Variant.ALIGNED: 10}, 2)


def test_a_step_uploads_only_what_has_changed():
    params = weights(*[(1, 128)] * 10)
    train(optimizer := lowbit.AdamW(params, min_size=0, backend="triton"), steps=2)

    def words_uploaded():
        with mock.patch.object(device_table, "upload", wraps=device_table.upload) as upload:
            train(optimizer, reference, steps=1)
        torch.testing.assert_close(params, params_of(reference))
        [call] = upload.call_args_list
        return len(call.args[0])

    reference = lowbit.AdamW(twins(params), min_size=0, backend="torch")
    reference.load_state_dict(optimizer.state_dict())
    keys_and_gradients = 2 * len(params)
    assert keys_and_gradients < words_uploaded() < keys_and_gradients + 8
    params[3].data = params[3].data.clone()
    assert words_uploaded() > 6 * keys_and_gradients
    assert words_uploaded() < keys_and_gradients + 8


@pytest.mark.parametrize(("bits", "is_estimated"), [(32, False), (8, True)])
def test_only_quantized_state_gets_estimates(bits, is_estimated):
    with spy_on("launcher") as launcher:
        train(lowbit.AdamW(weights((16, 512)), bits=bits, backend="triton"), steps=1)
    graph = launcher.call_args.args[0].graph
    text = print_kernel(graph, 128, Style(False, for_nvidia=True, full_blocks=True)).text
    assert ("rcp.approx" in text, "tl.sqrt(" in text) == (is_estimated, is_estimated)
    assert ("div_rn" in text, "sqrt_rn" in text) == (not is_estimated, not is_estimated)


@needs_emulator
def test_tritons_interpreter_agrees_with_the_torch_backend():
    """It takes a process of its own. It runs the text that is printed for AMD and Intel."""
    chosen = (
        "half_precision and sgd-auto8 and bf16 or 2_bits and factored or broken and adamw-auto8"
    )
    tests = Path(__file__).with_name("test_agreement.py")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", tests, "-k", f"triton and ({chosen})"],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
        timeout=HANG_SECONDS,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 passed" in done.stdout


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
    """The script's exit code says whether the counts of instructions and registers are met.

    Those depend on the compiler, and the Triton of the oldest torch misses them.
    """
    is_oldest = torch.__version__ < "2.7"
    if is_oldest and target == "gfx942":
        pytest.skip("this Triton needs ROCm's own linker")
    script = Path(__file__).parents[2] / "benchmarks" / "compiled.py"
    done = subprocess.run(
        [sys.executable, script, "--json", "--targets", target],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 or (is_oldest and done.stdout), done.stderr + done.stdout
    kernels = {row["kernel"]: row for row in json.loads(done.stdout)}
    assert {name: row["spilled bytes"] for name, row in kernels.items()} == dict.fromkeys(
        kernels, 0
    )
    # Every byte of the weight and the gradient.
    for name, size in {"fp32": 8, "bf16": 4, "rows of 16": 8, "dynamic": 8, "SGD": 8}.items():
        assert kernels[name]["bytes in wide loads"] >= size
    assert kernels["unaligned"]["bytes in wide loads"] <= 1  # at most one, from the table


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
