"""The optimizers that the benchmarks compare."""

import importlib
import sys
from functools import partial

import torch

import lowbit

_PEERS = {
    "bitsandbytes": ("bitsandbytes.optim", "AdamW8bit"),
    "torchao": ("torchao.optim", "AdamW8bit"),
    "torchao 4-bit": ("torchao.optim", "AdamW4bit"),
    "FlashOptim": ("flashoptim", "FlashAdamW"),
    "DeepSpeedCPUAdam": ("deepspeed.ops.adam", "DeepSpeedCPUAdam"),
}


def ours():
    return {
        "lowbit": lowbit.AdamW,
        "lowbit dynamic": partial(lowbit.AdamW, scheme="dynamic"),
        "lowbit 4-bit": partial(lowbit.AdamW, bits=4),
        "lowbit 16-bit": partial(lowbit.AdamW, bits=16),
    }


def peers(names=("bitsandbytes", "torchao")):
    """The AdamW of each of these peers that is installed."""
    found = {}
    for name in names:
        module, attribute = _PEERS[name]
        try:
            found[name] = getattr(importlib.import_module(module), attribute)
        except Exception as error:  # one that is built for another torch can fail in any way
            print(f"{name} is left out: {error!r}", file=sys.stderr)
    # torchao compiles once for each shape, and gives up at torch's default limit of eight.
    torch._dynamo.config.cache_size_limit = 1000
    return found
