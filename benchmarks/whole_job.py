"""The peak memory of a whole unchanged program under `lowbit run`, from loading to saving.

    large   Llama-2-7B's shape, with random bf16 weights, stepping in backward. It needs 16 GB of
            memory and 41 GB of disk.
    small   SmolLM2-135M at 1,024 tokens, accumulating and clipping: examples/fit_with_trainer.py

The figure is the process's anonymous memory, which is what it cannot give back, as Linux counts
it every 2 ms. Mapped files are left out, and glibc is told to give freed tensors back.
Afterwards plain transformers opens the saved folder.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import command
import report
import torch
from memory import RETURN_FREED_MEMORY
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

HERE = Path(__file__).parent
RUN = (sys.executable, "-m", "lowbit", "run", "--quantize-weights", "--factored", "--gradients")
#: It fails if a weight is missing or does not fit, and prints one row of a matrix.
OPEN_PLAINLY = """
import sys
sys.modules["lowbit"] = None
from transformers import AutoModelForCausalLM
model, info = AutoModelForCausalLM.from_pretrained(sys.argv[1], output_loading_info=True)
assert not any(info.values()), info
print(model.model.layers[0].mlp.up_proj.weight[0].tolist())
"""


def peak_of(*arguments):
    """The most anonymous memory that the command holds, in bytes, and its time in seconds."""
    start, peak = time.perf_counter(), 0
    words, environment = list(map(str, arguments)), os.environ | RETURN_FREED_MEMORY
    with subprocess.Popen(words, stdout=sys.__stderr__, env=environment) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *(1024 * int(x) for x in re.findall(r"RssAnon:\s+(\d+)", status))])
            time.sleep(0.002)
    if process.returncode:
        sys.exit(f"the program ended with code {process.returncode}")
    return peak, time.perf_counter() - start


def first_row(folder):
    """As transformers reads it in a process that cannot import lowbit."""
    output = subprocess.check_output([sys.executable, "-c", OPEN_PLAINLY, str(folder)])
    return torch.tensor(json.loads(output))


def is_trained_from(source, saved):
    before, after = first_row(source), first_row(saved)
    return bool(0 < (after - before).norm() < 0.1 * before.norm())


def write_random_llama(folder, config):
    """One file for each tensor, so that the model is never in memory. Returns its size."""
    with torch.device("meta"):
        shapes = {name: x.shape for name, x in LlamaForCausalLM(config).state_dict().items()}
    config.save_pretrained(folder)
    for name, shape in shapes.items():
        values = torch.randn(shape).mul_(0.02) if len(shape) > 1 else torch.ones(shape)
        save_file({name: values.bfloat16()}, folder / f"{name}.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in shapes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return sum(shape.numel() for shape in shapes.values())


def large(folder, args):
    sizes = {"hidden_size": args.width, "intermediate_size": args.width * 43 // 16}
    config = LlamaConfig(**sizes, num_hidden_layers=args.layers, dtype="bfloat16")
    count = write_random_llama(source := folder / "source", config)
    peak, seconds = peak_of(*RUN, "backward", HERE / "jobs/two_steps.py", source, folder / "saved")
    print(f"{count:,} parameters: {peak / 1e9:.2f} GB, {peak / count:.2f} each, in {seconds:.0f} s")
    return [
        (f"the large job takes at most 16 GB: {peak / 1e9:.2f}", peak <= 16e9),
        ("plain transformers opens the large model", is_trained_from(source, folder / "saved")),
    ]


def small(folder, args):
    script, text = HERE.parent / "examples/fit_with_trainer.py", folder / "text"
    text.write_text("".join(topics.values())[:20_000], "utf-8")  # from Python's manual
    imports, _ = peak_of(*RUN, "quantized", script, "--help")
    peak, seconds = peak_of(
        *RUN, "quantized", script, args.model, text, folder / "out", "--steps", 2
    )
    above = (peak - imports) / 1e6
    print(f"{args.model}: {above:.0f} MB above {imports / 1e6:.0f} of imports, in {seconds:.0f} s")
    return [
        (f"the small job takes at most 750 MB above its imports: {above:.0f}", above <= 750),
        ("plain transformers opens the small model", is_trained_from(args.model, folder / "out")),
    ]


def main():
    jobs = {"small": small, "large": large}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--folder", type=Path, default=Path(), help="for scratch files, on a disk")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="for the small job")
    parser.add_argument("--layers", type=command.at_least(1), default=32, help="of the large model")
    parser.add_argument("--width", type=command.at_least(64), default=4096, help="likewise")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        checks = jobs[args.job](Path(folder), args)
    report.finish(checks)


if __name__ == "__main__":
    main()
