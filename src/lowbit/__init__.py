"""PyTorch optimizers with low-bit state and fused kernels."""

from lowbit import _old_pickles, distributed, extend, integrations, nn, options  # noqa: F401
from lowbit.backward import quantize_gradients, step_in_backward
from lowbit.fitting import fit_codebook
from lowbit.groups import param_groups
from lowbit.memory import memory_report
from lowbit.monitor import Monitor
from lowbit.offloading import offload_model
from lowbit.optim.adafactor import Adafactor
from lowbit.optim.adagrad import Adagrad
from lowbit.optim.adam import Adam, AdamW
from lowbit.optim.ademamix import AdEMAMix
from lowbit.optim.came import CAME
from lowbit.optim.lamb import LAMB
from lowbit.optim.lars import LARS
from lowbit.optim.lion import Lion
from lowbit.optim.muon import Muon
from lowbit.optim.prodigy import Prodigy
from lowbit.optim.rmsprop import RMSprop
from lowbit.optim.schedule_free import AdamWScheduleFree
from lowbit.optim.sgd import SGD
from lowbit.patching import patch
from lowbit.quantized import quantize
from lowbit.weights import dequantize_weights, quantize_weights

__all__ = [
    "CAME",
    "LAMB",
    "LARS",
    "SGD",
    "AdEMAMix",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Lion",
    "Monitor",
    "Muon",
    "Prodigy",
    "RMSprop",
    "dequantize_weights",
    "distributed",
    "extend",
    "fit_codebook",
    "integrations",
    "memory_report",
    "nn",
    "offload_model",
    "param_groups",
    "patch",
    "quantize",
    "quantize_gradients",
    "quantize_weights",
    "step_in_backward",
]
