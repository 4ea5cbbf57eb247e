"""The wrappers of an optimizer: how to tell them, and what cannot be right under them."""

import sys
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

import torch

from lowbit.engine.rule import TotalsRule
from lowbit.engine.tracing import needs_whole_tensors
from lowbit.state.callers import is_called_from
from lowbit.state.contents import Contents, Group
from lowbit.state.options import clip_limit

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"
#: The modules whose optimizers join parameters into flat tensors.
_FLATTENING = (
    "deepspeed.runtime.zero.",
    "deepspeed.runtime.bf16_optimizer",
    "deepspeed.runtime.fp16.fused_optimizer",
)
#: The wrappers that hand each step on without reading a gradient.
_TRANSPARENT_WRAPPERS = ("AcceleratedOptimizer", "_FabricOptimizer", "LightningOptimizer")


def has_any_fsdp1(params: Iterable[torch.Tensor]) -> bool:
    return any(map(hasattr, params, repeat("_fsdp_flattened")))


def check_not_fsdp1(param: torch.Tensor) -> None:
    if has_any_fsdp1([param]):
        raise ValueError(
            "FSDP1 (FullyShardedDataParallel) would corrupt checkpoints of low-bit state; "
            "use FSDP2, torch.distributed.fsdp.fully_shard"
        )


def check_step(contents: Contents, groups: Sequence[Group]) -> None:
    """Raise if a step of these groups cannot be right under the wrapper that is asking for it."""
    if clip_limit(contents.defaults) is not None and is_called_from((_ZERO, "deepspeed.runtime.")):
        raise RuntimeError(
            "under ZeRO, max_grad_norm would see only this rank's gradients; clip with "
            "DeepSpeed's gradient_clipping, or for ZeroRedundancyOptimizer with clip_grad_norm_"
        )
    rules = list(map(contents.algorithm.rule, groups))
    if any(isinstance(x, TotalsRule) for x in rules) and is_called_from((_ZERO, *_FLATTENING)):
        raise RuntimeError(
            f"{contents.name} needs sums over all parameters, and under ZeRO each rank's optimizer "
            "sees only its own share; use FSDP2 or plain DDP"
        )
    if is_called_from(_FLATTENING) and any(map(needs_whole_tensors, rules)):
        name = contents.name + " with factored=True" * any(x.get("factored") for x in groups)
        raise RuntimeError(
            f"{name} needs each tensor whole, and DeepSpeed hands it flat partitions with no "
            "tensor boundaries; use FSDP2, or an elementwise optimizer such as plain AdamW"
        )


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


def fills_in_defaults() -> bool:
    """Is ZeroRedundancyOptimizer the caller? It gives its arguments to every group."""
    return is_called_from((_ZERO,))


def unwrapped(optimizer: object, only_transparent: bool = False) -> object:
    """The optimizer inside the wrappers of Accelerate, Lightning, DeepSpeed, ZeRO and the like.

    With `only_transparent`, it stops at any wrapper that may work on the gradients.
    """
    while not only_transparent or _is_transparent(optimizer):
        inner = (getattr(optimizer, name, None) for name in ("optimizer", "optim"))
        found = next((x for x in inner if hasattr(x, "param_groups")), optimizer)
        if found is optimizer:
            break
        optimizer = found
    return optimizer


def _is_transparent(wrapper: object) -> bool:
    return any(kind.__name__ in _TRANSPARENT_WRAPPERS for kind in type(wrapper).__mro__)
