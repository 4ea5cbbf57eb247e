"""The step time of each optimizer at 8 bits, beside torch's quickest form of it.

They take turns on the same tensors, and each speed is the median over rounds of the fastest
rival's time divided by ours. torch has no Lion or AdEMAMix, so their rivals are the in-place
operations below, as they are and through torch.compile. Those from other packages meet their
references. Run it with nothing else running.
"""

import argparse
import importlib
from functools import partial

import report
import torch
from speed import WORKLOADS, describe
from turns import Turns

import lowbit
import lowbit.compat.transformers
from lowbit.cli.timing import parameters, seconds


def lion(w, g, m):
    w.sub_(m.lerp(g, 0.1).sign_(), alpha=1e-4)
    m.lerp_(g, 0.01)


def ademamix(w, g, m, slow, v):
    """Late in a run, when the bias corrections are 1."""
    v.mul_(0.999).addcmul_(g, g, value=0.001)
    mixed = m.lerp_(g, 0.1).add(slow.lerp_(g, 1e-4), alpha=5.0)
    w.mul_(1 - 1e-5).addcdiv_(mixed, v.sqrt().add_(1e-8), value=-1e-3)


def by_hand(update, slots):
    def rivals(params):
        flat = [(p.data.view(-1), p.grad.view(-1)) for p in params]
        tensors = [(w, g, *(torch.zeros_like(w) for _ in range(slots))) for w, g in flat]
        forms = {"in place": update, "compiled": torch.compile(update, dynamic=True)}
        return {name: lambda f=f: [f(*x) for x in tensors] for name, f in forms.items()}

    return rivals


def torchs(name, *forms, **arguments):
    def rivals(params):
        make = partial(getattr(torch.optim, name), params, **arguments)
        found = {form: make(**{form: True}).step for form in forms}
        return found | {"default": make().step}

    return name, arguments, rivals


def ready(optimizer):
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


def packages(module, name, **arguments):
    def rivals(params):
        # They may write to the gradients, which would change what ours has to work on.
        own = parameters([x.shape for x in params], params[0].dtype, params[0].device)
        return {
            module: ready(getattr(importlib.import_module(module), name)(own, **arguments)).step
        }

    return name, arguments, rivals


def factored(**options):
    return (
        "AdamW",
        {"factored": True, **options},
        lambda x: {"fused": torch.optim.AdamW(x, fused=True).step},
    )


#: Our class, its arguments, and what makes the rivals' steps.
RULES = {
    "SGD": torchs("SGD", "fused", "foreach", momentum=0.9),
    "RMSprop": torchs("RMSprop", "foreach"),
    "RMSprop, centered": torchs("RMSprop", "foreach", centered=True, momentum=0.9),
    "Adagrad": torchs("Adagrad", "fused", "foreach"),
    "Lion": ("Lion", {}, by_hand(lion, 1)),
    "AdEMAMix": ("AdEMAMix", {}, by_hand(ademamix, 3)),
    "factored": factored(),
    "factored, 4-bit": factored(bits=4),
    "factored, 2-bit": factored(bits=2),
    "Adafactor": torchs("Adafactor", "foreach"),
    "transformers' Adafactor": packages("transformers", "Adafactor"),
    "CAME": packages("came_pytorch", "CAME", lr=1e-4),
    "Prodigy": packages("prodigyopt", "Prodigy"),
    "AdamWScheduleFree": packages("schedulefree", "AdamWScheduleFree"),
}
#: The others need only be faster.
TWICE_AS_FAST = ("Adafactor", "CAME", "Prodigy", "AdamWScheduleFree")


def measure(label, params, args):
    name, arguments, make_rivals = RULES[label]
    rivals = make_rivals(params)
    timed = partial(seconds, device=args.device)
    quickest = min(rivals, key=lambda form: min(timed(rivals[form]) for _ in range(3)))
    home = lowbit.compat.transformers if "transformers" in label else lowbit
    works = rivals[quickest], ready(getattr(home, name)(params, **arguments)).step
    works[1]()
    turns = Turns([partial(timed, work) for work in works], args.rounds)
    speed = turns.ratio(0, 1)
    least = 2 if name in TWICE_AS_FAST else 1
    check = f"{label} is at least {least} times as fast: {speed:.2f}", speed >= least
    return [label, quickest, *turns.milliseconds(), f"{speed:.2f}"], check


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizers", nargs="+", choices=RULES, default=list(RULES))
    parser.add_argument("--workload", choices=WORKLOADS, default="gpt2")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    torch.manual_seed(0)
    params = parameters(WORKLOADS[args.workload], torch.float32, args.device)
    rows, checks = zip(*(measure(label, params, args) for label in args.optimizers), strict=True)
    print(f"{args.workload}, torch {torch.__version__}, {describe(args.device)}")
    report.print_table(["Optimizer", "Quickest rival", "Its step, ms", "Ours, ms", "Speed"], rows)
    report.finish(checks)


if __name__ == "__main__":
    main()
