"""Entries of a live optimizer's state: reading one, converting it, and making it state again."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from lowbit.checkpoint.entry import Entry, read_entry, refresh_shape
from lowbit.dtensors import shard_of
from lowbit.home import home_of
from lowbit.recode import recode
from lowbit.storage import EPS, Storage
from lowbit.tensors import plain_tensor

if TYPE_CHECKING:
    from lowbit.optim.base import Optimizer
    from lowbit.optim.hyperparameters import Group


def entry_for(optimizer: Optimizer, param: torch.Tensor, number: int, group: Group) -> Entry:
    """The parameter's live state, checked. It has no slots if there is none yet."""
    if not (state := optimizer.state.get(param)):
        return Entry(Storage((), None), {}, 0, number, {})
    refresh_shape(state, param)
    try:
        return read(optimizer, state, param, number, group)
    except ValueError as error:
        raise ValueError(f"bad state for {optimizer._describe(number)}: {error}") from None


def read(optimizer: Optimizer, state: Any, param: torch.Tensor, number: int, group: Group) -> Entry:
    needed, counts = optimizer.rule(group).slots, optimizer._torch_counts_steps(group)
    return read_entry(state, param, number, optimizer._slots_for(group), needed, counts)


def converted(
    optimizer: Optimizer, entry: Entry, target: Storage, param: torch.Tensor, group: Group
) -> Entry:
    """A copy of the entry in another storage, where the parameter's state is kept."""
    eps = optimizer.scalars(group, entry.step + 1).get(EPS, 0.0)
    backend, offload = optimizer.defaults["backend"], optimizer.defaults["offload"]
    home = home_of(param.device, offload)
    # Converting on the parameter's device gives the same result with and without offload.
    device = home if entry.storage.buffers == target.buffers else param.device
    tensors = recode(entry.tensors, entry.storage, target, shard_of(param), device, backend, eps)
    residual = {key: plain_tensor(x, x.dtype, home, True) for key, x in entry.residual.items()}
    return entry._replace(storage=target, tensors=tensors, residual=residual).at_home(
        param, offload
    )


def state_of(optimizer: Optimizer, entry: Entry, param: torch.Tensor) -> dict[str, Any]:
    offload = optimizer.defaults["offload"]
    return entry.at_home(param, offload).to_state(param, offload)
