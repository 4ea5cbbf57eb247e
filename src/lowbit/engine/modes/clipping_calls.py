"""Notices a program's own calls of `clip_grad_norm_`, which find no gradients in a mode."""

from collections.abc import Callable, Iterable
from functools import cache, wraps
from typing import Any

import torch
from torch.nn import utils

#: It is given the parameters, the limit, and the `stacklevel` that makes a warning name the caller.
Listener = Callable[[list[torch.Tensor], float, int], None]


@cache
def listen(listener: Listener) -> None:
    """From now on, call it whenever torch clips gradients by their norm.

    A program may have imported `clip_grad_norm_` by name, so wrapping that would miss calls. Each
    call ends in the private function that is wrapped here. Its public name is bound separately.
    """
    for module, name, stacklevel in [
        (utils.clip_grad, "_clip_grads_with_norm_", 5),
        (utils, "clip_grads_with_norm_", 3),
    ]:
        if original := getattr(module, name, None):
            setattr(module, name, _announced(original, listener, stacklevel))


def _announced(
    clip: Callable[..., None], listener: Listener, stacklevel: int
) -> Callable[..., None]:
    @wraps(clip)
    def announce_and_clip(
        parameters: torch.Tensor | Iterable[torch.Tensor],
        max_norm: float,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        params = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if not torch.compiler.is_compiling():
            listener(params, max_norm, stacklevel)
        clip(params, max_norm, *args, **kwargs)

    return announce_and_clip
