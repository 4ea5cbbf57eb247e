"""In a forked child OpenMP's threads are gone, and waiting for them would hang."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

in_child = False


def _note_fork() -> None:
    global in_child
    in_child = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@contextmanager
def serial_in_child() -> Iterator[None]:
    """Keep torch's own operations on one thread, in a forked child only."""
    threads = torch.get_num_threads()
    if in_child:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if in_child:
            torch.set_num_threads(threads)
