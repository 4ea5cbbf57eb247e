"""What cannot be right under ZeRO, torch's or DeepSpeed's, where each rank steps its own share.

Neither leaves a mark on the optimizer or its parameters, so these checks ask who is calling.
"""

from collections.abc import Sequence

from lowbit.engine.rule import TotalsRule
from lowbit.engine.tracing import needs_whole_tensors
from lowbit.state.callers import is_called_from
from lowbit.state.optimizer_view import Group, OptimizerView

_TORCH, _DEEPSPEED = "torch.distributed.optim.zero_redundancy_optimizer", "deepspeed.runtime."
#: The modules whose optimizers join parameters into flat tensors.
_FLATTENING = tuple(_DEEPSPEED + x for x in ("zero.", "bf16_optimizer", "fp16.fused_optimizer"))


def check_step(view: OptimizerView, groups: Sequence[Group], limit: float | None) -> None:
    """Raise if a step of these groups cannot be right under the wrapper that is asking for it."""
    if limit is not None and is_called_from((_TORCH, _DEEPSPEED)):
        raise RuntimeError(
            "under ZeRO, max_grad_norm would see only this rank's gradients; clip with "
            "DeepSpeed's gradient_clipping, or for ZeroRedundancyOptimizer with clip_grad_norm_"
        )
    rules = list(map(view.algorithm.rule, groups))
    if any(isinstance(x, TotalsRule) for x in rules) and is_called_from((_TORCH, *_FLATTENING)):
        raise RuntimeError(
            f"{view.name} needs sums over all parameters, and under ZeRO each rank's optimizer "
            "sees only its own share; use FSDP2 or plain DDP"
        )
    if is_called_from(_FLATTENING) and any(map(needs_whole_tensors, rules)):
        name = view.name + " with factored=True" * any(x.get("factored") for x in groups)
        raise RuntimeError(
            f"{name} needs each tensor whole, and DeepSpeed hands it flat partitions with no "
            "tensor boundaries; use FSDP2, or an elementwise optimizer such as plain AdamW"
        )


def check_gradient_mode(name: str) -> None:
    if is_called_from((_DEEPSPEED,)):
        raise RuntimeError(
            f"{name} cannot work with DeepSpeed, which takes the gradients itself; use FSDP2, or "
            "train without the mode"
        )


def fills_in_defaults() -> bool:
    """Is ZeroRedundancyOptimizer the caller? It gives its arguments to every group."""
    return is_called_from((_TORCH,))
