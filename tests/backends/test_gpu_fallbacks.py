"""Which GPU kernels are compiled, and what happens where one cannot be, or is wrong."""

import subprocess
import sysconfig
from functools import partial
from unittest import mock

import pytest
import torch
from emulator import ERRORS
from table import Setup, assert_identical, needs_emulator, params_of, train, twins, weights

import lowbit
from lowbit import backends
from lowbit.backends.variants import Variant

pytestmark = [pytest.mark.slow, needs_emulator, pytest.mark.usefixtures("fresh_kernels")]


@pytest.fixture
def gpu(monkeypatch):
    """The emulator's module. "auto" takes Triton."""
    from emulator import backend

    monkeypatch.setitem(backends.COMPILED, "cpu", "triton")
    return backend


@pytest.fixture
def compiled(gpu, monkeypatch):
    """The kernels that Triton has compiled since the test began."""
    from triton import knobs

    hook = mock.Mock(return_value=None)
    monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", hook)
    return hook.call_args_list


def assert_steps_as_torch_backend(ours, steps=1):
    eager = lowbit.AdamW(twins(params_of(ours)), backend="torch")
    if ours.state:
        eager.load_state_dict(ours.state_dict())
    train(ours, eager, steps=steps)
    torch.testing.assert_close(params_of(ours), params_of(eager))


def test_a_first_step_on_a_llamas_shapes_compiles_few_kernels(compiled):
    """Its matrices, its norms' fp32 state and its weights' checksums each need one."""
    shapes = [(4, 4096), (2, 11008), (2, 14336), (4096,)]
    optimizer = lowbit.AdamW(weights(*shapes, dtype=torch.bfloat16))
    train(optimizer, steps=2)
    assert len(compiled) == 3


def with_odd_address(param):
    param.data = torch.zeros(param.numel() + 1)[1:].view_as(param).copy_(param.detach())


def test_a_later_variant_is_compiled_once_an_address_needs_it(compiled):
    optimizer = lowbit.AdamW(weights((16, 512), (16, 512)))
    assert_steps_as_torch_backend(optimizer)
    before = len(compiled)
    with_odd_address(params_of(optimizer)[1])
    assert_steps_as_torch_backend(optimizer)
    assert len(compiled) == before + 1


def test_a_later_variant_that_is_wrong_leaves_its_tensors_to_torch(gpu, plant):
    optimizer = lowbit.AdamW(weights((16, 512), (16, 512)), backend="triton")
    assert_steps_as_torch_backend(optimizer)
    plant("lanes < lengths", "lanes < lengths - 1")
    with_odd_address(params_of(optimizer)[1])
    with pytest.warns(UserWarning, match="self-check failed.*slower 'torch' back end"):
        assert_steps_as_torch_backend(optimizer)


@pytest.mark.parametrize(("length", "variant"), list(zip((256, 264, 259), Variant, strict=True)))
def test_each_variant_is_checked_before_it_sees_a_weight(length, variant, gpu, plant):
    plant(r"tl\.store\(p0, (v\d+)", r"tl.store(p0, (\1 * 1.001)")
    params = weights((32, length))
    before = twins(params)
    with (
        mock.patch.object(gpu.backend, "build", wraps=gpu.backend.build) as build,
        pytest.raises(RuntimeError, match=r"self-check failed.*'weight'"),
    ):
        train(lowbit.AdamW(params, backend="triton"), steps=1)
    assert {call.args[-1] for call in build.call_args_list} == {variant}
    assert_identical(params, before)


@pytest.mark.parametrize("errors", ERRORS)
@pytest.mark.parametrize(
    ("optimizer", "format", "options"),
    [
        ("adamw", "auto8", {"master_bits": 32}),
        ("adamw", "auto4", {}),
        ("adamw", "auto2", {}),
        ("lion", "auto8", {}),
        ("rmsprop", "auto8", {}),
    ],
)
def test_estimates_are_kept_under_any_error_that_ptx_allows(
    optimizer, format, options, errors, gpu
):
    params = weights((16, 512), dtype=torch.bfloat16)
    with (
        gpu.emulating(errors=errors),
        mock.patch.object(gpu.backend, "build", wraps=gpu.backend.build) as build,
    ):
        train(Setup(optimizer, format, "triton").ours(params, **options), steps=1)
    updates = [call.args[0] for call in build.call_args_list if "weight" in call.args[0].written]
    assert [bool(graph.estimable) for graph in updates] == [True]


#: The estimate of a root is wrong by more than its last bits, or is that of another value.
WRONG_ROOTS = [r"tl.sqrt(\1) * 1.00001", r"tl.sqrt(\1 + 0.01)"]


@pytest.mark.parametrize("root", WRONG_ROOTS)
def test_wrong_estimates_give_way_to_exact_forms_with_a_warning(root, gpu, plant):
    plant(r"tl\.sqrt\((\w+)\)", root)
    params = weights((16, 512), dtype=torch.bfloat16)
    ours = lowbit.AdamW(params, master_bits=32)
    eager = lowbit.AdamW(twins(params), master_bits=32, backend="torch")
    with pytest.warns(UserWarning, match="estimates.*Using exact ones"):
        train(ours, eager, steps=1)
    found, expected = (x.master_weight(params_of(x)[0]) for x in (ours, eager))
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-9)


def test_doctor_shows_that_estimates_were_given_up(gpu, plant):
    doctor = pytest.importorskip("lowbit.cli.doctor")
    plant(r"tl\.sqrt\((\w+)\)", WRONG_ROOTS[1])
    report = doctor._examine(torch.device("cpu"))
    assert (report["backend"], report["self_check"]) == ("triton", "passed without estimates")
    assert "Using exact ones" in report["why"]


def test_tritons_debug_mode_adds_no_assertion_to_the_noise_hash(gpu, monkeypatch):
    from emulator import driver
    from triton import knobs

    monkeypatch.setattr(knobs.runtime, "debug", True)
    with mock.patch.object(driver, "Kernel", wraps=driver.Kernel) as load:
        assert_steps_as_torch_backend(lowbit.AdamW(weights((16, 512))))
    assert load.call_count
    assert not any("assert" in call.args[0] for call in load.call_args_list)


def test_a_gpu_that_is_newer_than_triton_falls_back(gpu):
    with (
        gpu.emulating(architecture=999),
        pytest.warns(UserWarning, match="cannot compile for this GPU, sm_999.*slower 'torch'"),
    ):
        assert_steps_as_torch_backend(lowbit.AdamW(weights((16, 512))))


def test_a_new_gpu_that_triton_knows_passes_its_trial():
    from triton.backends.compiler import GPUTarget

    from lowbit.backends.triton import trial

    with mock.patch.object(trial.subprocess, "run", partial(subprocess.run, check=True)):
        assert trial.check_compiles_for(GPUTarget("cuda", 120, 32)) is None


@pytest.mark.parametrize("missing", ["gcc", "the file in $CC", "Python.h"])
def test_missing_build_tools_are_named(missing, gpu, monkeypatch, tmp_path):
    """Triton's real driver begins by building a module of C, as this one is made to."""
    from triton.runtime import build

    doctor = pytest.importorskip("lowbit.cli.doctor")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(build, "_find_compiler", build._find_compiler.__wrapped__)
    if missing == "gcc":
        monkeypatch.setenv("PATH", str(tmp_path))
    elif missing == "Python.h":
        paths = sysconfig.get_paths() | {"include": str(tmp_path)}
        monkeypatch.setattr(build.sysconfig, "get_paths", lambda **_: paths)
    else:
        monkeypatch.setenv("CC", str(tmp_path / "cc"))
    monkeypatch.setattr(
        gpu.DRIVER,
        "get_current_target",
        lambda: build.compile_module_from_src("#include <Python.h>", "never_built"),
    )
    with pytest.warns(UserWarning, match=r"needs a C compiler and Python\.h.*gcc"):
        assert_steps_as_torch_backend(lowbit.AdamW(weights((16, 512))))
    assert "needs a C compiler and Python.h" in doctor._examine(torch.device("cpu"))["why"]
