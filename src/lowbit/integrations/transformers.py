"""Hugging Face's Trainer."""

from typing import Any

import torch

from lowbit.optim.adam import AdamW

__all__ = ["trainer_optimizer"]


def trainer_optimizer(args: Any, **options: Any) -> tuple[type[AdamW], dict[str, Any]]:
    """The value for Trainer's `optimizer_cls_and_kwargs`: lowbit's AdamW, set from `args`.

    Trainer itself passes none of `args` to such a class. This forwards the learning rate, the
    betas, eps and the weight decay, as they are now. `options` are AdamW's other arguments.

        Trainer(model, args, optimizer_cls_and_kwargs=trainer_optimizer(args, bits=8))
    """
    if not hasattr(args, "adam_epsilon"):
        raise TypeError(f"trainer_optimizer takes TrainingArguments, not a {type(args).__name__}")
    forwarded = {
        "lr": args.learning_rate,
        "betas": (args.adam_beta1, args.adam_beta2),
        "eps": args.adam_epsilon,
        "weight_decay": args.weight_decay,
    }
    if twice := forwarded.keys() & options.keys():
        raise TypeError(f"{twice.pop()} comes from the TrainingArguments; set it there")
    AdamW([torch.empty(0)], **forwarded, **options)  # a mistake raises now, not inside train()
    return AdamW, forwarded | options
