"""What is worked out once for each kind of parameter: its storage, layout and kernels."""

from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from lowbit.backends import kernel_for
from lowbit.backends.base import Kernel
from lowbit.backends.staging import StagedKernel
from lowbit.engine.checks import check_dtypes, check_suits_int8
from lowbit.engine.rule import MatrixRule, Rule, TotalsRule
from lowbit.engine.tracing import (
    Operands,
    Trace,
    gradient_storage,
    matrix_graph,
    squares_graph,
    totals_graph,
    trace_of,
)
from lowbit.ir.expr import WHOLE_TENSOR, Graph
from lowbit.ir.layout import Layout
from lowbit.state.dtensors import is_dtensor, shard_of
from lowbit.state.offload import is_offloaded, state_device
from lowbit.state.options import Precision, is_pinned
from lowbit.state.shard import Shard
from lowbit.state.storage import Encoding, Storage, TensorSpec, full_precision
from lowbit.state.weight import Weight

_MOST_PLANS = 256  # for each planner; some programs resize their parameters all the time


class Kernels(NamedTuple):
    update: Kernel
    passes: tuple[Kernel, ...]  # see `passes`
    matrix: Kernel | None  # of a `MatrixRule`
    totals: Kernel | None  # of a `TotalsRule`
    squares: Kernel | None  # of the gradient, where it is clipped


class Plan(NamedTuple):
    """How a kind of parameter steps. It holds no tensors."""

    kernels: Kernels
    rule: Rule
    trace: Trace
    operands: Operands
    storage: Storage
    shard: Shard
    layout: Layout
    state_device: torch.device
    specs: tuple[TensorSpec, ...]  # of this rank's part of the state
    #: Does its rule need scratch memory for every element? It then steps by itself, so
    #: that only one tensor's scratch memory is needed at a time.
    steps_alone: bool


class Planner:
    """The plans of groups with one rule, precision and back end."""

    def __init__(
        self,
        rule: Rule,
        precision: Precision,
        backend: str,
        offload: bool,
        maximize: bool,
        clip: bool,
    ) -> None:
        self._rule, self._precision, self._backend = rule, precision, backend
        self._offload, self._maximize, self._clip = offload, maximize, clip
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def plan_for(self, param: torch.Tensor, gradient: torch.dtype | Encoding) -> Plan:
        """The plan with a gradient of that dtype, or one that is quantized in that way."""
        shape = shard_of(param) if is_dtensor(param) else param.shape
        kind = (shape, type(param), param.dtype, param.device, gradient, is_pinned(param))
        if (plan := self._plans.get(kind)) is None:
            if len(self._plans) >= _MOST_PLANS:  # prepared parameters keep their own
                self._plans.clear()
            plan = self._plans[kind] = self._make(param, gradient)
        return plan

    def _make(self, param: torch.Tensor, gradient: torch.dtype | Encoding) -> Plan:
        dtype, precision = full_precision(param.dtype), self._precision
        encoding = precision.encoding_for(param)
        rule = self._rule.for_parameter(param, encoding is not None)
        if isinstance(gradient, Encoding):
            stored = gradient_storage(dtype.to_real(), gradient)
        else:
            check_dtypes(param, gradient)
            stored = gradient_storage(gradient.to_real())
        storage = Storage(rule.slots, encoding, dtype)
        weight = Weight.of_parameter(param, precision.master_bits)
        if weight.is_int8:
            check_suits_int8(param, precision)
        operands = Operands(weight, stored, storage.simplest(), self._maximize, self._clip)
        storage.check_fits(shard := shard_of(param))
        layout = shard.layout(param.is_complex())
        residual = [weight.residual.spec(shard.shape)] if weight.residual else []
        specs = (*residual, *storage.specs(shard))

        rounding = precision.rounding if operands.state.block_size else "nearest"
        trace = trace_of(rule, operands, rounding) if operands.block_size != WHOLE_TENSOR else None
        if trace is None or (trace.uses_rows_or_columns and not shard.has_plain_rows):
            operands = operands._replace(spreads=True)
            trace = trace_of(rule, operands, rounding)
        if trace.uses_rows_or_columns and param.is_complex():
            raise ValueError(
                "it is complex, and this optimizer works on real rows and columns; use plain "
                "AdamW for it"
            )
        kernels = self._kernels(rule, trace, operands, param.device, layout)
        kept_on = state_device(param.device, self._offload)
        alone = isinstance(rule, MatrixRule) or (trace.uses_rows_or_columns and operands.spreads)
        return Plan(kernels, rule, trace, operands, storage, shard, layout, kept_on, specs, alone)

    def _kernels(
        self, rule: Rule, trace: Trace, operands: Operands, device: torch.device, layout: Layout
    ) -> Kernels:
        residual = [operands.weight.residual.key] if operands.weight.residual else []
        staged = frozenset([*residual, *(buffer.name for buffer in operands.state.buffers)])

        def build(graph: Graph) -> Kernel:
            kernel = kernel_for(graph, device, self._backend, layout.row_length, layout.rows)
            reads_state = any(buffer.name in staged for buffer in graph.buffers)
            if reads_state and is_offloaded(device, self._offload):
                return staged_kernel(kernel, staged)
            return kernel

        return Kernels(
            build(trace.update),
            tuple(build(x.graph) for x in trace.passes),
            build(matrix_graph(rule, operands)) if isinstance(rule, MatrixRule) else None,
            build(totals_graph(rule, operands)) if isinstance(rule, TotalsRule) else None,
            build(squares_graph(operands.gradient)) if operands.clip else None,
        )


planner_for = lru_cache(maxsize=256)(Planner)
staged_kernel = cache(StagedKernel)  # tensors of different shapes then share a launch
