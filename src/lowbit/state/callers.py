"""Telling which framework is calling, for those that leave no other mark."""

import sys
from types import FrameType


def is_called_from(modules: tuple[str, ...]) -> bool:
    """Is code of a module whose name starts with one of these on the stack?"""
    frame: FrameType | None = sys._getframe()
    while frame and not str(frame.f_globals.get("__name__")).startswith(modules):
        frame = frame.f_back
    return frame is not None
