"""PyTorch optimizers with low-bit state and fused kernels."""

from lowbit import nn
from lowbit.fitting import fit_codebook
from lowbit.groups import param_groups
from lowbit.optim.adam import Adam, AdamW
from lowbit.optim.sgd import SGD
from lowbit.quantized import quantize

__all__ = ["SGD", "Adam", "AdamW", "fit_codebook", "nn", "param_groups", "quantize"]
