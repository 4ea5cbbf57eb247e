"""Choosing a back end. Each runs any graph, and none knows what the graph is for."""

import warnings
from functools import cache
from importlib import import_module
from typing import NamedTuple

import torch

from lowbit.backends.base import Kernel
from lowbit.backends.eager import EagerKernel
from lowbit.expr import Graph


class _Compiled(NamedTuple):
    """A back end that is imported on first use. Its module has `build(graph, device)`."""

    module: str
    device_type: str


_COMPILED = {"cpu": _Compiled("lowbit.backends.cpu", "cpu")}

BACKENDS = ("auto", *_COMPILED, "torch")

_warned_about: set[str] = set()


@cache
def kernel_for(graph: Graph, device: torch.device, backend: str) -> Kernel:
    """A named back end works or raises. "auto" takes the fastest one that works."""
    if backend == "torch":
        return EagerKernel(graph, device)
    if backend != "auto":
        return _compile(graph, device, backend)
    for name, compiled in _COMPILED.items():
        if compiled.device_type == device.type:
            try:
                return kernel_for(graph, device, name)
            except RuntimeError as error:
                if name not in _warned_about:
                    _warned_about.add(name)
                    warnings.warn(f"{error}. Using the slower 'torch' back end.", stacklevel=2)
    return kernel_for(graph, device, "torch")


def _compile(graph: Graph, device: torch.device, name: str) -> Kernel:
    try:
        kernel: Kernel = import_module(_COMPILED[name].module).build(graph, device)
    except Exception as error:  # a broken install can fail in any way at all
        cause = f"{type(error).__name__}: {error}"
        raise RuntimeError(f"lowbit's '{name}' back end is not available ({cause})") from error
    return kernel
