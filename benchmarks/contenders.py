"""The AdamW implementations that the benchmarks compare."""

import importlib
import sys
from functools import partial

import torch

import lowbit

_PEERS = {
    "bitsandbytes": ("bitsandbytes.optim", "AdamW8bit"),
    "torchao": ("torchao.optim", "AdamW8bit"),
}


def ours():
    return {
        "lowbit": lowbit.AdamW,
        "lowbit dynamic": partial(lowbit.AdamW, scheme="dynamic"),
        "lowbit 16-bit": partial(lowbit.AdamW, bits=16),
    }


def peers():
    """The 8-bit optimizers of the peers that are installed."""
    found = {}
    for name, (module, attribute) in _PEERS.items():
        try:
            found[name] = getattr(importlib.import_module(module), attribute)
        except ImportError:
            print(f"{name} is not installed, and is left out", file=sys.stderr)
    # torchao compiles once for each shape, and gives up at torch's default limit of eight.
    torch._dynamo.config.cache_size_limit = 1000
    return found
