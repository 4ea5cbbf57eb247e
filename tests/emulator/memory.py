"""Memory that checks each access, and finds the races between threads after a launch."""

import ctypes
from typing import NamedTuple

import numpy as np

from emulator import Fault

WARP = 32
#: Registers and scratch memory hold this until something writes them.
POISON = 0xA5A5A5A5A5A5A5A5
#: The address at which a kernel sees its shared memory, and its stack. A null pointer is outside.
SCRATCH_BASE = 1024

_READ = -1  # in the log, in place of a byte that was written


class Range(NamedTuple):
    start: int
    stop: int
    is_writable: bool

    @staticmethod
    def of(tensor, is_writable):
        """The addresses of a contiguous tensor."""
        return Range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes, is_writable)


class Accessors(NamedTuple):
    """The threads that make one access, and how often they have waited for others before it."""

    threads: np.ndarray  # their numbers, counted through all the blocks
    block_barriers: int
    warp_barriers: int


class Memory:
    """Some ranges of this process's addresses, with a log of who has used their bytes."""

    def __init__(self, name, ranges):
        self._name, self._log = name, []
        merged = np.array(_merged(ranges) or [Range(0, 0, False)], np.int64)
        self._starts, self._stops, self._is_writable = merged.T
        self._first = int(self._starts[0])
        span = ctypes.c_uint8 * (int(self._stops[-1]) - self._first)
        self._bytes = np.frombuffer(span.from_address(self._first), np.uint8)

    def access(self, accessors, addresses, size, written=None):
        """Return `size` bytes from each address, after storing the `written` ones there."""
        if (misaligned := addresses % size != 0).any():
            address = addresses[misaligned][0]
            raise Fault(f"misaligned {size}-byte access to {self._name} memory at {address:#x}")
        ranges = np.searchsorted(self._starts, addresses, "right") - 1
        if (outside := (ranges < 0) | (addresses + size > self._stops[ranges])).any():
            address = addresses[outside][0]
            raise Fault(f"{size}-byte access outside {self._name} memory at {address:#x}")
        can_race = self._is_writable[ranges] != 0
        places = addresses[:, None] + (np.arange(size) - self._first)
        if written is not None:
            if not can_race.all():
                raise Fault("write to a tensor that is only to be read")
            self._bytes[places] = written
        if can_race.any():
            entries = np.empty((5, *places.shape), np.int64)
            entries[0], entries[1] = places, _READ if written is None else written
            entries[2] = accessors.threads[:, None]
            entries[3], entries[4] = accessors.block_barriers, accessors.warp_barriers
            self._log.append((entries if can_race.all() else entries[:, can_race]).reshape(5, -1))
        return self._bytes[places]

    def check_races(self, block_size):
        """Raise if two threads used a byte, one of them writing, with no barrier between them.

        No barrier orders different blocks. Threads may write the same value to the same byte, as
        they do in Triton's replicated layouts.
        """
        if not self._log:
            return
        log = np.concatenate(self._log, 1)
        places, values, threads, block_barriers, warp_barriers = log.take(
            np.argsort(log[0], kind="stable"), 1
        )
        # A period is a run of accesses to one byte, which each further kind of barrier cuts up.
        starts_period = np.zeros(len(places) - 1, bool)
        value_changes = _changes(values)
        for who, clock, team_size in [
            ("blocks", places, block_size),
            ("warps", block_barriers, WARP),
            ("lanes", warp_barriers, 1),
        ]:
            starts_period |= _changes(clock)
            periods, within = np.cumsum(starts_period), ~starts_period
            with_many_teams = periods[within & _changes(threads // team_size)]
            if np.isin(with_many_teams, periods[within & value_changes], kind="table").any():
                raise Fault(f"{who} race for {self._name} memory")


class Scratch(Memory):
    """Memory of which each team of threads has its own: a block's shared memory, or a stack."""

    def __init__(self, name, size, team_size, thread_count):
        self._size, self._team_size, self._pitch = size, team_size, _aligned(size)
        total = thread_count // team_size * self._pitch
        self._owned = np.full(total + 16, POISON & 0xFF, np.uint8)
        start = _aligned(self._owned.ctypes.data)
        super().__init__(name, [Range(start, start + total, True)])

    def access(self, accessors, addresses, size, written=None):
        offsets = addresses - SCRATCH_BASE
        if ((offsets < 0) | (offsets + size > self._size)).any():
            raise Fault(f"{size}-byte access outside {self._name} memory")
        own_starts = self._first + accessors.threads // self._team_size * self._pitch
        return super().access(accessors, own_starts + offsets, size, written)


def _merged(ranges):
    """The ranges in order, with those that overlap made one."""
    merged = []
    for new in sorted(x for x in ranges if x.stop > x.start):
        if merged and new.start < merged[-1].stop:
            old = merged.pop()
            new = Range(old.start, max(old.stop, new.stop), old.is_writable or new.is_writable)
        merged.append(new)
    return merged


def _changes(values):
    return values[1:] != values[:-1]


def _aligned(number):
    return -(-number // 16) * 16
