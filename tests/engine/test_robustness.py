"""Interrupts, failed allocations, threads and long runs."""

import copy
import gc
import mmap
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from signalling import handling, signal_at
from table import (
    NATIVE,
    assert_identical,
    needs_llvm,
    over,
    params_of,
    slow_after,
    snapshot,
    train,
    twins,
    weights,
)
from torch.utils._python_dispatch import TorchDispatchMode

import lowbit
from lowbit.backends.base import Kernel

pytestmark = needs_llvm

CASES = {
    "adamw": (lowbit.AdamW, {}),
    "clipped, 4-bit": (lowbit.AdamW, {"bits": 4, "max_grad_norm": 1.0}),
    "sgd on torch": (lowbit.SGD, {"momentum": 0.9, "dampening": 0.5, "backend": "torch"}),
    "one scale": (lowbit.SGD, {"momentum": 0.9, "scheme": "linear", "block_size": "tensor"}),
    "the usual step": (lowbit.AdamW, {"max_grad_norm": 1.0}),
    "lamb": (lowbit.LAMB, {}),
}


def started(case, steps):
    torch.manual_seed(0)
    params = weights((16, 300), (300, 16), (9,))
    if case != "the usual step":
        params[1].data = params[1].data.t()
    kind, options = CASES[case]
    train(optimizer := kind(params, **options), steps=steps)
    for param in params:
        param.grad = torch.randn_like(param)
    return optimizer


def each_tensor(optimizer):
    found, saved = snapshot(optimizer)
    return [(x, saved["state"].get(i, {})) for i, x in enumerate(found)]


def is_identical(a, b):
    try:
        assert_identical(a, b)
    except AssertionError:
        return False
    return True


def assert_whole_wherever_it_fails(case, steps, failing_at, errors):
    """Each tensor is as it was before the step, or as it is after a whole one."""
    optimizer = started(case, steps)
    before = each_tensor(optimizer)
    optimizer.step()
    after, optimizer = each_tensor(optimizer), started(case, steps)
    with failing_at(-1) as chances:
        optimizer.step()
    failures, total = 0, len(chances)
    for moment in {*range(0, total, total // 40 + 1), *range(max(total - 8, 0), total)}:
        optimizer = started(case, steps)
        try:
            with failing_at(moment):
                optimizer.step()
        except errors:
            failures += 1
        for found, *allowed in zip(each_tensor(optimizer), before, after, strict=True):
            assert any(is_identical(found, x) for x in allowed), moment
    assert failures


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(Kernel, "piece_size", 2500)


@contextmanager
def ctrl_c_at(moment):
    with (
        handling("SIGINT", signal.default_int_handler) as number,
        signal_at(moment, number) as seen,
    ):
        yield seen


@pytest.mark.parametrize("case", slow_after(2, CASES))
@pytest.mark.parametrize("steps", [0, 1])
# Python drops an exception that is raised while it closes a generator. The step then goes on.
@pytest.mark.filterwarnings("ignore:Exception ignored.*generator")
def test_ctrl_c_leaves_every_tensor_whole(case, steps, small_pieces):
    assert_whole_wherever_it_fails(case, steps, ctrl_c_at, KeyboardInterrupt)


class OutOfMemoryAt(TorchDispatchMode):
    def __init__(self, moment, until=None):
        super().__init__()
        self.failing, self.seen = range(moment, until or moment + 1), []

    def __enter__(self):
        super().__enter__()
        return self.seen

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(x.alias_info is None and "Tensor" in str(x.type) for x in function._schema.returns):
            self.seen.append(function)
            if len(self.seen) - 1 in self.failing:
                raise torch.OutOfMemoryError("out of memory")
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("case", slow_after(2, CASES))
@pytest.mark.parametrize("steps", [0, 1])
def test_a_failed_allocation_leaves_every_tensor_whole(case, steps, small_pieces, monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: 0)  # slow, with so many modules loaded
    assert_whole_wherever_it_fails(case, steps, OutOfMemoryAt, torch.OutOfMemoryError)


def test_memory_that_runs_out_for_good_inside_a_tensor_is_reported_as_such(small_pieces):
    optimizer = started("adamw", 1)
    params_of(optimizer)[0].grad = params_of(optimizer)[2].grad = None
    with OutOfMemoryAt(-1) as allocations:
        optimizer.step()
    with (
        OutOfMemoryAt(len(allocations) - 1, until=99),
        pytest.raises(RuntimeError, match="half stepped"),
    ):
        optimizer.step()


def test_two_threads_compile_and_step_their_own_optimizers(set_threads):
    set_threads(2)
    params = weights((600, 512), (9,))

    def run(size):
        optimizer = lowbit.Adam(twins(params), block_size=size, maximize=True, max_grad_norm=9.0)
        for step in range(30):
            for param in params_of(optimizer):
                param.grad = param.detach() + step
            optimizer.step()
        return snapshot(optimizer)

    sizes = [512, 512, 1024, 1024]  # kernels that no other test has made
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(run, sizes))
    assert_identical(together, list(map(run, sizes)))


@over(["lamb", "lars", "adamw"], ["auto8"], NATIVE)
def test_norms_do_not_depend_on_the_thread_count(setup, set_threads):
    results = []
    for count in (1, 3):
        set_threads(count)
        torch.manual_seed(0)
        train(optimizer := setup.ours(weights((1100, 4099)), max_grad_norm=1.0), steps=2)
        results.append(snapshot(optimizer))
    assert_identical(*results)


def resident_bytes():
    """This sees the memory of tensors and of LLVM too. It is zero where the system cannot tell."""
    status = Path("/proc/self/statm")
    return int(status.read_text().split()[1]) * mmap.PAGESIZE if status.exists() else 0


def test_threads_that_cannot_start_leave_the_work_to_the_caller(set_threads, monkeypatch):
    set_threads(3)
    train(first := lowbit.AdamW(weights((600, 512))), steps=1)
    second = copy.deepcopy(first)
    params_of(second)[0].grad = params_of(first)[0].grad
    first.step()
    monkeypatch.setattr("lowbit.backends.cpu.threads._torch_parallel_for", lambda: None)
    with mock.patch("threading.Thread.start", side_effect=RuntimeError("can't start new thread")):
        second.step()
    assert_identical(snapshot(second), snapshot(first))


@pytest.mark.slow
def test_100000_steps_leak_nothing():
    [param] = weights((32, 128))
    optimizer, param.grad = lowbit.AdamW([param]), torch.randn(32, 128)

    def blocks_after(steps):
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = 1e-9 * step
            optimizer.step()
        gc.collect()
        return sys.getallocatedblocks(), resident_bytes()

    early, late = blocks_after(1000), blocks_after(100_000)
    assert late[0] - early[0] < 1000
    assert late[1] - early[1] < 32 * 100_000  # less than the smallest allocation, for each step
    assert optimizer.state[param]["step"] == 101_000
