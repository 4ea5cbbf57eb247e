"""The driver through which Triton loads and launches its kernels in the emulator."""

import operator
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from emulator import ERRORS, Fault
from emulator.memory import WARP, Range
from emulator.parsing import Kernel
from emulator.threads import Launch

_MOST_THREADS_PER_BLOCK = 1024
_MOST_SHARED_BYTES = 48 * 1024


class Driver:
    """It poses as one GPU of each architecture, so Triton keeps their kernels apart.

    Attributes:
        architecture: that of the current GPU, such as 90 for sm_90.
        errors: how wrong its estimates are.
        ranges: the memory that a launch may use, besides reading its tensor arguments.
    """

    def __init__(self):
        self.architecture, self.errors, self.ranges = 90, ERRORS["seeded"], []
        self.utils = SimpleNamespace(
            load_binary=_load_binary,
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": _MOST_SHARED_BYTES},
        )

    def activate(self):
        triton.runtime.driver.set_active(self)
        triton.knobs.runtime.add_stages_inspection_hook = _stop_at_ptx

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, WARP)

    def launcher_cls(self, source, metadata):
        is_passed = [kind != "constexpr" for kind in source.signature.values()]

        def launch(x, y, z, stream, kernel, packed, launch_metadata, on_enter, on_exit, *arguments):
            if (y, z) != (1, 1):
                raise Fault("a grid of more than one dimension")
            passed = [value for value, kept in zip(arguments, is_passed, strict=True) if kept]
            ranges = [Range.of(value, False) for value in passed if torch.is_tensor(value)]
            words = list(map(_as_word, passed))
            words += [0] * (len(kernel.parameters) - len(words))  # Triton's own scratch pointers
            Launch(kernel, x, words, ranges + self.ranges, metadata.shared, self.errors).run()

        return launch


def _as_word(argument):
    return argument.data_ptr() if torch.is_tensor(argument) else operator.index(argument)


def _load_binary(name, ptx, shared_size, device):
    """Return a module, its function, its numbers of registers and spills, and its largest block."""
    return name, Kernel(ptx.decode()), 0, 0, _MOST_THREADS_PER_BLOCK


def _stop_at_ptx(backend=None, stages=None, *_):
    """Make the PTX itself the kernel's binary, which saves the time of ptxas.

    Triton also calls this with no arguments, for a key that keeps such kernels apart in its cache.
    """
    if stages is not None:
        stages["cubin"] = lambda ptx, metadata: ptx.encode()
    return "PTX in place of a cubin", "ptx"
