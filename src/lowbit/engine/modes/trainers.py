"""What a running trainer expects to happen to the gradients, which a mode has taken from it.

A trainer clips `.grad` and logs its norm. In a mode it would find none, so the mode does both.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from lowbit.state.contents import Contents


class Trainer:
    """One whose optimizer has these parameters. Each subclass knows one framework.

    Attributes:
        limit: the norm that it clips to, or None.
        setting: the name of that limit, and `switched_off` how to do without it.
        logs_norm: whether it asks for the norm even when it does not clip.
    """

    setting: str
    switched_off: str
    logs_norm = False

    def __init__(self, trainer: Any, limit: float | None) -> None:
        self._trainer = trainer
        self.limit = float(limit) if limit and 0 < limit < math.inf else None

    def conflict(self, contents: Contents) -> str | None:
        """The end of the sentence "this mode cannot work with ...", if no mode can."""
        return None

    def provide_norm(self, norm: Callable[[], torch.Tensor | None]) -> None:
        """It may call this method of the mode, between backward and the step."""

    def note_norm(self, norm: torch.Tensor) -> None:
        """The step has clipped gradients with that norm."""


class HuggingFace(Trainer):
    setting, switched_off = "Trainer's max_grad_norm", "TrainingArguments(max_grad_norm=0)"
    logs_norm = True

    @staticmethod
    def of(trainer: Any, contents: Contents) -> Trainer | None:
        found = HuggingFace(trainer, trainer.args.max_grad_norm)
        return found if _steps_any_of([trainer.optimizer], contents) else None

    def conflict(self, contents: Contents) -> str | None:
        if self._trainer.args.gradient_accumulation_steps > 1 and any(
            hasattr(param, "_replicated_grad_hook_registered") for param in contents.params()
        ):
            return (
                "Trainer's gradient accumulation on parameters that were added after sharding: "
                "Trainer averages those over ranks only in the last micro-batch, and the earlier "
                "gradients are gone by then. Set gradient_accumulation_steps=1, or shard these "
                "parameters too"
            )
        return None

    def provide_norm(self, norm: Callable[[], torch.Tensor | None]) -> None:
        """Trainer logs what its accelerator's `clip_grad_norm_` returns."""
        accelerator = self._trainer.accelerator
        if not isinstance(accelerator.clip_grad_norm_, _WithTakenGradients):
            accelerator.clip_grad_norm_ = _WithTakenGradients(accelerator.clip_grad_norm_)
        accelerator.clip_grad_norm_.norm_of_taken = weakref.WeakMethod(norm)


class _WithTakenGradients:
    """`Accelerator.clip_grad_norm_`, whose result also counts what a mode has taken."""

    def __init__(self, clip: Callable[..., Any]) -> None:
        self._clip = clip
        self.norm_of_taken: Callable[[], Callable[[], torch.Tensor | None] | None] = lambda: None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        of_rest, method = self._clip(*args, **kwargs), self.norm_of_taken()
        if method is None or (of_taken := method()) is None:
            return of_rest
        return of_taken if of_rest is None else of_taken.hypot(of_rest.to(of_taken))


class Lightning(Trainer):
    setting, switched_off = "Lightning's gradient_clip_val", "gradient_clip_val=None"

    @staticmethod
    def of(trainer: Any, contents: Contents) -> Trainer | None:
        found = Lightning(trainer, trainer.gradient_clip_val)
        return found if _steps_any_of(trainer.optimizers, contents) else None

    def conflict(self, contents: Contents) -> str | None:
        if self.limit and self._trainer.gradient_clip_algorithm == "value":
            return (
                "Lightning's clipping by value: it would find no gradients. Set "
                "gradient_clip_val=None, or clip by norm and use quantize_gradients"
            )
        owner = self._trainer.lightning_module.configure_gradient_clipping.__module__
        is_custom = not owner.startswith(("lightning.", "pytorch_lightning."))
        if is_custom and contents.defaults["max_grad_norm"] is None:
            return (
                "a module's own configure_gradient_clipping: it would find no gradients. Remove "
                "it, or give the lowbit optimizer max_grad_norm"
            )
        return None

    def note_norm(self, norm: torch.Tensor) -> None:
        module = self._trainer.lightning_module
        if module.automatic_optimization:
            module.log("grad_norm_before_clipping", norm.float(), batch_size=1)


def _steps_any_of(optimizers: Iterable[Any], contents: Contents) -> bool:
    """A trainer's optimizer may be wrapped in any way, and is None until training has begun."""
    groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
    return not set(contents.params()).isdisjoint(x for group in groups for x in group["params"])
