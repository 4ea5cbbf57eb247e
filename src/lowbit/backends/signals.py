"""Keep Python's signal handlers from running while an optimizer is half changed.

A handler runs on the main thread, between any two instructions. It may raise, as Ctrl-C's does,
or save a checkpoint. Blocking the signal would not stop it, since any other thread can receive
one. So each handler is replaced, for a moment, by one that only takes a note.
"""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import compress
from signal import valid_signals
from types import FrameType
from typing import Any, TypeAlias

# The public functions try to make an enum of every handler, at many times the cost of the call.
try:
    from _signal import getsignal, signal  # type: ignore[import-not-found]
except ImportError:
    from signal import getsignal, signal

_Handler: TypeAlias = Callable[[int, FrameType | None], Any]

_NUMBERS = sorted(map(int, valid_signals()))
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else None
_SavedAction = ctypes.c_int64 * 32  # room for any system's `struct sigaction`

#: The process that is holding signals back. A child that is forked meanwhile is not.
_holder: int | None = None


@contextmanager
def signals_held_back() -> Iterator[None]:
    """The handlers of signals that arrive inside the outermost such block run at its end."""
    global _holder
    process = os.getpid()
    if _holder == process or threading.current_thread() is not threading.main_thread():
        yield
        return
    handled = compress(_NUMBERS, map(callable, map(getsignal, _NUMBERS)))
    handlers: dict[int, _Handler] = {number: getsignal(number) for number in handled}
    arrived: dict[int, FrameType | None] = {}
    has_ended = False

    def note(number: int, frame: FrameType | None) -> None:
        # It stays installed in a child, or if one handler raises before all are back in place.
        if has_ended or os.getpid() != process:
            handlers[number](number, frame)
        else:
            arrived.setdefault(number, frame)

    try:
        for number in handlers:
            _install(number, note)
        _holder = process
        yield
    finally:
        _holder = None
        try:
            for number, handler in handlers.items():
                if getsignal(number) is note:
                    _install(number, handler)
        finally:
            has_ended = True
            if arrived:
                with ExitStack() as calls:  # each runs, even if an earlier one raises
                    for number in [*reversed(arrived)]:
                        calls.callback(handlers[number], number, arrived.pop(number))


def _install(number: int, handler: _Handler) -> None:
    """Change only Python's handler.

    `signal` alone would also undo `siginterrupt`, and drop a handler that C code such as
    `faulthandler` has put in front of Python's.
    """
    if _sigaction is None:
        signal(number, handler)
        return
    _sigaction(number, None, action := _SavedAction())
    try:
        signal(number, handler)
    finally:
        _sigaction(number, action, None)
