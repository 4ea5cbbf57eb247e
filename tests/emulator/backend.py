"""Importing this makes lowbit's Triton back end take CPU tensors, and run them in the emulator.

Each launch may then write only the tensors that its graph stores to, and read only those and the
other tensors of its jobs.
"""

from contextlib import nullcontext
from unittest import mock

from emulator import ERRORS
from emulator.driver import Driver
from emulator.memory import Range
from lowbit.backends import triton as backend
from lowbit.backends.triton.device_table import DeviceTable

DRIVER = Driver()

_update, _run = DeviceTable.update, backend.TritonKernel._run


def emulating(architecture=90, errors="seeded"):
    """Inside this `with` block, launches go to such a GPU, whose errors are named in `ERRORS`.

    A kernel that has passed its self-check is not checked again, unless the test has the fixture
    `fresh_kernels`.
    """
    return mock.patch.multiple(DRIVER, architecture=architecture, errors=ERRORS[errors])


def _update_and_note_ranges(self, inputs):
    _update(self, inputs)
    graph, jobs = self.table._graph, range(len(inputs.noise_keys))
    self.ranges = [
        Range.of(inputs.tensors[buffer.name][job], is_writable=buffer in graph.stores)
        for buffer in graph.buffers
        for job in jobs
    ]


def _run_within_ranges(self, variant, table, *arguments, **keywords):
    DRIVER.ranges = table.ranges
    try:
        return _run(self, variant, table, *arguments, **keywords)
    finally:
        DRIVER.ranges = []


DRIVER.activate()
backend.DEVICE_TYPES += ("cpu",)
backend.TritonKernel._on_device = lambda self: nullcontext()
backend.TritonKernel._run = _run_within_ranges
DeviceTable.update = _update_and_note_ranges
