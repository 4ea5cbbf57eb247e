"""A launch's `Table`, kept on the device from one launch to the next."""

from __future__ import annotations

from array import array

import torch

from lowbit.backends.jobs import Inputs
from lowbit.backends.table import Table


class DeviceTable:
    """Nothing here waits for the device.

    Attributes:
        words: the table, after `update`.
        job_of_task: for each task, which job it belongs to. A search would cost every thread more.
    """

    def __init__(self, table: Table, float_dtype: torch.dtype, device: torch.device) -> None:
        self.table, self._float_dtype, self._device = table, float_dtype, device
        self.words = self.job_of_task = torch.empty(0, device="cpu")
        self._steady_words = array("Q")  # as the device has them
        self._stream: object = None

    def update(self, inputs: Inputs) -> None:
        """Upload the changing records and the scalars, and the rest only if it has changed."""
        words, pending = self.table.filled(inputs)
        stream = None
        if self._device.type != "cpu":
            stream = torch.get_device_module(self._device).current_stream(self._device)
        # torch reuses freed memory in the order of the stream that it was taken on.
        if len(words) != len(self.words) or stream != self._stream:
            self._allocate(len(words))
            self._stream = stream
        steady = words[: self.table.first_changing]
        start = len(steady) if steady == self._steady_words else 0
        self._steady_words = array("Q")  # until the copy has been queued
        upload(words[start:], self.words[start:])
        self._steady_words = steady
        for position, value in pending.items():
            self.words.view(self._float_dtype)[position].copy_(value.reshape(()))

    @torch.inference_mode(False)  # it must stay writable outside it
    def _allocate(self, size: int) -> None:
        stops = torch.empty(len(self.table.stop_tasks), dtype=torch.int64, device=self._device)
        upload(array("Q", self.table.stop_tasks), stops)
        tasks = torch.arange(self.table.tasks, device=self._device)
        self.job_of_task = torch.searchsorted(stops, tasks, out_int32=True, right=True)
        self._steady_words = array("Q")
        self.words = torch.empty(size, dtype=torch.int64, device=self._device)


def upload(words: array[int], target: torch.Tensor) -> None:
    """From pinned memory the copy only joins the stream, and torch keeps the source alive."""
    source = torch.frombuffer(words, dtype=torch.int64)
    target.copy_(source if target.is_cpu else source.pin_memory(), non_blocking=True)
