"""What a step works out once for each kind of parameter, and the checks before a kernel runs."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from lowbit.backends import kernel_for
from lowbit.backends.base import Kernel
from lowbit.checkpoint.entry import is_plain
from lowbit.expr import Graph
from lowbit.layout import Layout
from lowbit.options import Precision, is_pinned
from lowbit.rule import Rule, TwoPassRule
from lowbit.step import Operands, first_pass_graph, gradient_storage, squares_graph, step_graph
from lowbit.storage import Encoding, Storage, TensorSpec, full_precision
from lowbit.weight import RESIDUALS, Residual, Weight

_DTYPES = (
    *(torch.float32, torch.bfloat16, torch.float16, torch.float64),
    *(torch.complex64, torch.complex128),
)
_ORDINARY = (torch.nn.Parameter, torch.Tensor)
_RESIDUAL_KEYS = frozenset(residual.key for residual in RESIDUALS.values())


class Kernels(NamedTuple):
    step: Kernel
    first_pass: Kernel | None  # of a `TwoPassRule`
    squares: Kernel | None  # of the gradient, where it is clipped


class Plan(NamedTuple):
    kernels: Kernels
    storage: Storage
    residual: Residual | None
    layout: Layout
    specs: tuple[TensorSpec, ...]  # of the state, in the order that the kernel takes them

    def state_tensors(self, state: Mapping[str, Any]) -> list[torch.Tensor] | None:
        """The state's tensors if they are exactly what the kernel expects, else None.

        Frameworks write straight into `state`, so this runs at every step.
        """
        found, device = [], self.kernels.step.device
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
        # Left in place, one that is no longer kept up would come back stale.
        stale = self.residual is None and not _RESIDUAL_KEYS.isdisjoint(state)
        return None if stale else found


class Planner:
    """The plans of groups with one rule, precision and back end. It holds no tensors."""

    def __init__(
        self, rule: Rule, precision: Precision, backend: str, maximize: bool, clip: bool
    ) -> None:
        self.rule, self.precision, self._backend = rule, precision, backend
        self._switches = maximize, clip
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def plan_for(self, param: torch.Tensor, gradient: torch.dtype | Encoding) -> Plan:
        """With a gradient of that dtype, or quantized in that way."""
        kind = (param.shape, param.dtype, param.device, gradient, is_pinned(param))
        if (plan := self._plans.get(kind)) is None:
            plan = self._plans[kind] = self._make(param, gradient)
        return plan

    def _make(self, param: torch.Tensor, gradient: torch.dtype | Encoding) -> Plan:
        dtype, rule, precision = full_precision(param.dtype), self.rule, self.precision
        if isinstance(gradient, Encoding):
            stored = gradient_storage(dtype.to_real(), gradient)
        else:
            check_dtypes(param, gradient)
            stored = gradient_storage(gradient.to_real())
        storage = Storage(rule.slots, precision.encoding_for(param), dtype)
        weight = Weight.of(param.dtype, precision.master_bits)
        operands = Operands(weight, stored, storage.simplest(), *self._switches)
        layout = Layout.of(param.shape, param.is_complex())

        def build(graph: Graph) -> Kernel:
            return kernel_for(graph, param.device, self._backend, layout.row_length)

        rounding = precision.rounding if storage.block_size else "nearest"
        kernels = Kernels(
            build(step_graph(rule, operands, rounding)),
            build(first_pass_graph(rule, operands)) if isinstance(rule, TwoPassRule) else None,
            build(squares_graph(stored)) if operands.clip else None,
        )
        extra = [TensorSpec(*weight.residual, tuple(param.shape))] if weight.residual else []
        specs = (*extra, *storage.specs(param.shape))
        return Plan(kernels, storage, weight.residual, layout, specs)


planner_for = lru_cache(maxsize=256)(Planner)


def check_dtypes(param: torch.Tensor, gradient: torch.dtype) -> None:
    if param.dtype not in _DTYPES:
        raise ValueError(f"its dtype is {param.dtype}, which is none of {_DTYPES}")
    if gradient not in _DTYPES or full_precision(gradient) != full_precision(param.dtype):
        raise ValueError(f"it is {param.dtype}, and its gradient is {gradient}")


def check_parameter(param: torch.Tensor) -> None:
    """Raise ValueError unless a kernel can write to it."""
    _check_memory(param, "its")
    if param.is_neg() or param.is_conj():
        raise ValueError("it is a lazily negated or conjugated view")
    if not param.is_contiguous() and any(
        size > 1 and stride == 0 for size, stride in zip(param.shape, param.stride(), strict=True)
    ):
        raise ValueError("several of its elements share one memory location; clone it first")


def _check_memory(tensor: torch.Tensor, whose: str) -> None:
    if type(tensor) not in _ORDINARY and not is_plain(tensor):
        raise ValueError(f"a {type(tensor).__name__} is not supported, only plain tensors")
    if tensor.layout is not torch.strided:
        raise ValueError(f"{whose} layout is {tensor.layout}, and only dense tensors are supported")
    if not tensor.untyped_storage().nbytes() and tensor.numel():
        raise ValueError(f"{whose} memory has been freed")


def usable_gradient(param: torch.Tensor, grad: torch.Tensor, takes_sparse: bool) -> torch.Tensor:
    """Check that a kernel can read the gradient, and return it as plain dense values."""
    if grad.layout is not torch.strided:
        if not takes_sparse:
            raise ValueError(
                "its gradient is sparse, which this optimizer does not support; "
                "use sparse=False, or SGD or Adagrad"
            )
        grad = grad.to_dense()
    if grad._is_zerotensor():  # autograd's stand-in for zeros, which has no memory
        grad = torch.zeros((), dtype=grad.dtype, device=grad.device).expand(grad.shape)
    _check_memory(grad, "its gradient's")
    check_fit(param, grad.shape, grad.device)
    return grad.resolve_conj().resolve_neg() if grad.is_neg() or grad.is_conj() else grad


def check_fit(param: torch.Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    if shape != param.shape or device != param.device:
        raise ValueError(
            f"its gradient has shape {tuple(shape)} on {device}, "
            f"and the parameter is on {param.device}"
        )
