"""Keep a failed allocation from leaving a tensor half stepped."""

import gc
from collections.abc import Callable, Iterable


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
