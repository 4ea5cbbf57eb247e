"""Backward passes that do not run to their end as usual, while parameters step in them."""

import sys
from contextlib import suppress

import pytest
import torch
from signalling import PreemptedError, handling, preempt, signal_at

import lowbit


@pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")
@pytest.mark.filterwarnings("ignore:Exception ignored.*generator")
def test_no_parameter_steps_twice_wherever_a_signal_ends_backward():
    params = [torch.zeros(shape, requires_grad=True) for shape in [(4,), (4, 4), (4,)]]
    optimizer = lowbit.SGD(params, lr=1.0, gradients="backward")

    def distances_with_signal_at(moment, number):
        starts, gradients = [x.detach().clone() for x in params], list(map(torch.ones_like, params))
        with signal_at(moment, number) as returns, suppress(PreemptedError):
            torch.autograd.backward(params, gradients)
        optimizer.step()
        moves = [(start - x).mean().item() for start, x in zip(starts, params, strict=True)]
        return moves, len(returns)

    with handling("SIGUSR1", preempt) as number:
        distances_with_signal_at(-1, None)  # the first step compiles
        moves, total = distances_with_signal_at(-1, None)
        assert moves == [1, 1, 1]
        found = {x for i in range(0, total, 3) for x in distances_with_signal_at(i, number)[0]}
    assert found == {0, 1}


def test_short_vectors_step_in_a_compiled_backward_pass_too():
    layer = torch.nn.Linear(4, 4)
    optimizer = lowbit.SGD(layer.parameters(), lr=1.0, gradients="backward")
    expected = layer.bias.detach() - 1
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda x: layer(x).sum().backward(), backend="eager")(torch.ones(4))
    torch.testing.assert_close(layer.bias, expected)
    optimizer.step()
    torch.testing.assert_close(layer.bias, expected)
