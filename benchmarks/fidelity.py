"""How closely each low-bit optimizer follows fp32 on a real model's gradients.

A model trains with torch's AdamW. The gradients of four of its tensors are recorded, and every
optimizer is then given that same record. With u for its updates, and U for those of fp32:

    step error   |u - U| / |U| over all steps: how wrong a single update is
    drift        |sum u - sum U| / |sum U|: how much of that adds up
    worst        the largest |u - U| of any element at any step, in units of lr

The first two are means over the tensors. For SGD, "worst" is a share of the largest |U|.
"""

from functools import partial
from typing import NamedTuple

import command
import contenders
import report
import torch
from tasks.base import progress, training_steps
from tasks.finetuning import Finetuning
from tasks.language import Language

import lowbit

# Each tensor, tied embedding first, with the stride at which its rows are kept. Rows of a
# tensor do not affect each other, except under block_size="tensor".
SMALL = {"tokens": 2, "layers.0.qkv": 1, "layers.1.up": 1, "layers.1.down": 1}
GPT2 = {"wte": 32, "h.0.attn.c_attn": 16, "h.3.mlp.c_fc": 16, "h.5.mlp.c_proj": 16}
GPT2 = {f"transformer.{name}": stride for name, stride in GPT2.items()}

TRACES = {
    "0.999": (Language, SMALL),
    "0.95": (partial(Language, beta2=0.95), SMALL),
    "distilgpt2": (Finetuning, GPT2),
}


class Errors(NamedTuple):
    """Each with one value per tensor."""

    step: torch.Tensor
    drift: torch.Tensor
    worst: torch.Tensor

    def cell(self, which=slice(None)):
        shares = (f"{100 * x[which].mean():.3g}%" for x in (self.step, self.drift))
        return f"{' / '.join(shares)} / {float(f'{self.worst[which].max():.2g}'):g}"


def record(task, tensors, make=None):
    """Every step's gradients, and the last weights. `make` gives a model its optimizer."""
    torch.manual_seed(0)
    model = task.model()
    adamw = partial(torch.optim.AdamW, lr=task.lr, fused=True, **task.hyperparameters)
    optimizer = make(model) if make else adamw(model.parameters())
    kept = [(model.get_submodule(name).weight, stride) for name, stride in tensors.items()]
    steps = training_steps(task, model, optimizer, 0, "Recording")
    trace = [[param.grad[::stride].clone() for param, stride in kept] for _ in steps]
    return trace, [param.detach()[::stride].clone() for param, stride in kept]


def updates(make, trace, weights=None):
    """Each step's updates in units of lr, always from the same weights: by default, zeros."""
    weights = weights or [torch.zeros_like(grad) for grad in trace[0]]
    params = [torch.nn.Parameter(weight.clone()) for weight in weights]
    optimizer = make(params, lr=1.0, weight_decay=0.0)
    for grads in trace:
        for param, weight, grad in zip(params, weights, grads, strict=True):
            param.data.copy_(weight)
            param.grad = grad.clone()
        optimizer.step()
        yield [param.detach() - weight for param, weight in zip(params, weights, strict=True)]


def replay(name, make, trace, truth, weights=None):
    errors, sizes, worst = torch.zeros(3, len(trace[0]), dtype=torch.float64)
    drifts, totals = [0] * len(errors), [0] * len(errors)
    both = zip(updates(make, trace, weights), truth, strict=True)
    for found, right in progress(both, f"Replaying {name}", len(trace)):
        for i, (update, true) in enumerate(zip(found, right, strict=True)):
            error = update - true
            errors[i] += error.norm() ** 2
            sizes[i] += true.norm() ** 2
            drifts[i] += error
            totals[i] += true
            worst[i] = torch.maximum(worst[i], error.abs().max())
    drift = torch.stack([d.norm() / t.norm() for d, t in zip(drifts, totals, strict=True)])
    return Errors((errors / sizes).sqrt(), drift, worst)


def every_scheme(samples):
    """Options by name. The codebooks are fitted to the samples."""
    found = {"lowbit 16-bit": {"bits": 16}}
    for bits, width in ((8, ""), (4, " 4-bit")):
        learned = lowbit.fit_codebook(samples, bits)
        schemes = {"": "auto", " codebook": learned} | {
            f" {s}": s for s in ("dynamic", "linear", "affine")
        }
        found |= {
            f"lowbit{name}{width}": {"bits": bits, "scheme": s} for name, s in schemes.items()
        }
    found["lowbit 4-bit, uncompensated"] = {"bits": 4, "rounding": "stochastic"}
    return found | {"lowbit dynamic, one scale": {"scheme": "dynamic", "block_size": "tensor"}}


def compare(algorithm, trace, peers, **arguments):
    truth = list(updates(partial(getattr(torch.optim, algorithm), **arguments), trace))
    schemes = every_scheme(truth[len(truth) // 10])
    makers = {name: partial(getattr(lowbit, algorithm), **x) for name, x in schemes.items()} | peers
    results = {
        name: replay(name, partial(m, **arguments), trace, truth) for name, m in makers.items()
    }
    if algorithm == "SGD":
        largest = torch.tensor([[u.abs().max() for u in step] for step in truth]).amax(0)
        return {name: x._replace(worst=x.worst / largest) for name, x in results.items()}
    return results


def targets(trace, results):
    checks = [("no element off by more than 1 lr", results["lowbit"].worst.max(), 1)]
    if peer := results.get("bitsandbytes"):
        share = results["lowbit"].step.mean() / peer.step.mean()
        checks.append(("at most half of bitsandbytes' step error", share, 0.5))
    if peer := results.get("torchao 4-bit"):
        share = results["lowbit 4-bit"].drift.mean() / peer.drift.mean()
        checks.append(("at 4 bits, at most 0.6 of torchao's drift", share, 0.6))
    return [(f"beta2 {trace}: {text}: {value:.2f}", value <= most) for text, value, most in checks]


def main():
    parser = command.parser(__doc__)
    parser.add_argument("--traces", nargs="+", choices=TRACES, default=list(TRACES))
    parser.add_argument("--steps", type=command.at_least(1), help="default: each task's own")
    args = parser.parse_args()
    tasks = {name: TRACES[name][0](args.data) for name in args.traces}
    command.check_data(parser, tasks.values())
    peers = contenders.peers(("bitsandbytes", "torchao", "torchao 4-bit"))

    columns, checks = {}, []
    for name, task in tasks.items():
        task.steps = args.steps or task.steps
        trace, _ = record(task, TRACES[name][1])
        results = compare("AdamW", trace, peers, betas=task.hyperparameters["betas"])
        heading = name if name == "distilgpt2" else f"beta2 {name}"
        columns[heading] = {key: errors.cell() for key, errors in results.items()}
        if name == "distilgpt2":
            columns["its embedding"] = {key: errors.cell(0) for key, errors in results.items()}
        else:
            checks += targets(name, results)
        if name == "0.999":
            results = compare("SGD", trace, {}, momentum=0.9)
            columns["SGD"] = {key: errors.cell() for key, errors in results.items()}
        del trace
    names = next(iter(columns.values()))
    rows = [[name, *(column.get(name, "") for column in columns.values())] for name in names]
    report.print_table(["Step error / drift / worst", *columns], rows)
    report.finish(checks)


if __name__ == "__main__":
    main()
