"""A post-accumulate hook that runs after all others, even those that are registered later.

A gradient mode rounds or spends the gradient, so every hook that reduces it must finish first.
transformers' tensor parallelism, for one, registers its hooks only at the first forward pass.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeAlias

import torch
from torch.utils.hooks import RemovableHandle

from lowbit.sharding.dtensors import has_ranks
from lowbit.state.torch_private import TorchDispatchMode, wait_for_collective

Hook: TypeAlias = Callable[[torch.Tensor], None]

_EARLIER_HOOKS_ID = -1  # torch's own ids count up from 0


class _Hooks(OrderedDict[int, Hook]):
    """Stands in for torch's dict of a tensor's hooks, and keeps one of them at the end."""

    last_id: int | None = None

    def __setitem__(self, hook_id: int, hook: Hook) -> None:
        super().__setitem__(hook_id, partial(_run_to_their_end, {hook_id: hook}))
        if self.last_id is not None and self.last_id in self:
            # Autograd reads the plain dict underneath, which `move_to_end` does not reorder.
            super().__setitem__(self.last_id, self.pop(self.last_id))

    def values(self) -> Any:
        """A copy, because FSDP2 loops over them while a mode's hook may remove itself."""
        return list(super().values())


class _WaitingForCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.namespace == "c10d" and not func.__name__.startswith(("send", "recv")):
            wait_for_collective(result)
        return result


def register_last_hook(param: torch.Tensor, hook: Hook) -> RemovableHandle:
    """Like `param.register_post_accumulate_grad_hook(hook)`, but the hook stays the last."""
    hooks = param._post_accumulate_grad_hooks
    if not isinstance(hooks, _Hooks):
        earlier, hooks = hooks, _Hooks()
        if earlier:  # their handles remove them from that dict, so it has to stay in use
            hooks[_EARLIER_HOOKS_ID] = partial(_run_to_their_end, earlier)
        param._post_accumulate_grad_hooks = hooks
    handle: RemovableHandle = param.register_post_accumulate_grad_hook(hook)
    hooks.last_id = handle.id
    OrderedDict.__setitem__(hooks, handle.id, hook)  # without the wrapper that the others get
    return handle


def _run_to_their_end(hooks: Mapping[int, Hook], param: torch.Tensor) -> None:
    """One may start an asynchronous `all_reduce` of the gradient that the last hook will read."""
    own: Any = param._post_accumulate_grad_hooks
    waiting: Any = _WaitingForCollectives if has_ranks() and own.last_id in own else nullcontext
    with waiting():
        for hook in list(hooks.values()):  # a hook may remove itself
            hook(param)
