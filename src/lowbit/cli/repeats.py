"""Shortens a dry run: a layer that repeats an earlier one only takes the memory that it took."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowbit.cli.timeline import Timeline


def skip_repeated_layers(model: nn.Module, timeline: Timeline) -> None:
    """Of each kind of layer in a stack, the first three and the last really run.

    Memory changes by the same amount from each to the next, so no peak lies between those. The
    very first is no pattern for the rest, since its input may need no gradient.
    """
    for stack in model.modules():
        if not isinstance(stack, nn.ModuleList):
            continue
        kinds = defaultdict(list)
        for position, layer in enumerate(stack):
            kinds[_signature(layer)].append(position)
        for positions in kinds.values():
            if len(positions) > 4:
                pattern = _Pattern([stack[x] for x in positions[3:-1]], timeline)
                pattern.measure(stack[positions[1]], stack[positions[1] + 1])


def _signature(layer: nn.Module) -> tuple[object, ...]:
    """Switches and names tell apart such layers as those with a sliding window."""
    settings = [
        (type(module), key, value)
        for module in layer.modules()
        for key, value in vars(module).items()
        if isinstance(value, bool | str)
    ]
    return (*settings, *((x.shape, x.requires_grad) for x in layer.parameters()))


class _Pattern:
    """Measures what one layer leaves in memory for backward, and has its followers do that."""

    def __init__(self, followers: list[nn.Module], timeline: Timeline) -> None:
        self._followers, self._timeline = followers, timeline
        self._before, self._is_plain = 0, False

    def measure(self, layer: nn.Module, next_layer: nn.Module) -> None:
        """From one layer's start to the next one's, by when an input that is not saved is freed."""
        self._hooks = [
            layer.register_forward_pre_hook(self._start),
            layer.register_forward_hook(self._look_at_output),
            next_layer.register_forward_pre_hook(self._finish),
        ]

    def _start(self, *_: object) -> None:
        self._before = self._timeline.live

    def _look_at_output(self, _: nn.Module, args: tuple[Any, ...], output: object) -> None:
        """Only a layer that maps its first argument to a tensor like it can be left out."""
        if args and isinstance(args[0], Tensor) and isinstance(output, Tensor):
            self._is_plain = (args[0].shape, args[0].dtype) == (output.shape, output.dtype)

    def _finish(self, *_: object) -> None:
        for hook in self._hooks:  # checkpointing will call the layers again
            hook.remove()
        saved = self._timeline.live - self._before
        for layer in self._followers if self._is_plain and saved >= 0 else ():
            vars(layer).update(
                forward=partial(_stand_in, layer, saved), gradient_checkpointing=False
            )


def _stand_in(layer: nn.Module, saved: int, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    return _Ballast.apply(saved, hidden, *layer.parameters())  # type: ignore[no-untyped-call]


class _Ballast(torch.autograd.Function):
    """Holds a number of bytes until backward, and then gives each parameter a gradient.

    The gradients are views of one element. The layers that really run show what a new one takes.
    """

    @staticmethod
    def forward(ctx: Any, saved: int, hidden: Tensor, *params: Tensor) -> Tensor:
        ctx.held, ctx.params = hidden.new_empty(saved, dtype=torch.uint8), params
        return torch.empty_like(hidden)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        del ctx.held
        return None, grad, *(x.new_empty(()).expand_as(x) for x in ctx.params)
