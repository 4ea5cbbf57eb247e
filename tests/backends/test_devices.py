"""Devices other than the one the tests run on. Their faults and limits are emulated on the CPU."""

import contextlib
import copy
import sys
from types import SimpleNamespace

import pytest
import torch
from table import (
    DEVICE,
    EVERY_BACKEND,
    EVERY_FORMAT,
    NATIVE,
    OPTIMIZERS,
    Setup,
    assert_identical,
    error,
    over,
    params_of,
    snapshot,
    train,
    twins,
    weights,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lowbit
from lowbit import backends
from lowbit.backends import staging
from lowbit.backends import table as tables
from lowbit.backends.eager import OPERATIONS
from lowbit.backends.jobs import Inputs, Job
from lowbit.backends.whole import torch_kernel
from lowbit.engine import plan, sums
from lowbit.engine.plan import Settings, plan_for
from lowbit.ir.expr import Buffer, Graph, load, scalar
from lowbit.ir.layout import Layout
from lowbit.state.options import Precision

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="emulates other devices on the CPU")

CPU = torch.device("cpu")
SOURCE, TARGET = Buffer("source", torch.float32), Buffer("target", torch.float32)
SCALING = Graph({TARGET: load(SOURCE) * scalar("factor")})


def scaling_job(source, target):
    return Job({"source": source, "target": target}, Layout.of(source.shape), {"factor": 3.0}, 0)


def run_of(setup, start, gradients, **options):
    optimizer = setup.ours(twins(start), **options)
    for gradient in gradients:
        params_of(optimizer)[0].grad = gradient.clone()
        optimizer.step()
    return optimizer


@over(OPTIMIZERS, ["auto8"], NATIVE)
def test_torchs_default_device_does_not_affect_a_step_on_another(setup):
    start, gradients = weights((16, 512)), torch.randn(3, 16, 512)
    torch.manual_seed(1)
    expected = run_of(setup, start, gradients, max_grad_norm=1.0)
    torch.manual_seed(1)
    with torch.device("meta"):
        found = run_of(setup, start, gradients, max_grad_norm=1.0)
    assert_identical(snapshot(found), snapshot(expected))


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_a_launch_with_a_buffer_on_another_device_raises_before_it_writes(backend):
    kernel = backends.kernel_for(SCALING, CPU, backend, 8)
    target = torch.zeros(8)
    sound = scaling_job(torch.ones(8), target)
    foreign = scaling_job(torch.ones(8, device="meta"), torch.zeros(8))
    with pytest.raises(RuntimeError, match="'source' is on meta, and its kernel needs it on cpu"):
        kernel.run([sound, foreign])
    assert not target.any()


def test_offloaded_buffers_must_be_on_the_host_and_the_others_on_the_device(monkeypatch):
    monkeypatch.setattr(staging, "Queue", lambda device: None)  # "meta" has no streams
    kernel = staging.StagedKernel(torch_kernel(SCALING, torch.device("meta")), {"source"})
    on_device = torch.ones(8, device="meta")
    with pytest.raises(RuntimeError, match="'source' is on meta, and its kernel needs it on cpu"):
        kernel.run([scaling_job(on_device, on_device)])
    with pytest.raises(RuntimeError, match="'target' is on cpu, and its kernel needs it on meta"):
        kernel.run([scaling_job(torch.ones(8), torch.ones(8))])


class SwapsScalarShifts(TorchDispatchMode):
    """As torch 2.6 does on Apple's GPUs, it computes `scalar << tensor` as `tensor << scalar`."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "shift" in function.__name__:
            value, count = (torch.as_tensor(x, dtype=torch.int32) for x in args)
            if value.dim() == 0 and count.dim() > 0:
                return function.overloadpacket(count, value)
        return function(*args, **(kwargs or {}))


@over(["adamw"], EVERY_FORMAT, ["torch"], fully=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_torch_backend_never_shifts_a_scalar_by_a_tensor(setup, dtype):
    start, gradients = weights((16, 512), dtype=dtype), torch.randn(2, 16, 512, dtype=dtype)
    torch.manual_seed(1)
    expected = run_of(setup, start, gradients)
    torch.manual_seed(1)
    with SwapsScalarShifts():
        assert (1 << torch.tensor([3], dtype=torch.int32)).item() == 6
        found = run_of(setup, start, gradients)
    assert_identical(snapshot(found), snapshot(expected))


@pytest.fixture
def emulate_device(monkeypatch, fresh_kernels):
    """Treats the CPU as a device with only the torch back end, and replaces some operations."""

    def emulate(**operations):
        def build(graph, device):
            kernel = torch_kernel(graph, device)
            kernel.operate = lambda op, args: (OPERATIONS | operations)[op](*args)
            return kernel

        monkeypatch.setattr(backends, "torch_kernel", build)
        monkeypatch.setattr(backends, "_UNCHECKED_DEVICES", ())
        monkeypatch.setitem(backends.COMPILED, "cpu", "torch")
        backends._build.cache_clear()  # of the kernels that this test has built before
        plan._plans.clear()

    return emulate


@pytest.mark.parametrize("options", [{}, {"block_size": "tensor"}], ids=["blocks", "whole"])
@pytest.mark.parametrize(
    "fault",
    [
        {"shl": lambda x, count: count << x if x.dim() == 0 else x << count},
        {"sqrt": lambda x: x.sqrt() * 1.001},
    ],
    ids=["swapped shifts", "rough roots"],
)
def test_a_device_whose_operations_are_wrong_never_steps_a_weight(fault, options, emulate_device):
    start = [*weights((16, 512)), torch.nn.Parameter(torch.randn(300, 70).t())]

    def trained(backend):
        torch.manual_seed(1)
        train(optimizer := lowbit.AdamW(twins(start), backend=backend, **options), steps=3)
        return snapshot(optimizer)

    expected = trained("torch")
    emulate_device(**fault)
    named = lowbit.AdamW(twins(start), backend="torch", **options)
    with pytest.raises(RuntimeError, match=r"'torch' back end is not available.*self-check failed"):
        train(named, steps=1)
    assert_identical(params_of(named), start)
    with pytest.warns(UserWarning, match="self-check failed.*Stepping on the CPU") as caught:
        assert_identical(trained("auto"), expected)
    assert len(caught) == 1


def off_by_a_last_bit(values):
    bits = values.view(torch.int32)
    nudged = (bits + (bits >> 3) % 3 - 1).view(torch.float32)
    return nudged.where(values.isfinite() & (values != 0), values)


@over(OPTIMIZERS, ["auto8", "auto4", "dynamic"], ["torch"])
def test_a_device_that_only_rounds_last_bits_differently_passes(setup, emulate_device):
    emulate_device(
        div=lambda a, b: off_by_a_last_bit(a / b), sqrt=lambda x: off_by_a_last_bit(x.sqrt())
    )
    start = weights((16, 512), dtype=torch.bfloat16)
    ours = setup.ours(twins(start), master_bits=32)
    theirs = setup.torchs([torch.nn.Parameter(start[0].detach().float())])
    train(ours, theirs, steps=1)
    found = ours.master_weight(params_of(ours)[0])
    assert error(found, params_of(theirs)[0], start[0].detach()) < 2 * setup.tolerance


def test_doctor_reports_a_device_whose_operations_are_wrong(emulate_device):
    doctor = pytest.importorskip("lowbit.cli.doctor")
    emulate_device()
    assert doctor._examine(CPU)["self_check"] == "passed"
    emulate_device(sqrt=torch.abs)
    report = doctor._examine(CPU)
    assert (report["backend"], report["self_check"]) == ("torch, on the CPU", "failed")


def test_the_launch_table_holds_addresses_with_bit_63_set(monkeypatch):
    job = scaling_job(torch.ones(8), torch.ones(8))
    address_of = torch.Tensor.data_ptr
    monkeypatch.setattr(torch.Tensor, "data_ptr", lambda x: address_of(x) | 0xFF << 56)
    words = tables.Table(SCALING, [job.region], 128, 1).filled(Inputs.of([job])).words
    unsigned = memoryview(words).cast("B").cast("Q")
    assert {x.data_ptr() for x in job.tensors.values()} <= set(unsigned)


class LacksFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if any(getattr(x, "dtype", None) == torch.float64 for x in tree_leaves(result)):
            raise RuntimeError(f"{function} needs float64")
        return result


@contextlib.contextmanager
def as_on_an_intel_gpu_without_float64():
    original, properties = sums.widest_float, SimpleNamespace(has_fp64=False)
    with pytest.MonkeyPatch.context() as patch, LacksFloat64():
        patch.setattr(torch.xpu, "get_device_properties", lambda device: properties)
        widest = original.__wrapped__(torch.device("xpu"))  # without its cache
        for name, module in list(sys.modules.items()):
            if name.startswith("lowbit.") and vars(module).get("widest_float") is original:
                patch.setattr(module, "widest_float", lambda device: widest)
        yield


def test_schedule_free_changes_its_mode_on_an_intel_gpu_without_float64():
    train(expected := Setup("schedule-free", "auto8", "auto").ours(weights((16, 512))))
    found = copy.deepcopy(expected)
    expected.eval()
    with as_on_an_intel_gpu_without_float64():
        found.eval()
    torch.testing.assert_close(params_of(found), params_of(expected))


@over(["adamw", "lamb"], ["auto8"], EVERY_BACKEND, fully=True)
def test_clipping_and_norms_work_on_an_intel_gpu_without_float64(setup):
    start, gradients = weights((16, 512)), torch.randn(1, 16, 512)
    expected = run_of(setup, start, gradients, max_grad_norm=1.0)  # the self-check runs here
    with as_on_an_intel_gpu_without_float64():
        found = run_of(setup, start, gradients, max_grad_norm=1.0)
    torch.testing.assert_close(found.grad_norm, gradients.norm())
    torch.testing.assert_close(params_of(found), params_of(expected))


@over(OPTIMIZERS, ["auto8"], ["torch"])
def test_a_triton_kernel_for_fp32_weights_uses_no_float64(setup):
    optimizer = setup.ours(weights((16, 512)))
    source = pytest.importorskip("lowbit.backends.triton.source")
    rule, precision = optimizer.rule(optimizer.param_groups[0]), Precision.of(optimizer.defaults)
    settings = Settings(rule, precision, "torch", clips=True)
    planned = plan_for(settings, params_of(optimizer)[0], torch.float32)
    for kernel in (planned.update_kernel, *planned.phase_kernels.values()):
        for full_blocks in (False, True):
            style = source.Style(blocks_first=True, for_nvidia=False, full_blocks=full_blocks)
            assert "float64" not in source.print_kernel(kernel.graph, 128, style).text
