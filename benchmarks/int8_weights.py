"""8-bit weights with error feedback, beside stochastic rounding alone and torchao's int8 training.

    replay    the RMS distance from fp32's weights after 10,000 steps on the same gradients, in
              steps of the grid. The gradients are those of the small GPT, over and over.
    time      DistilGPT2's `generate` with a batch of 1, and its whole training steps, in turns. Run
              it with nothing else running, or else with --cpu-time --threads 1.

torchao has a scale for each row, and keeps fp32 state. memory.py measures the bytes, and
pretraining.py and finetuning.py the loss.
"""

import math
import warnings
from dataclasses import dataclass
from functools import partial
from time import process_time

import command
import report
import torch
from fidelity import record
from tasks.finetuning import Finetuning
from tasks.language import Language
from torch import nn
from turns import Turns

import lowbit
from lowbit.cli.timing import seconds
from lowbit.formats.int8_weight import INT8_WEIGHT, SCALES
from lowbit.optim.adam import AdamRule


@dataclass(frozen=True)
class RuleWithoutFeedback(AdamRule):
    momentum = None


class AdamWWithoutFeedback(lowbit.AdamW):
    def rule(self, group):
        return RuleWithoutFeedback()


def fp32(model, seed, **arguments):
    return torch.optim.AdamW(model.parameters(), fused=True, **arguments)


def ours(model, kind=lowbit.AdamW, **arguments):
    lowbit.quantize_weights(model)
    return kind(model.parameters(), **arguments)


def torchaos(model, seed, **arguments):
    from torchao import quantize_
    from torchao.optim import _AdamW
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training

    quantize_(model, int8_weight_only_quantized_training())
    return _AdamW(model.parameters(), **arguments)


#: Each converts a model, and returns its optimizer. The first two have targets.
METHODS = {
    "feedback": ours,
    "feedback, factored": partial(ours, factored=True),
    "stochastic rounding alone": partial(ours, kind=AdamWWithoutFeedback),
    "torchao": torchaos,
}
MOST_GRID_STEPS = 1.0
#: The most time that 8-bit weights may take, as a multiple of fp32 weights'.
MOST_TO_GENERATE, MOST_TO_TRAIN = 2.0, 1.2
PROMPT, GENERATED = 16, 32  # tokens
#: The tensors whose gradients are replayed, and the stride at which their rows are kept.
RECORDED = {"tokens": 32, "layers.0.qkv": 6, "layers.1.up": 8, "layers.1.down": 4}
SCHEDULES = {
    "constant": lambda done: 1.0,
    "from 0 and back to 0": lambda done: min(20 * done, (1 - done) / 0.95),
    "4 restarts": lambda done: 0.01 + 0.495 * (1 + math.cos(math.pi * (4.5 * done % 1))),
}


def layers_with(matrices):
    model = nn.ModuleList(nn.Linear(*x.shape[::-1], bias=False) for x in matrices)
    model.load_state_dict({f"{i}.weight": x for i, x in enumerate(matrices)})
    return model


def values_of(model):
    return [x.dequantize() if hasattr(x, "int_data") else x.clone() for x in model.parameters()]


def grid_of(weight):
    if hasattr(weight, "int_data"):
        return weight.scale[:, None]
    return (weight.parts[SCALES].float() / 127).repeat_interleave(INT8_WEIGHT.block_size, 1)


@torch.no_grad()
def distance(method, lr, beta2, schedule, trace, start, steps):
    """The truth starts from the same rounded weights. If factored, it is factored too."""
    arguments = {"lr": lr, "betas": (0.9, beta2), "weight_decay": 0.1, "seed": 0}
    optimizer = METHODS[method](model := layers_with(start), **arguments)
    plain = layers_with(values_of(model))
    truth = lowbit.AdamW(plain.parameters(), bits=32, factored="factored" in method, **arguments)
    optimizers = optimizer, truth
    schedulers = [
        torch.optim.lr_scheduler.LambdaLR(x, lambda i: SCHEDULES[schedule](i / steps))
        for x in optimizers
    ]
    for step in range(steps):
        for *pair, grad in zip(model, plain, trace[step % len(trace)], strict=True):
            pair[0].weight.grad = pair[1].weight.grad = grad
        for stepped in (*optimizers, *schedulers):
            stepped.step()
    columns = values_of(model), values_of(plain), map(grid_of, model.parameters())
    errors = [((a - b) / grid).flatten() for a, b, grid in zip(*columns, strict=True)]
    return torch.cat(errors).square().mean().sqrt().item()


def replay(args, journal):
    steps = args.steps or 10_000
    trace, start = record(Language(args.data, steps=min(steps, 1250)), RECORDED)
    columns = [(lr, 0.999, schedule) for schedule in SCHEDULES for lr in (2e-5, 2e-4)]
    columns.append((2e-5, 0.95, "constant"))
    rows, checks = [], []

    def cell(*case):
        def run():
            return {"grid steps": distance(*case, trace, start, steps)}

        return journal.run({"replay": case, "steps": steps}, str(case), run)["grid steps"]

    for method in args.methods:
        found = [cell(method, *column) for column in columns]
        rows.append([method, *(f"{x:.2f}" for x in found)])
        for (lr, beta2, schedule), x in zip(columns, found, strict=True):
            if "feedback" in method and (beta2, schedule) == (0.999, "constant"):
                text = f"{method} at lr {lr:g} within {MOST_GRID_STEPS} steps: {x:.2f}"
                checks.append((text, x <= MOST_GRID_STEPS))
    headings = [f"lr {lr:g}, beta2 {beta2}, {schedule}" for lr, beta2, schedule in columns]
    report.print_table(["Method", *headings], rows)
    return checks


def in_turns(works, args):
    def cpu_seconds(work):
        start = process_time()
        work()
        return process_time() - start

    clock = cpu_seconds if args.cpu_time else partial(seconds, device=torch.device("cpu"))
    return Turns([partial(clock, work) for work in works], args.rounds, warm_up=2)


def generation_time(task, args):
    models = {"fp32 weights": task.model().eval(), "8-bit weights": task.model().eval()}
    lowbit.quantize_weights(models["8-bit weights"])
    prompt = task.splits[0][None, :PROMPT]
    lengths = {"min_new_tokens": GENERATED, "max_new_tokens": GENERATED}
    works = [partial(x.generate, prompt, do_sample=False, **lengths) for x in models.values()]
    turns = in_turns(works, args)
    ratio = turns.ratio(1, 0)
    rows = zip(models, turns.milliseconds(), ["1.00", f"{ratio:.2f}"], strict=True)
    report.print_table(["Setup", f"Generating {GENERATED} tokens, ms", "Relative"], rows)
    return [(f"generate within {MOST_TO_GENERATE} times: {ratio:.2f}", ratio <= MOST_TO_GENERATE)]


def training_time(task, args):
    makers = {
        "fp32 weights, torch's fused AdamW": fp32,
        "fp32 weights": lambda model, **x: lowbit.AdamW(model.parameters(), **x),
        "8-bit weights": ours,
        "8-bit weights, factored, in backward": partial(ours, factored=True, gradients="backward"),
    }

    def stepper(make):
        optimizer = make(model := task.model().train(), lr=2e-5, seed=0)

        def step(batch):
            task.loss(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    steps, columns = list(map(stepper, makers.values())), {}
    checks = []
    for tokens in args.tokens:
        batch = task.splits[0][:tokens].view(-1, 128)
        turns = in_turns([partial(step, batch) for step in steps], args)
        columns[f"{tokens} tokens, ms"] = turns.milliseconds()
        relative = [f"{turns.ratio(i, 0):.2f}" for i in range(len(steps))]
        columns[f"{tokens} tokens, relative"] = relative
        if tokens == 128:
            ratio = turns.ratio(2, 1)  # these two have the same optimizer
            text = f"a step of 128 tokens within {MOST_TO_TRAIN} times: {ratio:.2f}"
            checks.append((text, ratio <= MOST_TO_TRAIN))
    report.print_table(["Setup", *columns], zip(makers, *columns.values(), strict=True))
    return checks


def time(args, journal):
    torch.set_num_threads(args.threads)
    task = Finetuning(args.data)
    return generation_time(task, args) + training_time(task, args)


def main():
    parts = {part.__name__: part for part in (replay, time)}
    parser = command.parser(__doc__, "int8_weights")
    parser.add_argument("part", choices=parts)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--rounds", type=command.at_least(1), default=5)
    parser.add_argument("--tokens", nargs="+", type=int, choices=[128, 1024], default=[128, 1024])
    parser.add_argument("--threads", type=command.at_least(1), default=torch.get_num_threads())
    parser.add_argument("--cpu-time", action="store_true", help="in place of the wall's time")
    args = parser.parse_args()
    journal = command.start(parser, args, [Language(args.data)])
    warnings.filterwarnings("ignore", "8-bit weights are only rounded")
    with torch.compiler.set_stance("force_eager"):  # torchao would compile for minutes
        report.finish(parts[args.part](args, journal))


if __name__ == "__main__":
    main()
