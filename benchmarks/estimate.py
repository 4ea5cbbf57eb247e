"""How close `lowbit estimate --tokens` comes to the peak of a real step, and how long it takes.

Each job trains a model with random weights on the CPU, with lowbit's AdamW, and clips unless it
steps in backward. The measured peak is the most bytes that torch's allocator held during the
second step, by its own reports to torch's profiler. The estimate is the output of the command.
"""

import argparse
import contextlib
import gc
import io
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from typing import NamedTuple

import command
import report
import torch
import transformers
from torch.profiler import ProfilerActivity, profile

import lowbit
from lowbit.cli.main import app

MOST_ERROR, MOST_SECONDS = 0.10, 30


class Recipe(NamedTuple):
    dtype: torch.dtype
    options: dict
    has_int8_weights: bool = False


RECIPES = {
    "8-bit": Recipe(torch.float32, {}),
    "bf16, master_bits=24": Recipe(torch.bfloat16, {"master_bits": 24}),
    "bf16, quantize_gradients": Recipe(torch.bfloat16, {"gradients": "quantized"}),
    "bf16, step_in_backward": Recipe(torch.bfloat16, {"gradients": "backward"}),
    "int8 weights, quantize_gradients, factored": Recipe(
        torch.bfloat16, {"gradients": "quantized", "factored": True}, True
    ),
    "int8 weights, step_in_backward, factored": Recipe(
        torch.bfloat16, {"gradients": "backward", "factored": True}, True
    ),
}


class Job(NamedTuple):
    checkpointing: bool = False
    chunked_loss: bool = False
    accumulation: int = 1

    def flags(self):
        flags = ["--checkpointing"] * self.checkpointing + ["--chunked-loss"] * self.chunked_loss
        return flags + ["--accumulation", str(self.accumulation)] * (self.accumulation > 1)


JOBS = [Job(), Job(True), Job(False, True), Job(True, True), Job(True, True, 2)]


def config_of(name, width, layers):
    """GPT-2 ties its head. It gets no dropout, for which the CPU keeps more than a GPU does."""
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": 4}
    sizes |= {"vocab_size": 32 * width, "bos_token_id": 0, "eos_token_id": 0}
    if name == "GPT2":
        dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        return transformers.GPT2Config(**sizes, **dropout, architectures=["GPT2LMHeadModel"])
    sizes |= {"num_key_value_heads": 2, "architectures": [f"{name}ForCausalLM"]}
    if name == "Llama":
        return transformers.LlamaConfig(**sizes, intermediate_size=3 * width)
    return transformers.MixtralConfig(**sizes, intermediate_size=width, num_local_experts=8)


def loss_of(model, tokens, is_chunked):
    if not is_chunked:
        return model(tokens, labels=tokens, use_cache=False).loss
    hidden = model.base_model(tokens, use_cache=False)[0].flatten(0, 1)
    # These are a GPU's defaults, with the sums' dtype for which the CPU follows them.
    options = torch.nn.LinearCrossEntropyOptions(
        acc_policy="compact", acc_dtype=hidden.dtype, chunking_method="aspect_ratio:2"
    )
    head, targets = model.get_output_embeddings().weight, tokens.roll(-1, 1).flatten()
    return torch.nn.functional.linear_cross_entropy(hidden, head, targets, options=options)


def train(config, recipe, job, shape):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=recipe.dtype).train()
    if recipe.has_int8_weights:
        lowbit.quantize_weights(model, experts=config.model_type == "mixtral")
    if job.checkpointing:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # only new versions have its new name
            model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = lowbit.AdamW(lowbit.param_groups(model), lr=1e-4, **recipe.options)
    for step in range(2):
        with torch.profiler.record_function(f"step {step}"):
            for _ in range(job.accumulation):
                loss_of(model, torch.randint(config.vocab_size, shape), job.chunked_loss).backward()
            if recipe.options.get("gradients") != "backward":
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def measured(*arguments):
    """The peak of `train`'s second step, in bytes. It counts from before the model was built."""
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        train(*arguments)
        gc.collect()
    events = profiler.profiler.kineto_results.events()
    [start] = (x.start_ns() for x in events if x.name() == "step 1")
    live = peak = 0
    for event in sorted((x for x in events if x.name() == "[memory]"), key=lambda x: x.start_ns()):
        live += event.nbytes()
        peak = max(peak, live) if event.start_ns() >= start else 0
    return peak


def estimated(config, job, shape):
    """The peak of each recipe, or None for one that cannot run the job."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as out:
        config.save_pretrained(folder)
        sizes = ["--batch", str(shape[0]), "--tokens", str(shape[1])]
        app(["estimate", folder, *sizes, *job.flags(), "--json"], standalone_mode=False)
    return {name: row["peak"] for name, row in json.loads(out.getvalue())["recipes"].items()}


def seconds_for_70b():
    """The whole command, with Python's start and its imports, for Llama-3-70B's shape."""
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    sizes |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}
    config = transformers.LlamaConfig(**sizes, architectures=["LlamaForCausalLM"])
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        flags = ["--tokens", "2048", "--checkpointing", "--memory", "180GB"]
        start = time.perf_counter()
        subprocess.check_output([sys.executable, "-m", "lowbit", "estimate", folder, *flags])
        return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    models = ["Llama", "GPT2", "Mixtral"]
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--jobs", type=int, nargs="+", choices=range(len(JOBS)), help="by row")
    parser.add_argument("--width", type=int, choices=[64, 128, 256, 512, 1024], default=256)
    parser.add_argument("--layers", type=command.at_least(1), default=6)
    parser.add_argument("--batch", type=command.at_least(1), default=2)
    parser.add_argument("--tokens", type=command.at_least(2), default=256)
    parser.add_argument("--no-70b", action="store_true", help="leave out the timing")
    args = parser.parse_args()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would announce each start
    torch.set_num_threads(1)  # the profiler does not hear from other threads
    shape, rows, checks = (args.batch, args.tokens), [], []
    for name in args.models:
        config, errors = config_of(name, args.width, args.layers), []
        for job in [JOBS[i] for i in args.jobs] if args.jobs else JOBS:
            estimates, cells = estimated(config, job, shape), []
            for recipe in args.recipes:
                if estimates[recipe] is None:
                    cells.append("")
                    continue
                peak = measured(config, RECIPES[recipe], job, shape)
                errors.append(estimates[recipe] / peak - 1)
                cells.append(f"{peak / 1e6:.1f} ({errors[-1]:+.1%})")
            rows.append([name, " ".join(job.flags()), *cells])
        if errors:
            span = f"{min(errors):+.1%} to {max(errors):+.1%} in {len(errors)} runs"
            is_met = max(map(abs, errors)) <= MOST_ERROR
            checks.append((f"{name}: within {MOST_ERROR:.0%}: {span}", is_met))
    print(f"The measured peak in MB, and the estimate's error, with torch {torch.__version__}")
    report.print_table(["Model", "Flags", *args.recipes], rows)
    if not args.no_70b:
        seconds = seconds_for_70b()
        checks.append((f"70B: under {MOST_SECONDS} s: {seconds:.1f}", seconds < MOST_SECONDS))
    report.finish(checks)


if __name__ == "__main__":
    main()
