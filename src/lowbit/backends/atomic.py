"""Keep Ctrl-C and failed allocations from leaving a tensor half stepped."""

import _signal as signal  # type: ignore[import-not-found]  # `signal` takes 0.1 ms to make enums
import gc
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType


class HalfDoneError(RuntimeError):
    """Some of a tensor has been written, and the rest cannot be."""


def in_turn(actions: Iterable[Callable[[], None]]) -> None:
    """Do all the actions, or none. Each must allocate what it needs before it writes anything.

    The first one's failure is raised as it is. A later one needs no more memory than the first
    has just freed, so it is tried again.
    """
    for number, action in enumerate(actions):
        try:
            action()
            continue
        except (MemoryError, RuntimeError) as error:
            if not number or isinstance(error, HalfDoneError):
                raise
        gc.collect()
        try:
            action()
        except (MemoryError, RuntimeError) as error:
            raise HalfDoneError(
                "a tensor is half stepped, and cannot be finished; go on from a checkpoint"
            ) from error


@contextmanager
def interrupt_held_back() -> Iterator[None]:
    """A Ctrl-C takes effect at the end. Only the main thread ever gets one."""
    on_main = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGINT) if on_main else None
    if not callable(handler):
        yield
        return
    frames: list[FrameType | None] = []
    signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames[0])
