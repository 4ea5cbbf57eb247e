"""How much memory an optimizer's state really takes."""

import torch


def state_bytes(optimizer: torch.optim.Optimizer) -> int:
    """The bytes of every tensor in the state of any optimizer."""
    return sum(_bytes(value) for state in optimizer.state.values() for value in state.values())


def _bytes(value: object) -> int:
    if not isinstance(value, torch.Tensor):
        return 0
    if flatten := getattr(value, "__tensor_flatten__", None):  # a wrapper: count what it holds
        return sum(_bytes(getattr(value, name)) for name in flatten()[0])
    return value.nbytes
