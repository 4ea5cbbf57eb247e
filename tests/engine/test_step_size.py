"""How much of the package a reader must know to follow a steady step."""

import sys
from pathlib import Path

import torch

import lowbit

ROOT = Path(lowbit.__file__).parent


def test_a_steady_adamw_step_runs_code_from_at_most_20_files():
    params = [torch.nn.Parameter(torch.randn(64, 128)) for _ in range(5)]
    optimizer = lowbit.AdamW(params)
    for param in params:
        param.grad = torch.randn_like(param)
    for _ in range(4):
        optimizer.step()
    called, before = set(), sys.getprofile()
    sys.setprofile(lambda frame, event, _: event == "call" and called.add(frame.f_code.co_filename))
    try:
        optimizer.step()
    finally:
        sys.setprofile(before)
    ours = sorted(x.relative_to(ROOT).as_posix() for x in map(Path, called) if ROOT in x.parents)
    assert "optim/adam.py" in ours
    assert len(ours) <= 20, ours
