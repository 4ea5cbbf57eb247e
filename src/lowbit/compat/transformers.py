"""transformers' own optimizer, on lowbit's engine."""

from lowbit.optim.transformers_adafactor import Adafactor

__all__ = ["Adafactor"]
