"""Choosing a back end. Each runs any graph, and none knows what the graph is for."""

import warnings
from functools import cache
from importlib import import_module

import torch

from lowbit.backends import selfcheck
from lowbit.backends.base import ONE_VECTOR, SHORT_ROW, Kernel
from lowbit.backends.host import HostKernel
from lowbit.backends.whole import torch_kernel
from lowbit.ir.expr import WHOLE_TENSOR, Graph

BACKENDS = ("auto", "cpu", "triton", "torch")
FOR_WHOLE_TENSORS = ("auto", "torch")

#: The compiled back end for each type of device. AMD's GPUs are "cuda" too. Each is a module
#: of this package with `build(graph, device, width)`, and is imported on first use.
COMPILED = {"cpu": "cpu", "cuda": "triton", "xpu": "triton"}

#: The torch back end is the self-check's reference on the CPU, and "meta" has no values.
_UNCHECKED_DEVICES = ("cpu", "meta")

_NARROWEST = 8
_WITHOUT_BLOCKS = 128
_MANY_ROWS = 256  # fewer short ones are not worth compiling a kernel for

_warned_about: set[str] = set()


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
    width = _width(graph, name, row_length, rows)
    while not isinstance(kernel := _build(graph, device, name, width), Kernel):
        message = f"lowbit's '{name}' back end is not available ({kernel})"
        if backend != "auto":
            raise BackendError(f"{message}. Use backend='auto', which falls back to another.")
        if name == "torch":
            _warn_once(name, f"{message}. Stepping on the CPU instead of {device}, which is slow.")
            return _host_kernel(graph, device)
        _warn_once(name, f"{message}. Using the slower 'torch' back end; see `lowbit doctor`.")
        name, width = "torch", _width(graph, "torch", row_length, rows)
    return kernel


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


def _warn_once(backend: str, message: str) -> None:
    if backend not in _warned_about:
        _warned_about.add(backend)
        warnings.warn(message, stacklevel=3)


_host_kernel = cache(HostKernel)


@cache
def _build(graph: Graph, device: torch.device, name: str, width: int) -> Kernel | str:
    """A checked kernel, or why there is none. Either answer is worked out only once."""
    if name == "torch" and device.type in _UNCHECKED_DEVICES:
        return torch_kernel(graph, device)
    kernel: Kernel
    try:
        if name == "torch":
            kernel = torch_kernel(graph, device)
        else:
            kernel = import_module(f"{__name__}.{name}").build(graph, device, width)
        selfcheck.check(kernel, width)
    except Exception as error:  # a broken install can fail in any way at all
        if isinstance(error, MemoryError) or "out of memory" in str(error):
            raise  # no fault of the back end, and worth another try
        if graph.estimable and isinstance(error, selfcheck.MismatchError):
            # One last bit can turn a code or a sign, so estimates can fail through no fault.
            return _build(graph.without_estimates(), device, name, width)
        # Only text is kept: the error's frames would keep the caller's tensors alive for good.
        worded = [line.strip() for line in str(error).splitlines() if line.strip(" ^")]
        return f"{type(error).__name__}: {worded[-1] if worded else ''}"
    return kernel
