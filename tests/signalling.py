"""Real signals, at chosen moments."""

import signal
import sys
from contextlib import contextmanager

import torch


class PreemptedError(Exception):
    pass


def preempt(number, frame):
    raise PreemptedError


@contextmanager
def handling(name, handler):
    number = signal.Signals[name]
    before = signal.signal(number, handler)
    try:
        yield number
    finally:
        assert signal.signal(number, before) is handler


@contextmanager
def signal_at(moment, number):
    """A real signal, at that return from a function of lowbit's or of torch's optimizer."""
    returns = []

    def watch(frame, event, _):
        module = frame.f_globals.get("__name__", "")
        if event == "return" and module.startswith(("lowbit.", "torch.optim.")):
            returns.append(None)
            if len(returns) == moment + 1:
                sys.setprofile(None)
                signal.raise_signal(number)

    sys.setprofile(watch)
    try:
        yield returns
    finally:
        sys.setprofile(None)
        torch.set_grad_enabled(True)
