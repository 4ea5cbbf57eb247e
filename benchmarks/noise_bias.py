"""The bias that comes from spreading rounding noise evenly over time, at 8 bits.

Independent noise, from a new seed at every step, stands beside it. Bias is the part of the error
that lies along the true movement, and error is the whole, both as shares of that movement. The
truth is torch's fp32 optimizer.
"""

import argparse
import itertools

import command
import report
import torch

import lowbit

SHAPE = (16, 512)
EVERY_OTHER_COLUMN = torch.arange(SHAPE[1]) % 2 == 0


def small_beside_large():
    """Every other element's gradients are a hundredth of its neighbours'."""
    while True:
        yield (torch.randn(SHAPE) + 0.3) * torch.where(EVERY_OTHER_COLUMN, 0.01, 1)


def with_a_period_of_2():
    pair = torch.randn(2, *SHAPE)
    return itertools.cycle(pair - pair.mean(0) + 0.3)


#: The optimizer, its arguments, and its gradients. With the large eps, Adam's updates follow the
#: size of the gradients, as SGD's do.
CASES = {
    "SGD, a hundredth of its block": ("SGD", {"momentum": 0.9}, small_beside_large),
    "Adam, a hundredth of its block": ("Adam", {"eps": 100.0}, small_beside_large),
    "SGD, a period of 2": ("SGD", {"momentum": 0.9}, with_a_period_of_2),
}


def movements(name, arguments, gradients, steps):
    """Of every other column: with our noise, with independent noise, and under torch."""
    torch.manual_seed(0)
    params = [torch.nn.Parameter(torch.zeros(SHAPE)) for _ in range(3)]
    optimizers = [
        getattr(home, name)([param], **arguments)
        for home, param in zip((lowbit, lowbit, torch.optim), params, strict=True)
    ]
    for step, gradient in enumerate(itertools.islice(gradients(), steps)):
        optimizers[1].param_groups[0]["seed"] = step
        for param, optimizer in zip(params, optimizers, strict=True):
            param.grad = gradient
            optimizer.step()
    return [param.detach()[:, EVERY_OTHER_COLUMN] for param in params]


def bias_and_error(moved, truth):
    bias = ((moved - truth) * truth).sum() / truth.square().sum()
    return f"{bias:+.2%} / {(moved - truth).norm() / truth.norm():.2%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", nargs="+", type=command.at_least(1), default=[10, 2500, 10000])
    args = parser.parse_args()
    rows = []
    for (label, case), steps in itertools.product(CASES.items(), args.steps):
        *ours, truth = movements(*case, steps)
        rows.append([label, steps, *(bias_and_error(moved, truth) for moved in ours)])
    report.print_table(["Case", "Steps", "Bias / error", "With independent noise"], rows)


if __name__ == "__main__":
    main()
