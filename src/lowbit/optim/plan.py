"""What a step works out once for each kind of parameter, and the checks before a kernel runs."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from lowbit.backends import kernel_for
from lowbit.backends.base import Kernel
from lowbit.checkpoint.entry import is_plain
from lowbit.layout import Layout, real_view
from lowbit.options import Precision, is_pinned
from lowbit.step import Rule, step_graph
from lowbit.storage import Storage, TensorSpec, full_precision

_DTYPES = (
    *(torch.float32, torch.bfloat16, torch.float16, torch.float64),
    *(torch.complex64, torch.complex128),
)
_ORDINARY = (torch.nn.Parameter, torch.Tensor)


class Plan(NamedTuple):
    kernel: Kernel
    storage: Storage
    layout: Layout
    specs: tuple[TensorSpec, ...]

    def slot_tensors(self, state: Mapping[str, Any]) -> list[torch.Tensor] | None:
        """The state's tensors if they are exactly what the kernel expects, else None.

        Frameworks write straight into `state`, so this runs at every step.
        """
        found, device = [], self.kernel.device
        for key, dtype, shape in self.specs:
            tensor = state.get(key)
            if (
                type(tensor) is not torch.Tensor
                or tensor.dtype is not dtype
                or tensor.shape != shape
                or tensor.device != device
                or tensor.layout is not torch.strided
                or not tensor.is_contiguous()
            ):
                return None
            found.append(tensor)
        return found


class Planner:
    """The plans of groups with one rule, precision and back end. It holds no tensors."""

    def __init__(self, rule: Rule, precision: Precision, backend: str) -> None:
        self._rule, self._precision, self._backend = rule, precision, backend
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def plan_for(self, param: torch.Tensor, grad: torch.Tensor) -> Plan:
        kind = (param.shape, param.dtype, param.device, grad.dtype, is_pinned(param))
        if (plan := self._plans.get(kind)) is None:
            plan = self._plans[kind] = self._make(param, grad)
        return plan

    def _make(self, param: torch.Tensor, grad: torch.Tensor) -> Plan:
        dtype = full_precision(param.dtype)
        if param.dtype not in _DTYPES:
            raise ValueError(f"its dtype is {param.dtype}, which is none of {_DTYPES}")
        if grad.dtype not in _DTYPES or full_precision(grad.dtype) != dtype:
            raise ValueError(f"it is {param.dtype}, and its gradient is {grad.dtype}")
        storage = Storage(self._rule.slots, self._precision.encoding_for(param), dtype)
        rounding = self._precision.rounding if storage.block_size else "nearest"
        real = (param.dtype.to_real(), grad.dtype.to_real())
        graph = step_graph(self._rule, storage.simplest(), rounding, *real)
        layout = Layout.of(param.shape, param.is_complex())
        kernel = kernel_for(graph, param.device, self._backend, layout.row_length)
        return Plan(kernel, storage, layout, storage.specs(param.shape))


planner_for = lru_cache(maxsize=256)(Planner)


def usable_gradient(param: torch.Tensor, grad: torch.Tensor, takes_sparse: bool) -> torch.Tensor:
    """Check that a kernel can be given both, and return the gradient as plain dense values."""
    if type(param) not in _ORDINARY or type(grad) not in _ORDINARY:
        for tensor in (param, grad):
            if not is_plain(tensor):
                raise ValueError(f"a {type(tensor).__name__} is not supported, only plain tensors")
    if param.layout is not torch.strided:
        raise ValueError(f"its layout is {param.layout}, and only dense parameters are supported")
    if grad.layout is not torch.strided:
        if not takes_sparse:
            raise ValueError(
                "its gradient is sparse, which this optimizer does not support, like torch's; "
                "use sparse=False, or SGD"
            )
        grad = grad.to_dense()
    if grad._is_zerotensor():  # autograd's stand-in for zeros, which has no memory
        grad = torch.zeros((), dtype=grad.dtype, device=grad.device).expand(grad.shape)
    for tensor in (param, grad):
        if not tensor.untyped_storage().nbytes() and tensor.numel():
            raise ValueError("its memory, or its gradient's, has been freed")
    if grad.shape != param.shape or grad.device != param.device:
        raise ValueError(
            f"its gradient has shape {tuple(grad.shape)} on {grad.device}, "
            f"and the parameter is on {param.device}"
        )
    if param.is_neg() or param.is_conj():
        raise ValueError("it is a lazily negated or conjugated view")
    if not param.is_contiguous() and any(
        size > 1 and stride == 0 for size, stride in zip(param.shape, param.stride(), strict=True)
    ):
        raise ValueError("several of its elements share one memory location; clone it first")
    return grad.resolve_conj().resolve_neg() if grad.is_neg() or grad.is_conj() else grad


def kernel_tensors(plan: Plan, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(map(real_view, tensors)) if plan.storage.dtype.is_complex else tensors
