"""What stands for a gradient after its parameter has stepped in backward."""

import warnings
from typing import Any

import torch
from torch import Tensor

from lowbit.backends.staging import Queue, has_own_memory
from lowbit.engine.params_to_step import Factor
from lowbit.gradients.gradient_tensor import Holder, Source
from lowbit.sharding.dtensors import has_ranks
from lowbit.state.storage import full_precision
from lowbit.state.torch_private import is_in_backward

USE_SUMS = "Use quantize_gradients, which is gradients='quantized' or --gradients quantized"
_aten = torch.ops.aten
#: With one of these, DDP takes a gradient into its bucket.
_INTO_BUCKETS = (_aten.mul.out, _aten.div.out, _aten.copy_.default)
_TOO_LATE = {
    "scaled": "clipping or scaling a gradient has no effect",
    "used": "a gradient's values read as zeros, and changing them has no effect",
    "discarded": "zero_grad() before step() discards nothing",
}


class LateUses:
    """Warns, once for each kind, of what a program does to gradients that have been spent."""

    def __init__(self) -> None:
        self._warned_of: set[str] = set()
        self._last_factor: Factor = 1.0
        self._arriving: list[tuple[Any, Tensor]] = []  # factors from a GPU, each with its event

    def warn(self, kind: str) -> None:
        if kind not in self._warned_of:
            self._warned_of.add(kind)
            warnings.warn(
                f"step_in_backward has stepped the weights by the end of backward, so "
                f"{_TOO_LATE[kind]}. {USE_SUMS}, to work on gradients before the step",
                stacklevel=1,
            )

    def note_factor(self, factor: Factor) -> None:
        """Clipping multiplies by 1 when it has nothing to do. A GPU is not waited for."""
        if isinstance(factor, float) or not has_own_memory(factor.device):
            if factor != 1:
                self.warn("scaled")
        elif factor is not self._last_factor and "scaled" not in self._warned_of:
            self._last_factor, on_host = factor, factor.to("cpu", non_blocking=True)
            self._arriving.append((Queue(factor.device, current=True).mark(), on_host))

    def check_arrived_factors(self) -> None:
        self._last_factor = 1.0  # the program may write to it and use it again
        while self._arriving and self._arriving[0][0].query():
            self.note_factor(float(self._arriving.pop(0)[1]))


class SpentGradient(Holder):
    """It has no values, and knows their L2 norm, so that a trainer logs the truth.

    Attributes:
        is_zeroed: the program has set it to zero, as `zero_grad(set_to_none=False)` does.
        is_used: the program has asked for its values, or has tried to change them.
    """

    def __init__(self, gradient: Tensor, norm: Tensor | None, late_uses: LateUses) -> None:
        """Give the norm if the step has found it."""
        super().__init__(gradient)
        self._norm = _norm_of(gradient) if norm is None else norm
        self._late_uses = late_uses
        self.is_zeroed = self.is_used = False

    def check(self, operation: Any) -> None:
        # A DTensor's `full_tensor` only reads, as for a log.
        if "c10d" in operation.namespace and "all_gather_into_tensor" not in operation.__name__:
            _refuse("a collective on .grad, such as all_reduce", "averaged")
        if "unscale" in operation.__name__:
            _refuse("a GradScaler", "unscaled")
        if operation in _INTO_BUCKETS and has_ranks() and is_in_backward():
            _refuse("DistributedDataParallel", "averaged")
        self.is_used = True
        self._late_uses.warn("used")

    def values(self) -> Tensor:
        return torch.zeros_like(self.like, device=self.device)

    def assign(self, values: Tensor, source: Source) -> None:
        """`check` has warned."""

    def add(self, values: Tensor, alpha: float) -> None:
        """The mode's hook refuses a second gradient. If none runs, `step()` warns."""
        self.is_used = True

    def scale(self, factor: Factor) -> None:
        self._late_uses.note_factor(factor)

    def zero(self) -> None:
        self.is_zeroed = True

    def norm(self) -> Tensor:
        return self._norm


def _norm_of(gradient: Tensor) -> Tensor:
    # In fp16 it could overflow. For bf16, a CPU would first make a wide copy.
    is_wide_enough = gradient.is_cpu and gradient.dtype is torch.bfloat16
    dtype = None if is_wide_enough else full_precision(gradient.dtype)
    norm: Tensor = torch.linalg.vector_norm(gradient.to_dense(), dtype=dtype)
    return norm


def _refuse(conflict: str, done_later: str) -> None:
    raise RuntimeError(
        f"step_in_backward cannot work with {conflict}: weights have stepped with gradients that "
        f"were not yet {done_later}. Load them again. {USE_SUMS}"
    )
