"""A recipe under Hugging Face's Trainer: the callback and the checks of `attach` and `patch`."""

import math
from functools import cache
from typing import Any

from lowbit.frameworks.wrappers import unwrapped
from lowbit.gradients.in_backward import StepInBackward, refuse, refuse_clipping
from lowbit.gradients.mode import Mode, mode_of
from lowbit.sharding import dtensors


@cache
def mode_callback() -> type:
    """The callback's class. This imports transformers."""
    from transformers import TrainerCallback

    class LowbitGradientMode(TrainerCallback):  # type: ignore[misc]
        """Refuses what cannot step in backward, and has the optimizer's limit replace Trainer's."""

        _trainers_limit: float | None = None  # while it is out of force

        def on_train_begin(self, args: Any, *_: Any, optimizer: Any, **others: Any) -> None:
            self.on_pre_optimizer_step(args)  # an earlier run may have failed in mid-step
            if isinstance(mode := _mode_in(optimizer), StepInBackward):
                _check_suits_backward(args, optimizer, mode)

        def on_step_begin(self, args: Any, *_: Any, optimizer: Any, **others: Any) -> None:
            ours: Any = unwrapped(optimizer)
            is_limited = _mode_in(ours) and (ours.defaults["max_grad_norm"] or math.inf) < math.inf
            if is_limited and self._trainers_limit is None:
                # With this, Trainer still logs the norm.
                self._trainers_limit, args.max_grad_norm = args.max_grad_norm or 0.0, math.inf

        def on_pre_optimizer_step(self, args: Any, *_: Any, **others: Any) -> None:
            if self._trainers_limit is not None:
                args.max_grad_norm, self._trainers_limit = self._trainers_limit, None

        on_train_end = on_pre_optimizer_step

    return LowbitGradientMode


def _mode_in(optimizer: object) -> Mode | None:
    engine = getattr(unwrapped(optimizer), "step_engine", None)
    return mode_of(engine) if engine else None


def unsuited_sharder(trainer: Any) -> str | None:
    """The name of what this trainer shards its model with, if that cannot hold 8-bit weights."""
    if trainer.is_deepspeed_enabled:
        return "DeepSpeed"
    is_fsdp1 = trainer.is_fsdp_enabled and not getattr(trainer.accelerator, "is_fsdp2", False)
    return "FSDP1" if is_fsdp1 else None


def check_arguments_suit_backward(args: Any) -> None:
    if 0 < (args.max_grad_norm or 0) < math.inf:
        setting = f"Trainer's max_grad_norm={args.max_grad_norm}"
        refuse_clipping(setting, "TrainingArguments(max_grad_norm=0)")
    if (count := args.gradient_accumulation_steps) > 1:
        refuse(f"Trainer's gradient_accumulation_steps={count}", ", or set it to 1")


def _check_suits_backward(args: Any, optimizer: Any, mode: Mode) -> None:
    check_arguments_suit_backward(args)
    if getattr(optimizer, "scaler", None) is not None:
        refuse("a GradScaler, which Trainer's fp16=True brings")
    if args.world_size > 1 and not any(map(dtensors.is_dtensor, mode.listings)):
        refuse("DistributedDataParallel")
