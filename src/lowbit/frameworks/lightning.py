"""A gradient mode under Lightning, which hands its module to `step` inside the closure."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from lowbit.gradients.in_backward import StepInBackward, refuse, refuse_clipping
from lowbit.gradients.mode import Mode
from lowbit.sharding import dtensors


@contextmanager
def following(closure: Any, mode: Mode, optimizer: Any) -> Iterator[Callable[[], Any]]:
    """The closure to step with. Lightning's clipping is refused in backward, and else logged."""
    # It runs the inner closure, which has forward and backward, and then clips.
    if getattr(getattr(closure, "func", None), "__name__", "") != "_wrap_closure":
        yield closure
        return
    module, *between, inner = closure.args
    trainer = module.trainer
    clips = _clips(trainer)

    def log(norm: Any) -> None:
        if module.automatic_optimization and norm is not None:
            whole = norm.full_tensor() if dtensors.is_dtensor(norm) else norm
            module.log("grad_norm_before_clipping", whole.float(), batch_size=1)

    def backward_and_log() -> Any:
        loss = inner()
        if grads := [param.grad for param in mode.listings if param.grad is not None]:
            log(torch.nn.utils.get_total_norm(grads))
        return loss

    if isinstance(mode, StepInBackward):
        check_suits_backward(trainer)
    earlier_norm = optimizer.grad_norm
    yield partial(closure.func, module, *between, backward_and_log) if clips else closure
    if not clips and optimizer.grad_norm is not earlier_norm:
        log(optimizer.grad_norm)


def check_suits_backward(trainer: Any) -> None:
    if _clips(trainer):
        setting = f"Lightning's gradient_clip_val={trainer.gradient_clip_val}"
        refuse_clipping(setting, "gradient_clip_val=None")
    if trainer.accumulate_grad_batches > 1:
        refuse(
            f"Lightning's accumulate_grad_batches={trainer.accumulate_grad_batches}",
            ", or set it to 1",
        )


def _clips(trainer: Any) -> bool:
    return 0 < (trainer.gradient_clip_val or 0) < math.inf
