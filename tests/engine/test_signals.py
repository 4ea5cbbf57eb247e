"""Signal handlers that raise, or save a checkpoint, while a step is running."""

import faulthandler
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch
from signalling import PreemptedError, handling, preempt, signal_at
from table import assert_identical, params_of, snapshot, train, weights

import lowbit
from lowbit.backends.signals import signals_held_back

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals"),
    # Python drops an exception that is raised while it closes a generator. The step then goes on.
    pytest.mark.filterwarnings("ignore:Exception ignored.*generator"),
]


def started(kind, steps=2):
    torch.manual_seed(0)
    optimizer = kind(weights((32, 128), (128, 32), (3, 3)))
    getattr(optimizer, "train", lambda: None)()
    train(optimizer, steps=steps)
    for param in params_of(optimizer):
        param.grad = torch.randn_like(param)
    return optimizer


def is_one_of(found, *allowed):
    for each in allowed:
        with suppress(AssertionError):
            assert_identical(found, each)
            return True
    return False


def started_state(optimizer):
    """A snapshot without the empty dicts that a first step begins with."""
    found, saved = snapshot(optimizer)
    return found, saved["param_groups"], {i: x for i, x in saved["state"].items() if x}


def assert_all_or_nothing(make, action, name, raises):
    """Wherever the signal comes, its handler sees the optimizer before the action or after it."""
    before = started_state(optimizer := make())
    action(optimizer)
    after, optimizer = started_state(optimizer), make()
    with signal_at(-1, None) as returns:
        action(optimizer)
    seen, total = [], len(returns)

    def save(number, frame):
        seen.append(started_state(optimizer))
        if raises:
            raise PreemptedError

    with handling(name, save) as number:
        for moment in {*range(0, total, total // 12 + 1), *range(total - 30, total, 3)}:
            optimizer = make()
            with suppress(PreemptedError), signal_at(moment, number):
                action(optimizer)
            assert is_one_of(seen.pop(), before, after), moment
            assert is_one_of(started_state(optimizer), after, *[before] * raises), moment


@pytest.mark.parametrize(
    ("kind", "steps", "name", "raises"),
    [
        (lowbit.AdamW, 2, "SIGTERM", True),
        (lowbit.AdamW, 2, "SIGUSR1", False),
        (lowbit.AdamW, 0, "SIGALRM", False),
        (lowbit.Muon, 2, "SIGTERM", False),  # its matrices step one after the other
        (lowbit.AdamWScheduleFree, 2, "SIGUSR2", True),  # its groups count the steps
    ],
)
def test_a_handler_sees_all_of_a_step_or_none(kind, steps, name, raises):
    assert_all_or_nothing(lambda: started(kind, steps), kind.step, name, raises)


def test_a_handler_sees_all_of_a_load_or_none():
    saved = started(lowbit.AdamW, steps=3).state_dict()
    assert_all_or_nothing(
        lambda: started(lowbit.AdamW), lambda x: x.load_state_dict(saved), "SIGTERM", False
    )


def test_a_handler_never_sees_state_that_is_being_converted_as_missing():
    optimizer, steps_seen = started(lowbit.AdamW), []
    state = optimizer.state[params_of(optimizer)[0]]

    def signal_once_it_is_empty(frame, event, _):
        if not state:
            sys.setprofile(None)
            signal.raise_signal(signal.SIGTERM)

    optimizer.param_groups[0]["bits"] = 32
    with handling("SIGTERM", lambda *_: steps_seen.append(int(state.get("step", 0)))):
        sys.setprofile(signal_once_it_is_empty)
        try:
            optimizer.step()
        finally:
            sys.setprofile(None)
    assert steps_seen == [2]


def test_every_handler_runs_in_order_at_the_end_even_if_one_raises():
    calls = []

    def receive_three():
        with signals_held_back():
            with signals_held_back():
                for name in ("SIGUSR2", "SIGTERM", "SIGUSR1"):
                    signal.raise_signal(signal.Signals[name])
            calls.append("end")

    with (
        handling("SIGUSR1", lambda number, _: calls.append(number)),
        handling("SIGUSR2", lambda number, _: calls.append(number)),
        handling("SIGTERM", preempt),
        pytest.raises(PreemptedError),
    ):
        receive_three()
    assert calls == ["end", signal.SIGUSR2, signal.SIGUSR1]


def test_a_signal_that_another_thread_receives_is_held_back_too():
    calls = []
    with handling("SIGUSR1", lambda *_: calls.append("handler")) as number:
        with ThreadPoolExecutor(1) as pool, signals_held_back():
            pool.submit(signal.raise_signal, number).result()
            calls.append("end")
        assert calls == ["end", "handler"]


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_child_that_is_forked_meanwhile_gets_its_signals():
    with handling("SIGTERM", lambda *_: os._exit(7)) as number, signals_held_back():
        if not (child := os.fork()):
            signal.raise_signal(number)
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_a_step_leaves_a_handler_that_c_code_has_put_in_front(tmp_path):
    optimizer, calls = started(lowbit.AdamW), []
    with (
        handling("SIGUSR1", lambda *_: calls.append("handler")) as number,
        (tmp_path / "stacks").open("w") as file,
    ):
        faulthandler.register(number, file, chain=True)
        try:
            optimizer.step()
            signal.raise_signal(number)
        finally:
            faulthandler.unregister(number)
    assert calls == ["handler"]
    assert "most recent call first" in (tmp_path / "stacks").read_text()
