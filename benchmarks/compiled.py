"""Compile the Triton kernel for AdamW ahead of time, with no GPU, and read the result.

For each target this prints the registers, the spilled bytes, the widest loads, and the
instructions in the kernel divided by the elements that one thread handles. That is a static
count: it includes finding the tile and, on NVIDIA, the rare slow paths of exact roots and
divisions. It exits with 1 if a target for sm_90 is missed.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import report
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from lowbit.backends.triton.program import Program
from lowbit.backends.variants import Variant
from lowbit.engine.tracing import Operands, gradient_storage, trace_of
from lowbit.optim.adam import AdamRule, FactoredRule
from lowbit.optim.ademamix import AdEMAMixRule
from lowbit.optim.came import CAMERule
from lowbit.optim.lamb import LAMBRule
from lowbit.optim.rmsprop import RMSpropRule
from lowbit.optim.sgd import SGDRule
from lowbit.state.storage import Encoding, Storage
from lowbit.state.weight import Weight

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
MOST_INSTRUCTIONS = {"fp32": 70, "bf16": 80, "bf16, 4-bit": 88}
MOST_REGISTERS = 96
ADAMW = AdamRule()
AUTO = Encoding("auto", 8, 128)


def variant(
    rule=ADAMW,
    encoding=AUTO,
    dtype=torch.float32,
    width=None,
    kind=Variant.FULL_BLOCKS,
    master_bits=None,
    gradient=None,
    of_pass=None,
    int8=False,
):
    storage = Storage(rule.slots, encoding, torch.promote_types(dtype, torch.float32)).simplest()
    rounding = (
        "compensated" if encoding and encoding[:2] in (("auto", 2), ("auto", 4)) else "stochastic"
    )
    stored = gradient_storage(storage.dtype if gradient else dtype, gradient)
    weight = Weight.of(torch.int8 if int8 else dtype, master_bits)
    operands = Operands(weight, stored, storage)
    trace = trace_of(rule, operands, rounding)
    graph = trace.update if of_pass is None else trace.passes[of_pass].graph
    return graph, width or graph.block_size or 128, kind


VARIANTS = {
    "fp32": {},
    "bf16": {"dtype": torch.bfloat16},
    **{f"rows of {width}": {"width": width} for width in (8, 16, 64)},
    "bf16, 4-bit": {"dtype": torch.bfloat16, "encoding": Encoding("auto", 4, 128)},
    "any rows": {"kind": Variant.ALIGNED},
    "unaligned": {"kind": Variant.UNALIGNED},
    "fp16, 16-bit": {"dtype": torch.float16, "encoding": Encoding("auto", 16, 128)},
    "32-bit": {"encoding": None},
    "bf16, 32-bit": {"encoding": None, "dtype": torch.bfloat16},
    "float64": {"encoding": None, "dtype": torch.float64},
    "4-bit": {"encoding": Encoding("auto", 4, 128)},
    "4-bit, unaligned": {"encoding": Encoding("auto", 4, 128), "kind": Variant.UNALIGNED},
    "8-bit weights, unaligned": {"int8": True, "kind": Variant.UNALIGNED},
    "centered RMSprop, unaligned": {"rule": RMSpropRule(True, True), "kind": Variant.UNALIGNED},
    "AdEMAMix, unaligned": {"rule": AdEMAMixRule(), "kind": Variant.UNALIGNED},
    "AdEMAMix, 32-bit, unaligned": {
        "rule": AdEMAMixRule(),
        "encoding": None,
        "kind": Variant.UNALIGNED,
    },
    "4-bit, rows of 8": {"encoding": Encoding("auto", 4, 128), "width": 8},
    "affine 4-bit": {"encoding": Encoding("affine", 4, 256)},
    "dynamic": {"encoding": Encoding("dynamic", 8, 256)},
    "amsgrad, 4096": {"rule": AdamRule(False, True), "encoding": Encoding("auto", 8, 4096)},
    "SGD": {"rule": SGDRule(True, True)},
    "master_bits=24, one-byte gradients": {
        "dtype": torch.bfloat16,
        "master_bits": 24,
        "gradient": AUTO,
    },
    "LAMB's norms": {"rule": LAMBRule(), "of_pass": 0},
    "factored": {"rule": FactoredRule(), "kind": Variant.ALIGNED},
    "factored, 2-bit": {
        "rule": FactoredRule(),
        "encoding": Encoding("auto", 2, 128),
        "kind": Variant.ALIGNED,
    },
    "factored, its sums": {"rule": FactoredRule(), "of_pass": 0, "kind": Variant.ALIGNED},
    "CAME's residuals": {"rule": CAMERule(), "of_pass": 2, "kind": Variant.ALIGNED},
}


def read_nvidia(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [CUOBJDUMP, "-res-usage", "-sass", file.name]
        text = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    ops = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\d\s+)?([A-Z][\w.]*)", text)
    return {
        "registers": int(re.search(r"REG:(\d+)", text)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", text)[1]),
        "wide_loads": sum(op.startswith("LDG") and ".128" in op for op in ops),
        "instructions": sum(op != "NOP" for op in ops),
    }


def read_amd(kernel):
    text = kernel.asm["amdgcn"]
    ops = re.findall(r"^\s+((?:[sv]|ds|global|buffer|flat|scratch)_\w+)", text, re.MULTILINE)
    return {
        "registers": int(re.search(r"\.vgpr_count:\s+(\d+)", text)[1]),
        "spilled": int(re.search(r"\.private_segment_fixed_size:\s+(\d+)", text)[1]),
        "wide_loads": sum(bool(re.match(r"(global|buffer)_load_dwordx4", op)) for op in ops),
        "instructions": sum(op != "s_nop" for op in ops),
    }


def compile_for(target, program, graph):
    constants = program.constants
    levels = "*fp64" if graph.float_dtype == torch.float64 else "*fp32"
    signature = {"table": "*i64", "job_of_task": "*i32", "first_changing": "i32"}
    signature |= {"levels": levels} | dict.fromkeys(constants, "constexpr")
    source = ASTSource(program.function, signature, constants)
    return triton.compile(source, target=target, options=program.options(target.warp_size))


def measure(target, graph, width, kind):
    program = Program(graph, width, kind, for_nvidia=target.backend == "cuda")
    kernel = compile_for(target, program, graph)
    found = (read_nvidia if target.backend == "cuda" else read_amd)(kernel)
    per_thread = (
        program.tile_blocks * program.width / (kernel.metadata.num_warps * target.warp_size)
    )
    return {
        "registers": found["registers"],
        "spilled bytes": found["spilled"],
        # Per element, the bytes that 128-bit loads bring in, and all that are read and written.
        "bytes in wide loads": found["wide_loads"] * 16 / per_thread,
        "bytes": round(traffic(graph, program.width), 2),
        "instructions": round(found["instructions"] / per_thread, 1),
    }


def traffic(graph, width):
    moved = [node.detail for node in graph.nodes if node.op == "load"] + list(graph.stores)
    return sum(b.dtype.itemsize / b.span(width) for b in moved)


def targets(row):
    if row["target"] == "sm_90" and row["kernel"] in MOST_INSTRUCTIONS:
        limits = {"instructions": MOST_INSTRUCTIONS[row["kernel"]], "registers": MOST_REGISTERS}
        for name, most in limits.items():
            yield f"{row['kernel']}, at most {most} {name}: {row[name]}", row[name] <= most


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    rows = [
        {"target": target, "kernel": name, **measure(TARGETS[target], *variant(**VARIANTS[name]))}
        for name in args.variants
        for target in args.targets
    ]
    if args.json:
        print(json.dumps(rows))
    else:
        report.print_table(list(rows[0]), [row.values() for row in rows])
    checks = [check for row in rows for check in targets(row)]
    if args.json:
        sys.exit(not all(met for _, met in checks))
    report.finish(checks)


if __name__ == "__main__":
    main()
