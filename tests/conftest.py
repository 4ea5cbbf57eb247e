"""Tensors are made on LOWBIT_TEST_DEVICE, so that the same tests run on the CPU and on a GPU.

On the CPU, `backend="triton"` compiles its kernels for an NVIDIA GPU, and the `emulator` executes
them. With TRITON_INTERPRET=1, or a Triton too old for the emulator, Triton interprets them instead.
"""

import atexit
import functools
import gc
import os
import re
import sys
from importlib import import_module
from importlib.util import find_spec

import emulator
import old_torch
import pytest
import torch

from lowbit import backends
from lowbit.patching.imports import ImportWatcher

pytest.register_assert_rewrite("table", "sharded")

if (device := os.environ.get("LOWBIT_TEST_DEVICE", "cpu")) != "cpu":
    torch.set_default_device(device)
elif emulator.why_unused():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
else:  # Most tests have no use for Triton, which is slow to import.
    connect = functools.partial(import_module, "emulator.backend")
    ImportWatcher(after={"lowbit.backends.triton": connect}, if_absent={}).start()


#: LOWBIT_TEST_CPU=haswell (AVX2) or x86-64 (SSE2) holds our code generation to that processor.
if processor := os.environ.get("LOWBIT_TEST_CPU"):
    from lowbit.backends.cpu import jit

    held_back = jit.host().held_to(processor)
    jit.host = lambda: held_back


if device == "cpu" and torch.__version__ < "2.11" and find_spec("triton"):
    # An old Triton's interpreter adds up int32 in int64, and then stores eight bytes for four.
    from triton.runtime.interpreter import ReduceOps

    def sum_in_own_dtype(self, tensor):
        data = tensor.handle.data
        total = data.sum(self.axis, data.dtype, keepdims=self.keep_dims)
        return self.to_tensor(total, tensor.dtype)

    ReduceOps.sum = sum_in_own_dtype


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A processor from before F16C steps fp16 weights on the torch back end."""
    try:
        return (yield)
    except Exception as error:
        causes = getattr(error, "exceptions", [error])
        if processor == "x86-64" and all("cannot convert fp16" in str(x) for x in causes):
            pytest.skip("this processor cannot convert fp16")
        raise


def pytest_itemcollected(item):
    """Triton takes seconds for each kernel, so `make test` meets it only in tests/backends."""
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names = (getattr(x, "backend", x) for x in values)
    if item.path.parent.name != "backends" and "triton" in (x for x in names if type(x) is str):
        item.add_marker(pytest.mark.slow)


def pytest_runtest_logstart():
    """Hide from the garbage collector all that outlives a test, such as modules and kernels.

    Each full collection would otherwise take a second or two to go through them.
    """
    gc.collect()
    gc.freeze()


atexit.register(gc.unfreeze)  # Triton's bindings would report the hidden objects as leaks


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def fresh_kernels(monkeypatch):
    """The test's kernels are built and checked anew, and no other test gets them."""
    monkeypatch.setattr(backends, "_build", functools.cache(backends._build.__wrapped__))
    monkeypatch.setattr(backends, "_fallbacks", {})
    monkeypatch.setattr("lowbit.engine.plan._plans", {})


@pytest.fixture
def plant(monkeypatch):
    """Replaces a pattern in the text of every kernel that is printed from now on."""
    from lowbit.backends.triton import program

    print_kernel = program.print_kernel

    def plant(pattern, replacement):
        def print_faulty_kernel(*arguments):
            source = print_kernel(*arguments)
            return source._replace(text=re.sub(pattern, replacement, source.text))

        monkeypatch.setattr(program, "print_kernel", print_faulty_kernel)

    return plant


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(params=[False, True], ids=["denormals", "flush"])
def flush_denormal(request):
    torch.set_flush_denormal(request.param)
    yield
    torch.set_flush_denormal(False)


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    old_torch.let_fsdp2_run_on_the_cpu()
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `lowbit` in `tmp_path`, and gives its exit code, output and errors."""
    pytest.importorskip("typer")
    from lowbit.cli.main import main

    monkeypatch.chdir(tmp_path)

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["lowbit", *map(str, args)])
        with pytest.raises(SystemExit) as stop:
            main()
        return (stop.value.code, *capsys.readouterr())

    return run
