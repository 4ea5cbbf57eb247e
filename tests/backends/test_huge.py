"""Opt-in: LOWBIT_TEST_HUGE=1 pytest tests/backends/test_huge.py. It takes 14 GB."""

import os

import pytest
import torch
from table import error

import lowbit

pytestmark = pytest.mark.skipif(not os.environ.get("LOWBIT_TEST_HUGE"), reason="takes 14 GB")

PERIOD = 1021  # a prime, so that a wrapped offset would read another gradient


@pytest.mark.parametrize("shape", [(PERIOD * 2_103_400,), (2_103_400, PERIOD)], ids=str)
def test_more_than_2_to_the_31_elements_step_to_the_last(shape):
    param = torch.nn.Parameter(torch.zeros(shape, dtype=torch.bfloat16))
    assert param.numel() > 2**31
    param.grad = torch.empty_like(param)
    small = torch.nn.Parameter(torch.zeros(PERIOD))
    ours, truth = lowbit.AdamW([param]), torch.optim.AdamW([small])
    for _ in range(2):  # the second step reads the first one's state
        small.grad = torch.randn(PERIOD).bfloat16().float()
        param.grad.view(-1, PERIOD).copy_(small.grad.bfloat16())
        ours.step(), truth.step()
    rows = param.detach().view(-1, PERIOD)
    for row in (0, 2**31 // PERIOD, 2**31 // PERIOD + 1, -1):
        assert error(rows[row], small) < 0.02
    for part in rows.split(1 << 14):
        assert (part - small.detach()).abs().max() < 1e-4  # a step is 1e-3
