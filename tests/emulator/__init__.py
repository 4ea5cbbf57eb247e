"""A stand-in for an NVIDIA GPU, which executes in NumPy the PTX that Triton compiles.

Triton's own launch path specialises the arguments, and its own compiler writes the PTX. Global
memory is this process's memory, so a kernel works on CPU tensors through their real addresses.
It shows nothing about speed, streams, NVIDIA's driver, or the machine code that ptxas would make.

    parsing     The text of a PTX module becomes a list of instructions.
    opcodes     What each instruction does. It knows only those that our kernels use.
    floats      The arithmetic that NumPy lacks, and estimates that are as wrong as PTX allows.
    threads     The threads of a launch run in step, with an array for each register.
    memory      Every access is checked for its alignment, its bounds, and races.
    driver      Triton is given this in place of the CUDA driver.
    backend     Importing it makes `backend="triton"` run here. conftest.py does so when needed.

This module imports neither Triton nor NumPy.
"""

import os
import re
from importlib.metadata import version
from importlib.util import find_spec
from typing import NamedTuple

#: Triton's interface for drivers, and the instructions that it emits, differ in earlier versions.
_OLDEST_TRITON = (3, 9)


class Fault(Exception):
    """Something that a GPU would trap on or leave undefined, or that the emulator does not know."""


class Errors(NamedTuple):
    """How wrong estimates are, as shares of what PTX allows. A positive error is away from zero.

    With a seed, each error is multiplied by a number from -1 to 1 that is a hash of the operands.
    So the same operands always give the same result, as they do on a GPU.
    """

    of_roots: float
    of_quotients: float
    seed: int | None = None


#: In `m / sqrt(v)`, the errors of the last two add up.
ERRORS = {
    "seeded": Errors(1, 1, seed=0),
    "up": Errors(1, 1),
    "down": Errors(-1, -1),
    "roots-up-quotients-down": Errors(1, -1),
    "roots-down-quotients-up": Errors(-1, 1),
}


def why_unused():
    """The reason why this process does not run Triton's kernels in the emulator, or else None."""
    if os.environ.get("LOWBIT_TEST_DEVICE", "cpu") != "cpu":
        return "the tests run on a real device"
    if not find_spec("triton"):
        return "Triton is not installed"
    if _triton_version() < _OLDEST_TRITON:
        return "the emulator needs Triton {}.{} or later".format(*_OLDEST_TRITON)
    if os.environ.get("TRITON_INTERPRET") == "1":
        return "TRITON_INTERPRET=1 is set"
    return None


def _triton_version():
    """A build that is distributed under another name is not NVIDIA's, and counts as too old."""
    try:
        return tuple(map(int, re.findall(r"\d+", version("triton"))[:2]))
    except ImportError:
        return (0, 0)
