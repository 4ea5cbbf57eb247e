"""What `import bitsandbytes as bnb` gives to those who use its optimizers.

>>> import torch
>>> from lowbit.compat import bitsandbytes as bnb
>>> bnb.optim.PagedAdamW8bit(torch.nn.Linear(4, 4).parameters()).defaults["offload"]
True
"""

from lowbit.compat.bitsandbytes import nn, optim

__all__ = ["nn", "optim"]


def __getattr__(name: str) -> object:
    raise AttributeError(f"lowbit stands in for bitsandbytes' optim and nn, and has no {name!r}")
