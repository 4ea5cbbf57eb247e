"""Choosing a back end. Each runs any graph, and none knows what the graph is for."""

import os
import subprocess
import warnings
from functools import cache
from importlib import import_module

import torch

from lowbit.backends import selfcheck
from lowbit.backends.base import ONE_VECTOR, SHORT_ROW, Kernel
from lowbit.backends.host import HostKernel
from lowbit.backends.jobs import Region
from lowbit.backends.variants import Variant, quickest_variant
from lowbit.backends.whole import torch_kernel
from lowbit.ir.expr import WHOLE_TENSOR, Graph
from lowbit.ir.layout import Layout

BACKENDS = ("auto", "cpu", "triton", "torch")
FOR_WHOLE_TENSORS = ("auto", "torch")

#: The compiled back end for each type of device. AMD's GPUs are "cuda" too. Each is a module
#: of this package with `build(graph, device, width, variant)`, imported on first use.
COMPILED = {"cpu": "cpu", "cuda": "triton", "xpu": "triton"}

#: The torch back end is the self-check's reference on the CPU, and "meta" has no values.
_UNCHECKED_DEVICES = ("cpu", "meta")

_NARROWEST = 8
_WITHOUT_BLOCKS = 128
_MANY_ROWS = 256  # fewer short ones are not worth compiling a kernel for

_TRITONS_TOOLS = (
    "Triton needs a C compiler and Python.h to launch a kernel; on Debian and Ubuntu, those are in "
    "the packages gcc, libc6-dev and python3-dev"
)

_fallbacks: dict[str, str] = {}  # the warning about each thing that has failed


class BackendError(RuntimeError):
    """A back end is missing, broken, or not for this device."""


def kernel_for(
    graph: Graph, device: torch.device, backend: str, row_length: int, rows: int = 1
) -> Kernel:
    """A named back end works or raises. "auto" takes the fastest one that works.

    The kernel runs rows of that length. Give their number too if it will run them many times.
    """
    name = COMPILED.get(device.type, "torch") if backend == "auto" else backend
    if graph.block_size == WHOLE_TENSOR:
        if backend not in FOR_WHOLE_TENSORS:
            raise BackendError(
                f"the {backend!r} back end cannot run block_size='tensor'; use backend='torch'"
            )
        name = "torch"
    width, variant = _width(graph, name, row_length, rows), Variant.UNALIGNED
    if name == "triton":
        variant = quickest_variant(graph, width, Region(Layout((rows,), (row_length,))))
    if backend == "auto":
        return _or_fallback(graph, device, name, width, variant)
    if isinstance(kernel := _build(graph, device, name, width, variant), str):
        raise BackendError(f"{kernel}. Use backend='auto', which falls back to another.")
    return kernel


def kernel_for_variant(graph: Graph, device: torch.device, width: int, variant: Variant) -> Kernel:
    """For jobs that turn out to need a later variant than a Triton kernel's own.

    That shows only at a launch, when other tensors may have stepped. So this falls back even if
    the back end was named.
    """
    return _or_fallback(graph, device, "triton", width, variant)


def fallbacks() -> list[str]:
    """The warnings that this process has given about slower kernels."""
    return list(_fallbacks.values())


def _or_fallback(
    graph: Graph, device: torch.device, name: str, width: int, variant: Variant
) -> Kernel:
    if isinstance(kernel := _build(graph, device, name, width, variant), Kernel):
        return kernel
    if name == "torch":
        _warn_once(name, f"{kernel}. Stepping on the CPU instead of {device}, which is slow.")
        return _host_kernel(graph, device)
    _warn_once(name, f"{kernel}. Using the slower 'torch' back end; see `lowbit doctor`.")
    width = graph.block_size or _WITHOUT_BLOCKS
    return _or_fallback(graph, device, "torch", width, Variant.UNALIGNED)


def _width(graph: Graph, backend: str, row_length: int, rows: int) -> int:
    """The most elements that a block can have, in the kernel that rows of this length get."""
    if graph.block_size and backend == "triton":
        # A GPU gives each block a fixed number of lanes, so short rows need narrower kernels.
        return min(graph.block_size, max(1 << (row_length - 1).bit_length(), _NARROWEST))
    is_short = 0 < row_length <= SHORT_ROW or row_length == ONE_VECTOR
    if graph.has_matrices:  # the kernels with one lane per row cannot read or sum columns
        is_short = row_length == ONE_VECTOR
    if graph.block_size and backend == "cpu" and is_short and rows >= _MANY_ROWS:
        return row_length
    return graph.block_size or _WITHOUT_BLOCKS


def _warn_once(subject: str, message: str) -> None:
    if subject not in _fallbacks:
        _fallbacks[subject] = message
        warnings.warn(message, stacklevel=4)


_host_kernel = cache(HostKernel)


@cache
def _build(
    graph: Graph, device: torch.device, name: str, width: int, variant: Variant
) -> Kernel | str:
    """A checked kernel, or why there is none. Either answer is worked out only once."""
    if name == "torch" and device.type in _UNCHECKED_DEVICES:
        return torch_kernel(graph, device)
    kernel: Kernel
    try:
        if name == "torch":
            kernel = torch_kernel(graph, device)
        else:
            kernel = import_module(f"{__name__}.{name}").build(graph, device, width, variant)
        selfcheck.check(kernel, width)
    except Exception as error:  # a broken install can fail in any way at all
        if isinstance(error, MemoryError) or "out of memory" in str(error):
            raise  # no fault of the back end, and worth another try
        # Only text is kept: the error's frames would keep the caller's tensors alive for good.
        cause, is_mismatch = _cause_of(error), isinstance(error, selfcheck.MismatchError)
    else:
        return kernel
    if name != "triton" or not graph.estimable or not is_mismatch:
        return f"lowbit's '{name}' back end is not available ({cause})"
    if isinstance(exact := _build(graph.without_estimates(), device, name, width, variant), Kernel):
        _warn_once(
            f"estimates on {device}",
            f"a lowbit kernel is wrong with the roots and quotients that {device} estimates "
            f"({cause}). Using exact ones, which are slower.",
        )
    return exact


def _cause_of(error: Exception) -> str:
    # The compiler is missing, $CC names none, or it has failed.
    command = error.cmd if isinstance(error, subprocess.CalledProcessError) else ()
    is_named = isinstance(error, FileNotFoundError) and error.filename == os.environ.get("CC", "")
    if "C compiler" in str(error) or is_named or "-shared" in command:
        return _TRITONS_TOOLS
    worded = [line.strip() for line in str(error).splitlines() if line.strip(" ^")]
    return f"{type(error).__name__}: {worded[-1] if worded else ''}"
