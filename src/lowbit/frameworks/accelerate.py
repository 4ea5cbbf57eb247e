"""The settings of Accelerate's under which our optimizer cannot be right."""

import sys
from typing import Any

from lowbit.gradients.in_backward import refuse


class GuardedDefaults:
    """An optimizer's `defaults`, a plain dict, which Accelerate may not read to replace it.

    Under ZeRO-Offload, Accelerate by default builds a DeepSpeedCPUAdam from those defaults, and
    drops the optimizer without calling any of its methods. So this read is our only chance.
    """

    def __get__(self, optimizer: object, owner: type | None = None) -> dict[str, Any]:
        if sys._getframe(1).f_code.co_name == "map_pytorch_optim_to_deepspeed":
            raise RuntimeError(
                f"under ZeRO-Offload, Accelerate would replace lowbit's {type(optimizer).__name__} "
                "with DeepSpeedCPUAdam, which has fp32 state and another update; add "
                '"zero_force_ds_cpu_optimizer": false to the DeepSpeed config to keep it'
            )
        try:
            defaults: dict[str, Any] = optimizer.__dict__["defaults"]
        except KeyError:  # Fabric's wrapper has none, and looks further on an AttributeError
            raise AttributeError("defaults") from None
        return defaults

    def __set__(self, optimizer: object, defaults: dict[str, Any]) -> None:
        optimizer.__dict__["defaults"] = defaults


def check_suits_backward(accelerator: Any) -> None:
    if (count := accelerator.gradient_accumulation_steps) > 1:
        refuse(f"Accelerate's gradient_accumulation_steps={count}", ", or set it to 1")
    if accelerator.scaler is not None:
        refuse("a GradScaler, which mixed_precision='fp16' brings")
