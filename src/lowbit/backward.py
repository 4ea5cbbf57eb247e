"""Two ways to spend less memory on gradients."""

from __future__ import annotations

import torch

from lowbit.gradients.in_backward import StepInBackward
from lowbit.gradients.mode import Mode
from lowbit.gradients.summing import QuantizeGradients
from lowbit.optim.wrapped import lowbit_optimizer_in


class Handle:
    """Ends a gradient mode: call `remove()`, or use it in a `with` statement.

    The mode also ends when another optimizer starts one on any of the same parameters.
    """

    def __init__(self, kind: type[Mode], opt: torch.optim.Optimizer) -> None:
        optimizer = lowbit_optimizer_in(opt, kind.name, only_transparent=True)
        self._mode = kind(optimizer.step_engine, optimizer.current_view)

    def remove(self) -> None:
        """Gradients are plain tensors again, as are any that were waiting for a step."""
        self._mode.remove()

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def step_in_backward(opt: torch.optim.Optimizer) -> Handle:
    """Step each parameter as soon as its gradient is complete, and then free the gradient.

    Keep the usual loop, `opt.step()` included; the result is the same to the bit. Until then,
    `.grad` holds a spent gradient, which knows only its norm. Clipping, changing or discarding it
    comes too late, and warns. A checkpointed function must not read a detached weight of a later
    layer: when it is recomputed, that one has stepped. On a CPU, short vectors such as biases
    step together at the end of backward.

    Args:
        opt: a lowbit optimizer, or a framework's wrapper of one.

    Raises:
        RuntimeError: with `max_grad_norm`, DDP, a GradScaler, or a CUDA graph's capture. At a
            parameter's second gradient before `step()`, as with gradient accumulation. In
            `step()`, if a hyperparameter has changed since backward.

    Examples:
        >>> import lowbit
        >>> weight = torch.nn.Parameter(torch.zeros(2))
        >>> optimizer = lowbit.SGD([weight], lr=0.5)
        >>> with lowbit.step_in_backward(optimizer):
        ...     weight.sum().backward()
        ...     print(weight.tolist(), round(weight.grad.norm().item(), 2))
        ...     optimizer.step()
        [-0.5, -0.5] 1.41
    """
    return Handle(StepInBackward, opt)


def quantize_gradients(opt: torch.optim.Optimizer) -> Handle:
    """Add each gradient to a sum of one byte per element, without bias, and then free it.

    The sum is in `.grad`, where it can be clipped, scaled, masked or averaged as any gradient can.
    `opt.step()` reads the sums and clears them. Several micro-batches may come first, each of
    which adds a little rounding noise.

    Args:
        opt: a lowbit optimizer, or a framework's wrapper of one.

    Raises:
        RuntimeError: with DeepSpeed, or at a CUDA graph's capture.

    Examples:
        >>> import lowbit
        >>> weight = torch.nn.Parameter(torch.zeros(64, 64))
        >>> optimizer = lowbit.SGD([weight], lr=0.5)
        >>> with lowbit.quantize_gradients(optimizer):
        ...     for micro_batch in range(2):
        ...         weight.sum().backward()
        ...     optimizer.step()
        >>> weight.unique().tolist()
        [-1.0]
    """
    return Handle(QuantizeGradients, opt)
