"""The compiled arithmetic on values per row and column, against torch's."""

from unittest import mock

import pytest
import torch

import lowbit
from lowbit.backends.cpu import small_kernel
from lowbit.engine import small_arithmetic, small_values
from lowbit.engine.small_arithmetic import Compiled, WithTorch

pytestmark = pytest.mark.usefixtures("no_kernels_kept")


@pytest.fixture
def no_kernels_kept():
    small_arithmetic._checked_kernel.cache_clear()
    yield
    small_arithmetic._checked_kernel.cache_clear()


def train(make, shapes):
    params = [torch.nn.Parameter(torch.randn(shape, device="cpu")) for shape in shapes]
    optimizer = make([{"params": params[:1], "lr": 0.02}, {"params": params[1:]}], lr=0.01)
    for _ in range(3):
        for param in params:
            param.grad = torch.randn_like(param) * torch.rand_like(param[:, :1]).round()
        optimizer.step()


def factored(groups, lr):
    return lowbit.AdamW(groups, lr, factored=True, max_grad_norm=1.0)


@pytest.mark.parametrize("make", [factored, lowbit.Adafactor, lowbit.CAME])
def test_every_step_agrees_with_torchs_operations(make, monkeypatch):
    compared = []

    def both(problem, stack, backend):
        ours = small_arithmetic.arithmetic_for(problem, stack, backend)
        assert isinstance(ours, Compiled) or not problem.results

        def compute(known, inputs):
            expected = {node: known[node] for node, _ in problem.given if node in known}
            WithTorch(problem, stack)(expected, inputs)
            ours(known, inputs)
            for node in problem.results:
                pair = torch.broadcast_tensors(known[node], expected[node])
                torch.testing.assert_close(*pair, rtol=1e-6, atol=0)
                compared.append(node)

        return compute

    monkeypatch.setattr(small_values, "arithmetic_for", both)
    train(make, [(131, 133), (131, 133), (32, 128), (1, 5000), (5000, 1)])
    assert compared


@pytest.mark.parametrize(
    "fault",
    [
        mock.patch.object(small_kernel._Writer, "_mean", return_value=small_kernel.F32(1.0)),
        mock.patch.object(small_kernel, "_Writer", side_effect=OSError),
    ],
    ids=["wrong", "broken"],
)
def test_a_faulty_kernel_is_not_used(fault):
    with fault, mock.patch.object(small_arithmetic, "Compiled", wraps=Compiled) as compiled:
        train(factored, [(64, 128)] * 2)
    assert all(call.args[1].shape != (64, 128) for call in compiled.call_args_list)
