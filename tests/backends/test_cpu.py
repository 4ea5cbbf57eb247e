"""The cpu back end's threads, code and failures."""

import math
import os
import re
import sys
from types import SimpleNamespace

import papers
import pytest
import torch
from table import (
    ANY_SHAPE,
    HANG_SECONDS,
    Setup,
    assert_identical,
    needs_llvm,
    over,
    params_of,
    run_python,
    slow_after,
    snapshot,
    train,
    twins,
    weights,
)

import lowbit
from lowbit.engine.plan import Settings, plan_for
from lowbit.optim.adam import AdamRule
from lowbit.state.options import DEFAULTS, Precision

pytestmark = needs_llvm


@over(ANY_SHAPE, formats=["auto8", "dynamic2048sr", "fp32"])
@pytest.mark.parametrize("pool", ["torch", "python"])
def test_threads_do_not_change_results(setup, pool, set_threads, monkeypatch, flush_denormal):
    if pool == "python":
        monkeypatch.setattr("lowbit.backends.cpu.threads._torch_parallel_for", lambda: None)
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


#: Each length of row, with one of the things that a kernel has to handle.
SHORT_ROWS = [
    (1, "adamw", "auto8", torch.float32),
    (1, "adamw", "auto4", torch.bfloat16),
    (2, "sgd", "auto8", torch.float16),
    (3, "adamw", "auto4", torch.float32),
    (3, "adamw", "auto8", torch.complex64),
    (4, "rmsprop", "auto8", torch.bfloat16),
    (5, "adamw", "dynamic", torch.float32),
    (7, "lion", "affine4", torch.float32),
    (12, "adamw", "auto16", torch.float32),
    (16, "adamw", "auto4", torch.float32),
    (16, "adamw", "auto8", torch.bfloat16),
]


@pytest.mark.parametrize(("length", "name", "form", "dtype"), SHORT_ROWS, ids=str)
def test_a_kernel_for_short_rows_gives_the_bits_of_the_general_kernel(
    length, name, form, dtype, monkeypatch
):
    def run():
        torch.manual_seed(0)
        params = weights((70_001, length), (256, length), (301, length), dtype=dtype)
        train(optimizer := Setup(name, form, "cpu").ours(params, min_size=0), steps=2)
        params[2].grad[300, 0], params[2].grad[5], params[2].grad[7, -1] = math.inf, 0, 1e4
        optimizer.step()
        plan = plan_for(settings_of(optimizer), params[0], dtype)
        # A code beside an infinite gradient is arbitrary.
        results = [x.detach().nan_to_num() for x in params], snapshot(optimizer)[1]["state"][0]
        return plan.update_kernel._width, results

    own_width, found = run()
    monkeypatch.setattr("lowbit.backends._MANY_ROWS", math.inf)
    monkeypatch.setattr("lowbit.engine.plan._plans", {})
    general_width, expected = run()
    assert own_width <= 16 < general_width
    assert_identical(found, expected)


@pytest.mark.parametrize(
    "options", [{}, {"bits": 4, "master_bits": 24}, {"factored": True}], ids=str
)
def test_each_processors_width_of_loop_gives_the_same_bits(options, monkeypatch, fresh_kernels):
    def run(lanes):
        used = []

        def wide_lanes(graph, width, target):
            used.append(min(lanes, width) if graph.block_size else 16)
            return used[-1]

        monkeypatch.setattr("lowbit.backends.cpu.tiles._wide_lanes", wide_lanes)
        monkeypatch.setattr("lowbit.engine.plan._plans", {})
        lowbit.backends._build.cache_clear()
        torch.manual_seed(0)
        params = weights((70, 301), dtype=torch.bfloat16)
        train(optimizer := lowbit.AdamW(params, backend="cpu", **options), steps=3)
        assert lanes in used
        return snapshot(optimizer)

    expected = run(16)
    for lanes in (32, 64):
        assert_identical(run(lanes), expected)


def settings_of(optimizer):
    [group] = optimizer.param_groups
    return Settings(optimizer.rule(group), Precision.of(group), "cpu")


def test_norms_of_short_rows_are_torchs():
    ours, theirs = (
        make(twins(start), **options)
        for start in [weights((1001, 3))]
        for make, options in [(lowbit.LAMB, {"max_grad_norm": 1e9}), (papers.LAMB, {})]
    )
    train(ours, theirs, steps=3)
    torch.testing.assert_close(params_of(ours), params_of(theirs))
    torch.testing.assert_close(ours.grad_norm, params_of(ours)[0].grad.double().norm())


def test_torchs_own_threads_are_found():
    from lowbit.backends.cpu import threads

    assert threads._torch_parallel_for() is not None or torch.__version__ < "2.10"


@pytest.mark.parametrize(
    ("triple", "cpu", "features", "register"),
    [
        ("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f,+avx2", "%zmm"),
        ("x86_64-pc-windows-msvc", "haswell", "+avx2", "%ymm"),
        ("aarch64-unknown-linux-gnu", "generic", "+neon", ".4s"),
        ("arm64-apple-macosx", "apple-m1", "+neon", ".4s"),
    ],
)
def test_the_kernel_compiles_to_full_vectors_elsewhere(triple, cpu, features, register):
    from lowbit.backends.cpu import jit

    assembly = adams_assembly(jit.Target(triple, cpu, features))
    roots = [line for line in assembly.splitlines() if "sqrt" in line]
    assert roots
    assert all(register in line for line in roots)


@pytest.mark.parametrize(
    ("cpu", "features", "uses_sve"),
    [
        ("generic", "+neon,-sve,+sve2", False),
        ("generic", "+neon,+sve2", False),
        ("neoverse-v2", "", False),
        ("neoverse-v2", "+neon,+sve,+sve2", True),
    ],
)
def test_an_arm_host_gets_sve_only_if_it_lists_sve(cpu, features, uses_sve, monkeypatch):
    from llvmlite import binding

    from lowbit.backends.cpu import jit

    if not hasattr(jit.host, "__wrapped__"):
        pytest.skip("LOWBIT_TEST_CPU has replaced the detection of the host")
    listed = SimpleNamespace(flatten=lambda: features)
    monkeypatch.setattr(binding, "get_process_triple", lambda: "aarch64-unknown-linux-gnu")
    monkeypatch.setattr(binding, "get_host_cpu_name", lambda: cpu)
    monkeypatch.setattr(binding, "get_host_cpu_features", lambda: listed)
    sve_registers = re.findall(r"\b[zp]\d+[./]", adams_assembly(jit.host.__wrapped__()))
    assert bool(sve_registers) == uses_sve


def adams_assembly(target):
    from llvmlite import binding

    from lowbit.backends.cpu import jit, tasks

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    settings = Settings(AdamRule(), Precision.of(DEFAULTS), "torch")
    kernel = plan_for(settings, torch.empty(16, 512), torch.float32).update_kernel
    module, machine = jit.optimise(tasks.write_module(kernel.graph, target, 128), target)
    return machine.emit_assembly(module)


@pytest.mark.parametrize(
    "sabotage",
    slow_after(
        1,
        [
            "sys.modules['llvmlite'] = None",
            "import llvmlite.binding; llvmlite.binding.create_mcjit_compiler = None",
        ],
    ),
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


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's prctl")
def test_a_process_that_may_not_make_memory_executable_falls_back():
    printed = run_python("""
        import ctypes
        PR_SET_MDWE, PR_MDWE_REFUSE_EXEC_GAIN = 65, 1
        arguments = map(ctypes.c_ulong, (PR_MDWE_REFUSE_EXEC_GAIN, 0, 0, 0))
        if ctypes.CDLL(None).prctl(PR_SET_MDWE, *arguments):
            print("unsupported")
            sys.exit()
        with warnings.catch_warnings(record=True) as caught:
            step()
        print(*(warning.message for warning in caught))
    """)
    if printed.strip() == "unsupported":
        pytest.skip("Linux has PR_SET_MDWE from 6.3 on")
    assert re.search("cannot allocate executable memory.*Using the slower 'torch'", printed)


def test_needs_no_compiler_no_home_and_no_command_line_packages(tmp_path):
    script = "step(backend='cpu'); print(*sys.modules)"
    modules = run_python(script, PATH="", HOME=str(tmp_path / "absent")).split()
    assert "llvmlite" in modules
    assert not {"typer", "matplotlib"} & set(modules)
    assert not (tmp_path / "absent").exists()


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_step():
    limit = HANG_SECONDS // 3  # Both children must end before their parent is given up on.
    printed = run_python(
        f"""
        import lowbit, os, signal
        param = torch.nn.Parameter(torch.zeros(600, 512))
        param.grad = torch.ones_like(param)
        optimizer = lowbit.AdamW([param])
        optimizer.step()
        if os.fork() == 0:
            signal.alarm({limit})
            optimizer.param_groups[0]["maximize"] = True  # a new kernel, and so a self-check
            optimizer.step()
            os._exit(0 if abs(param[-1, -1].item() + 0.95e-3) < 1e-5 else 1)
        print(os.wait()[1])
        if os.fork() == 0:
            signal.alarm({limit})
            lowbit.LAMB([param], max_grad_norm=1.0).step()  # torch's own operations too
            os._exit(0)
        print(os.wait()[1])
    """,
        OMP_NUM_THREADS="2",
    )
    assert printed.split() == ["0", "0"]
