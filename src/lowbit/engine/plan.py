"""What is worked out once for each kind of parameter: its storage, layout and kernels."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import torch

from lowbit.backends import kernel_for
from lowbit.backends.base import Kernel
from lowbit.backends.staging import StagedKernel
from lowbit.engine import feedback_scalars
from lowbit.engine.checks import check_bits, check_dtypes, check_suits_int8
from lowbit.engine.params_to_step import ParamsToStep
from lowbit.engine.rule import MATRIX, MatrixRule, Rule, TotalsRule
from lowbit.engine.tracing import (
    Operands,
    Trace,
    gradient_storage,
    matrix_graph,
    squares_graph,
    totals_graph,
    trace_of,
    with_squares,
)
from lowbit.ir.expr import WHOLE_TENSOR, Graph
from lowbit.ir.layout import Layout
from lowbit.sharding.dtensors import is_dtensor, local, shard_of
from lowbit.sharding.shard import Shard
from lowbit.state.offload import is_offloaded, state_device
from lowbit.state.optimizer_view import Group
from lowbit.state.options import Precision, check_clip_limit, is_pinned, make_plain
from lowbit.state.storage import Encoding, Storage, TensorSpec, full_precision
from lowbit.state.weight import Weight

#: One of the two names below, `MATRIX`, or the index of a pass.
PhaseName: TypeAlias = str | int
NORM, TOTALS = "norm", "totals"

_MOST_PLANS = 1024  # some programs resize their parameters all the time
_plans: dict[tuple[Any, ...], Plan] = {}
staged_kernel = cache(StagedKernel)  # tensors of different shapes then share a launch


class Settings(NamedTuple):
    """All that a prepared parameter depends on, beside itself. It has no hyperparameter."""

    rule: Rule
    precision: Precision
    backend: str = "auto"
    offload: bool = False
    maximize: bool = False
    clips: bool = False
    has_factors: bool = False  # see `ParamsToStep.factors`
    wants_norms: bool = False  # see `ParamsToStep.norms`
    seed: int = 0
    rule_hash: int = 0  # it shows a rule that has been changed in place

    @staticmethod
    def of_each_group(todo: ParamsToStep) -> list[Settings]:
        check_clip_limit(todo.limit)
        return [_settings_of(todo, group) for group in todo.groups]


def _settings_of(todo: ParamsToStep, group: Group) -> Settings:
    view, rule = todo.view, todo.view.algorithm.rule(group)
    make_plain(group, view.defaults)
    if strays := [slot for slot in rule.slots if slot not in view.algorithm.slots]:
        raise TypeError(
            f"{view.name}.slots lacks its rule's {strays[0]}; list there every slot that a "
            "rule can have"
        )
    check_bits(rule, group["bits"])
    machine = view.backend, view.offload
    clips, wants_norms = todo.limit is not None, todo.norms is not None
    switches = bool(group.get("maximize")), clips, bool(todo.factors), wants_norms
    return Settings(rule, Precision.of(group), *machine, *switches, group["seed"], hash(rule))


class Plan(NamedTuple):
    """How a kind of parameter steps. It holds no tensors."""

    update_kernel: Kernel
    phase_kernels: Mapping[PhaseName, Kernel]  # those that only read
    rule: Rule
    trace: Trace
    operands: Operands
    storage: Storage
    shard: Shard
    layout: Layout
    state_device: torch.device
    specs: tuple[TensorSpec, ...]  # of this rank's part of the state
    has_int8_weight: bool
    measures_gradient: bool  # does its update write `SQUARES`?
    #: Those to work out before any phase. A `MatrixRule` adds those of its update later.
    needed_scalars: frozenset[str]
    #: Does its rule need scratch memory for every element? It then steps by itself, so
    #: that only one tensor's scratch memory is needed at a time.
    steps_alone: bool


def plan_for(settings: Settings, param: torch.Tensor, gradient: torch.dtype | Encoding) -> Plan:
    """The plan with a gradient of that dtype, or one that is quantized in that way."""
    shape = shard_of(param) if is_dtensor(param) else param.shape
    kind = (shape, type(local(param)), param.dtype, param.device, gradient, is_pinned(param))
    if (plan := _plans.get(key := (settings._replace(seed=0), kind))) is None:
        if len(_plans) >= _MOST_PLANS:  # prepared parameters keep their own
            _plans.clear()
        plan = _plans[key] = _new_plan(settings, param, gradient)
    return plan


def _new_plan(settings: Settings, param: torch.Tensor, gradient: torch.dtype | Encoding) -> Plan:
    dtype, precision = full_precision(param.dtype), settings.precision
    encoding = precision.encoding_for(param)
    rule = settings.rule.for_parameter(param, encoding is not None)
    if isinstance(gradient, Encoding):
        stored = gradient_storage(dtype.to_real(), gradient)
    else:
        check_dtypes(param, gradient)
        stored = gradient_storage(gradient.to_real())
    storage = Storage(rule.slots, encoding, dtype)
    weight = Weight.of_parameter(param, precision.master_bits)
    if weight.is_int8:
        check_suits_int8(param, precision)
    is_scaled = settings.clips or settings.has_factors
    operands = Operands(weight, stored, storage.simplest(), settings.maximize, is_scaled)
    storage.check_fits(shard := shard_of(param))
    layout = shard.layout(param.is_complex())
    residual = [weight.residual.spec(shard.shape)] if weight.residual else []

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
    on_host = (*operands.state.buffers, *(stored.buffers if stored.encoding else ()))
    staged = frozenset([*(x.key for x in residual), *(x.name for x in on_host)])

    def build(graph: Graph) -> Kernel:
        kernel = kernel_for(graph, param.device, settings.backend, layout.row_length, layout.rows)
        reads_state = any(buffer.name in staged for buffer in graph.buffers)
        if reads_state and is_offloaded(param.device, settings.offload):
            return staged_kernel(kernel, staged)
        return kernel

    graphs = _phase_graphs(rule, trace, operands, settings.clips)
    needed = {name for graph in graphs.values() for name in graph.scalars}
    if MATRIX not in graphs:
        needed |= trace.scalars
    # A CPU would otherwise spend a fifth as long on the norm as on the update.
    has_blocks = trace.update.block_size not in (None, WHOLE_TENSOR)
    measures = settings.wants_norms and param.is_cpu and has_blocks and not shard.cuts
    return Plan(
        update_kernel=build(with_squares(trace.update, stored) if measures else trace.update),
        phase_kernels={name: build(graph) for name, graph in graphs.items()},
        rule=rule,
        trace=trace,
        operands=operands,
        storage=storage,
        shard=shard,
        layout=layout,
        state_device=state_device(param.device, settings.offload),
        specs=(*residual, *storage.specs(shard)),
        has_int8_weight=weight.is_int8,
        measures_gradient=measures,
        needed_scalars=frozenset(needed).difference(feedback_scalars.NAMES),
        steps_alone=MATRIX in graphs or (trace.uses_rows_or_columns and operands.spreads),
    )


def _phase_graphs(
    rule: Rule, trace: Trace, operands: Operands, clips: bool
) -> dict[PhaseName, Graph]:
    graphs: dict[PhaseName, Graph] = {i: x.graph for i, x in enumerate(trace.passes)}
    if isinstance(rule, MatrixRule):
        graphs[MATRIX] = matrix_graph(rule, operands)
    if isinstance(rule, TotalsRule):
        graphs[TOTALS] = totals_graph(rule, operands)
    if clips:
        graphs[NORM] = squares_graph(operands.gradient)
    return graphs
