"""The error in each weak spot of the default format, and with the remedy that the docs name.

Each figure is the relative L2 error of the movement of the elements at risk, against 32-bit
state. The weight is 16 x 512, and gradients are N(0.3, 1) before each case changes them.
"""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import report
import torch
from stress import COLUMNS, SHAPE

import lowbit

EVERY_COLUMN, LIVE_COLUMNS = COLUMNS >= 0, COLUMNS % 128 > 0
FOUR_DECADES = 10 ** (COLUMNS * 37 % 512 / -128)


def ordinary(step=0):
    return torch.randn(SHAPE) + 0.3


def one_in_each_block_stops(step):
    return ordinary() * (LIVE_COLUMNS | (step < 100))


def of_low_rank(step):
    """All rows share one direction, apart from 1% of noise."""
    return ordinary()[:1] * torch.linspace(0.5, 1.5, SHAPE[0])[:, None] + 0.01 * torch.randn(SHAPE)


def one_outlier(step):
    return ordinary() * torch.where(LIVE_COLUMNS | (step != 20), 1, 1e4)


class Spot(NamedTuple):
    optimizer: str
    arguments: dict
    remedy: dict
    gradient: Callable
    steps: int
    at_risk: torch.Tensor = EVERY_COLUMN
    #: With this, eps becomes that for the last 100 steps, and only those are measured.
    last_eps: float | None = None
    #: Is the weight added to that gradient, as the loss w**2 / 2 would?
    is_in_bowl: bool = False


SPOTS = {
    "betas=(0.99, 0.95), one gradient in each block stops": Spot(
        "Adam", {"betas": (0.99, 0.95)}, {"scheme": "dynamic"}, one_in_each_block_stops, 1000,
        LIVE_COLUMNS,
    ),
    "amsgrad, 10,000 steps over four decades": Spot(
        "Adam", {"amsgrad": True}, {"bits": 16}, lambda _: ordinary() * FOUR_DECADES, 10000
    ),
    "Lion, bits=4": Spot("Lion", {"bits": 4}, {"bits": 8}, ordinary, 1000),
    "AdEMAMix, 10,000 steps with mean zero": Spot(
        "AdEMAMix", {}, {"bits": 16}, lambda _: torch.randn(SHAPE), 10000
    ),
    "AdEMAMix, beta2 0.99, one gradient in each block stops": Spot(
        "AdEMAMix", {"betas": (0.9, 0.99, 0.9999)}, {"betas": (0.9, 0.999, 0.9999)},
        one_in_each_block_stops, 3000, LIVE_COLUMNS,
    ),
    "Lion, the smallest of four decades": Spot(
        "Lion", {}, {"bits": 16}, lambda _: ordinary() * FOUR_DECADES, 500, FOUR_DECADES < 1e-3
    ),
    "Muon, gradients near rank 1": Spot("Muon", {}, {"bits": 16}, of_low_rank, 100),
    "SGD, bits=4, beside one gradient times 1e4": Spot(
        "SGD", {"momentum": 0.9, "bits": 4}, {"bits": 8}, one_outlier, 300, LIVE_COLUMNS
    ),
    "bits=4, on a loss that is steep for lr / eps": Spot(
        "Adam", {"bits": 4, "lr": 2e-3, "eps": 1e-3}, {"rounding": "stochastic"},
        lambda _: ordinary() * 1e-6, 300, is_in_bowl=True,
    ),
    "eps=1e-19, gradients near 1e-17": Spot(
        "Adam", {"eps": 1e-19}, {"bits": 32}, lambda _: ordinary() * 1e-17, 300
    ),
    "eps falls from 1e-3 to 1e-8, gradients near 1e-7": Spot(
        "Adam", {"eps": 1e-3}, {"bits": 32}, lambda _: ordinary() * 1e-7, 2100, last_eps=1e-8
    ),
}  # fmt: skip


def movement(spot, arguments):
    torch.manual_seed(0)
    param = torch.nn.Parameter(torch.zeros(SHAPE))
    optimizer = getattr(lowbit, spot.optimizer)([param], weight_decay=0, **arguments)
    for step in range(spot.steps):
        if spot.last_eps and step == spot.steps - 100:
            optimizer.param_groups[0]["eps"] = spot.last_eps
            param.data.zero_()
        param.grad = spot.gradient(step) + spot.is_in_bowl * param.detach()
        optimizer.step()
    return param.detach()[:, spot.at_risk]


def error(spot, arguments):
    ours, truth = movement(spot, arguments), movement(spot, arguments | {"bits": 32})
    return f"{(ours - truth).norm() / truth.norm():.3f}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # several of these settings get one
    rows = [
        [name, error(x, x.arguments), x.remedy, error(x, x.arguments | x.remedy)]
        for name, x in SPOTS.items()
    ]
    report.print_table(["Case", "Error", "Remedy", "Error with it"], rows)
