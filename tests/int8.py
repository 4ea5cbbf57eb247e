"""Helpers for the tests of 8-bit weights."""

import copy
from pathlib import Path

import papers
import pytest
import torch
from torch import nn

import lowbit
from lowbit.compat.transformers import Adafactor
from lowbit.formats.int8_weight import SCALES

#: Ours, the truth, and arguments with which a step is about a twentieth of the grid's.
WITH_FEEDBACK = {
    "AdamW": (lowbit.AdamW, torch.optim.AdamW, {"lr": 5e-5, "weight_decay": 0.1}),
    "amsgrad": (lowbit.Adam, torch.optim.Adam, {"lr": 5e-5, "amsgrad": True}),
    "factored": (lowbit.AdamW, None, {"lr": 2e-5, "factored": True}),
    "AdEMAMix": (lowbit.AdEMAMix, papers.AdEMAMix, {"lr": 5e-5}),
    "SGD": (lowbit.SGD, torch.optim.SGD, {"lr": 1e-5, "momentum": 0.9}),
    "nesterov": (lowbit.SGD, torch.optim.SGD, {"lr": 1e-5, "momentum": 0.8, "nesterov": True}),
    "RMSprop": (lowbit.RMSprop, torch.optim.RMSprop, {"lr": 1e-5, "momentum": 0.9}),
    "LARS": (lowbit.LARS, papers.LARS, {"lr": 0.5}),
    "Adafactor": (Adafactor, None, {"lr": 5e-3, "beta1": 0.9, "relative_step": False}),
}

needs_grouped_experts = pytest.mark.skipif(
    torch.__version__ < "2.11",
    reason="on a CPU, transformers' grouped_mm needs torch 2.11 or later for 8-bit experts",
)
GROUPED_MM = pytest.param("grouped_mm", marks=needs_grouped_experts)


class Network(nn.Module):
    """It has a tied weight, and rows that are no multiple of a block."""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 200), nn.Linear(200, 50, bias=False)
        self.block = nn.Sequential(nn.Linear(200, 64), nn.Tanh(), nn.Linear(64, 200))
        self.head.weight = self.table.weight
        nn.init.normal_(self.table.weight, std=0.05)

    def forward(self, tokens):
        logits = self.head(self.block(self.table(tokens))).float()
        return nn.functional.cross_entropy(logits.flatten(0, -2), tokens.flatten())


def tokens(step=0):
    return torch.randint(50, (3, 7), generator=torch.Generator("cpu").manual_seed(step))


def quantized(model):
    lowbit.quantize_weights(model)
    return model


def plain_copy(model):
    lowbit.dequantize_weights(plain := copy.deepcopy(model))
    return plain


def file_behind(tensor):
    """The name of the file that is mapped there, on Linux."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(x, 16) for x in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return "".join(line.split()[5:6])
    raise AssertionError


def int8_weight(shape=(64, 300), dtype=torch.float32):
    layer = nn.Linear(*shape[::-1], bias=False, dtype=dtype)
    nn.init.normal_(layer.weight, std=0.02)
    return quantized(layer).weight


def beside_truth(case, weight, **options):
    """An fp32 copy of the weight, and a pair of optimizers: ours for the weight, and the copy's."""
    kind, true_kind, arguments = case
    plain = nn.Parameter(in_fp32(weight))
    truth = true_kind([plain], **arguments) if true_kind else kind([plain], bits=32, **arguments)
    return plain, (kind([weight], **arguments, **options), truth)


def in_fp32(weight):
    if hasattr(weight, "decoded"):
        return weight.decoded(torch.float32)
    return weight.detach().to(torch.float32, copy=True)


def grid_of(weight):
    """Each element's distance from one level to the next."""
    return (weight.parts[SCALES].float() / 127).repeat_interleave(128, 1)[:, : weight.shape[1]]


def grid_steps(weight, truth):
    """The RMS distance, in steps of the grid."""
    distance = (weight.decoded(torch.float32) - truth.detach()) / grid_of(weight)
    return distance.square().mean().sqrt().item()


def fit(model, optimizer, steps):
    for step in steps:
        model(tokens(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
