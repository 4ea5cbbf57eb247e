"""The back ends agree, and fail in a way that users can act on."""

import math
import os
import subprocess
import sys
import textwrap
from dataclasses import replace

import pytest
import torch
from table import (
    BACKENDS,
    QUANTIZED,
    assert_identical,
    over,
    params_of,
    snapshot,
    train,
    twins,
    weights,
)

import lowbit
from lowbit.backends.cpu import threads

SHAPES = [(16, 512), (301, 16), (67, 101), (3, 2049), (9, 7, 5, 3), (500, 1), (4099,), (5,)]


def assert_within_a_level(ours, theirs):
    """Codes, scales and bounds each differ by at most one step, and very few of them at all."""
    assert ours.keys() == theirs.keys()
    for key, a in ours.items():
        b = theirs[key]
        if ":" not in key:
            torch.testing.assert_close(a, b, rtol=1e-5, atol=1e-6, equal_nan=True)
        elif key.endswith(":codes"):
            slot = key.removesuffix("codes")
            same_grid = torch.ones(a.shape, dtype=torch.bool)
            for part in ours:
                if part.startswith(slot) and ours[part].dtype != torch.float32 and part != key:
                    block_size = int(key.split(":")[2])
                    same = (ours[part] == theirs[part]).repeat_interleave(block_size, -1)
                    same_grid &= same[..., : a.shape[-1]]
            assert same_grid.float().mean() > 0.9
            assert ((a.int() - b.int() + 1) % 65536)[same_grid].max() <= 2
        elif a.is_floating_point():
            torch.testing.assert_close(a, b, rtol=1e-5 if a.itemsize == 4 else 2**-7, atol=0)


@over(backends=[name for name in BACKENDS if name != "torch"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_one_step_from_the_same_state_agrees_with_the_torch_backend(setup, dtype):
    options = {"min_size": 64, "weight_decay": 0.1}
    compiled = setup.ours(weights(*SHAPES, dtype=dtype), **options)
    train(compiled, steps=3)
    eager = replace(setup, backend="torch").ours(twins(params_of(compiled)), **options)
    eager.load_state_dict(compiled.state_dict())
    train(compiled, eager, steps=1)
    dense = [optimizer.dense_state_dict()["state"] for optimizer in (compiled, eager)]
    for i, (a, b) in enumerate(zip(params_of(compiled), params_of(eager), strict=True)):
        ulp = torch.finfo(dtype).eps
        torch.testing.assert_close(a, b, rtol=2 * ulp, atol=1e-7)
        assert_within_a_level(compiled.state[a], eager.state[b])
        for key, values in dense[0][i].items():  # also where a grid did move
            assert (values - dense[1][i][key]).abs().max() <= 0.15 * values.abs().max()


@over(formats=QUANTIZED, backends=[name for name in BACKENDS if name != "torch"])
def test_agreement_around_broken_gradients(setup):
    compiled = setup.ours(weights((67, 101)))
    eager = replace(setup, backend="torch").ours(twins(params_of(compiled)))
    [a], [b] = params_of(compiled), params_of(eager)
    a.grad = b.grad = torch.randn(67, 101)
    a.grad[:4, 100] = torch.tensor([math.nan, math.inf, -math.inf, 1e21])
    a.grad[5], a.grad[6] = math.nan, 0
    compiled.step()
    eager.step()
    torch.testing.assert_close(a, b, equal_nan=True)
    for state in (compiled.state[a], eager.state[b]):
        for key in [key for key in state if "ratio" in key and key.endswith("codes")]:
            state[key][~a.isfinite()] = 0  # these are arbitrary
    assert_within_a_level(compiled.state[a], eager.state[b])


@over(formats=["auto8", "dynamic2048sr", "fp32"])
@pytest.mark.parametrize("pool", ["torch", "python"])
def test_threads_do_not_change_results(setup, pool, set_threads, monkeypatch, flush_denormal):
    if pool == "python":
        monkeypatch.setattr(threads, "_torch_parallel_for", lambda: None)
    start, results = weights((700, 301), (5,), (300, 512), dtype=torch.bfloat16), []
    for count in (1, 3):
        set_threads(count)
        torch.manual_seed(1)
        optimizer = setup.ours(twins(start))
        train(optimizer, steps=1)
        if setup.backend != "torch":  # torch's own threads do not share flush-to-zero
            for param in params_of(optimizer):
                param.grad *= 1e-20
            optimizer.state.clear()
        optimizer.step()
        results.append(snapshot(optimizer))
    assert_identical(*results)


def test_torchs_own_threads_are_found():
    assert threads._torch_parallel_for() is not None or torch.__version__ < "2.10"


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "register"),
    [
        ("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f,+avx2", "%zmm"),
        ("x86_64-pc-windows-msvc", "haswell", "+avx2", "%ymm"),
        ("aarch64-unknown-linux-gnu", "generic", "+neon", ".4s"),
    ],
)
def test_the_kernel_compiles_to_full_vectors_elsewhere(triple, cpu, features, register):
    from llvmlite import binding

    from lowbit.backends.cpu import jit, tasks

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    optimizer = lowbit.AdamW(weights((16, 512)), backend="torch")
    train(optimizer, steps=1)
    [kernel] = optimizer._prepare(list(optimizer._numbered()))[0]
    target = jit.Target(triple, cpu, features)
    module, machine = jit.optimise(tasks.write_module(kernel.graph, target), target)
    roots = [line for line in machine.emit_assembly(module).splitlines() if "sqrt" in line]
    assert roots
    assert all(register in line for line in roots)


def run_python(script, **environment):
    prelude = """
        import sys, warnings, torch
        def step(**options):
            import lowbit
            params = [torch.nn.Parameter(torch.zeros(s)) for s in [(600, 512), (3,)]]
            for param in params:
                param.grad = torch.ones_like(param)
            lowbit.AdamW(params, **options).step()
            assert all(abs(param + 1e-3).max() < 1e-5 for param in params)
    """
    command = [sys.executable, "-c", textwrap.dedent(prelude) + textwrap.dedent(script)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=120, env=os.environ | environment
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "sabotage",
    [
        "sys.modules['llvmlite'] = None",
        "import llvmlite.binding; llvmlite.binding.create_mcjit_compiler = None",
    ],
)
def test_without_llvmlite_auto_warns_once_and_cpu_raises(sabotage):
    printed = run_python(f"""
        {sabotage}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            step()
            step(bits=16)
        print([str(warning.message) for warning in caught])
        try:
            step(backend="cpu")
        except RuntimeError as error:
            print("raised", error)
    """)
    assert printed.count("Using the slower 'torch' back end") == 1
    assert "raised lowbit's 'cpu' back end is not available" in printed


def test_needs_no_compiler_no_home_and_no_command_line_packages(tmp_path):
    script = "step(backend='cpu'); print(*sys.modules)"
    modules = run_python(script, PATH="", HOME=str(tmp_path / "absent")).split()
    assert "llvmlite" in modules
    assert not {"typer", "matplotlib"} & set(modules)
    assert not (tmp_path / "absent").exists()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_step():
    printed = run_python("""
        import lowbit, os, signal
        param = torch.nn.Parameter(torch.zeros(600, 512))
        param.grad = torch.ones_like(param)
        optimizer = lowbit.AdamW([param])
        optimizer.step()
        if os.fork() == 0:
            signal.alarm(30)
            optimizer.step()
            os._exit(0 if abs(param[-1, -1].item() + 2e-3) < 1e-4 else 1)
        print(os.wait()[1])
    """)
    assert printed.strip() == "0"


def test_other_devices_take_the_torch_backend():
    param = torch.nn.Parameter(torch.empty(16, 500, device="meta"))
    param.grad = torch.empty_like(param)
    optimizer = lowbit.AdamW([param], lr=1e-3)
    optimizer.param_groups[0]["lr"] = torch.tensor(1e-3, device="meta")  # it cannot be read back
    optimizer.step()
    assert optimizer.state[param]["exp_avg:ratio8:128:codes"].is_meta
    with pytest.raises(RuntimeError, match="runs on the CPU, and this tensor is on meta"):
        lowbit.AdamW([param], backend="cpu").step()
