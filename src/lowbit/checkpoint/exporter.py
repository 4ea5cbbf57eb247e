"""Write an optimizer's state the way its torch namesake would have."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from lowbit.checkpoint import VERSION_KEY, live
from lowbit.options import CODEBOOKS, SAVED_OPTIONS

if TYPE_CHECKING:
    from lowbit.optim.base import Optimizer

_OURS = (*SAVED_OPTIONS, CODEBOOKS, VERSION_KEY)


def dense_state_dict(optimizer: Optimizer) -> dict[str, Any]:
    groups = [
        {key: value for key, value in group.items() if key not in _OURS}
        for group in optimizer.state_dict()["param_groups"]
    ]
    ids = [saved_id for group in groups for saved_id in group["params"]]
    state = {}
    for (number, i, param), saved_id in zip(optimizer._numbered(), ids, strict=True):
        if not optimizer.state.get(param):
            continue
        group = optimizer.param_groups[i]
        entry = live.entry_for(optimizer, param, number, group)
        entry = entry._replace(residual={})
        entry = live.converted(
            optimizer, entry, replace(entry.storage, encoding=None), param, group
        )
        if entry.tensors:
            step = torch.tensor(entry.step, dtype=torch.float32, device="cpu")
            counted = {"step": step} if optimizer._torch_counts_steps(group) else {}
            state[saved_id] = {**counted, **entry.placed_like(param)}
    return {"state": state, "param_groups": groups}
