"""Timing optimizers' steps on made-up tensors, for the commands and the benchmarks."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch

from lowbit.optim.adam import AdamW

Shape: TypeAlias = tuple[int, ...]


def gpt2_shapes(width: int, layers: int) -> list[Shape]:
    matrices = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    layer = [*matrices, *[(out,) for _, out in matrices], *[(width,)] * 4]
    return [(50257, width), (1024, width), *layer * layers, (width,), (width,)]


GPT2_SMALL = gpt2_shapes(768, 12)
LORA: list[Shape] = [(16, 2048), (2048, 16)] * 112


def parameters(
    shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device
) -> list[torch.nn.Parameter]:
    """Random ones, with gradients."""
    params = [torch.nn.Parameter(torch.randn(s, dtype=dtype, device=device)) for s in shapes]
    for param in params:
        param.grad = torch.randn_like(param).mul_(1e-3)
    return params


def seconds(work: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """Wall time per call. Repeats let a GPU's work overlap the host's, as it does in training."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize()
    return (time.perf_counter() - start) / repeats


class Race(NamedTuple):
    """Medians over some turns."""

    fused_seconds: float
    our_seconds: float
    speed: float  # fused torch's time over ours, within a turn


def race(shapes: Sequence[Shape], dtype: torch.dtype, device: torch.device, limit: float) -> Race:
    """Fused torch's AdamW and ours take turns on the same tensors, for about `limit` seconds."""
    params = parameters(shapes, dtype, device)
    optimizers = torch.optim.AdamW(params, fused=True), AdamW(params)
    for optimizer in optimizers * 2:  # these start the state and compile
        optimizer.step()
    repeats, end = 1 if device.type == "cpu" else 10, time.perf_counter() + limit
    turns: list[Race] = []
    while not turns or time.perf_counter() < end:
        fused, ours = (seconds(optimizer.step, device, repeats) for optimizer in optimizers)
        turns.append(Race(fused, ours, fused / ours))
    return Race(*map(statistics.median, zip(*turns, strict=True)))
