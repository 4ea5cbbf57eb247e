"""A post-accumulate hook that runs after all others, even those that are registered later.

A gradient mode rounds or spends the gradient, so every hook that reduces it must come first.
transformers' tensor parallelism, for one, registers its hooks only at the first forward pass.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeAlias

import torch
from torch.utils.hooks import RemovableHandle

Hook: TypeAlias = Callable[[torch.Tensor], None]

_EARLIER_HOOKS_ID = -1  # torch's own ids count up from 0


class _Hooks(OrderedDict[int, Hook]):
    """Stands in for torch's dict of a tensor's hooks, and keeps one of them at the end."""

    last_id: int | None = None

    def __setitem__(self, hook_id: int, hook: Hook) -> None:
        super().__setitem__(hook_id, hook)
        if self.last_id is not None and self.last_id in self:
            # Autograd reads the plain dict underneath, which `move_to_end` does not reorder.
            super().__setitem__(self.last_id, self.pop(self.last_id))


def register_last_hook(param: torch.Tensor, hook: Hook) -> RemovableHandle:
    """Like `param.register_post_accumulate_grad_hook(hook)`, but the hook stays the last."""
    hooks = param._post_accumulate_grad_hooks
    if not isinstance(hooks, _Hooks):
        earlier, hooks = hooks, _Hooks()
        if earlier:  # their handles remove them from that dict, so it has to stay in use
            hooks[_EARLIER_HOOKS_ID] = partial(_run_all, earlier)
        param._post_accumulate_grad_hooks = hooks
    handle: RemovableHandle = param.register_post_accumulate_grad_hook(hook)
    hooks.last_id = handle.id
    return handle


def _run_all(hooks: Mapping[int, Hook], param: torch.Tensor) -> None:
    for hook in list(hooks.values()):  # a hook may remove itself
        hook(param)
