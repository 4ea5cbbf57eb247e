"""What a step works out once for each kind of parameter."""

from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from lowbit.backends import kernel_for
from lowbit.backends.base import Job, Kernel
from lowbit.backends.staging import StagedKernel
from lowbit.engine.checks import check_dtypes
from lowbit.engine.rule import Rule, TwoPassRule
from lowbit.engine.tracing import (
    Operands,
    first_pass_graph,
    gradient_storage,
    squares_graph,
    step_graph,
)
from lowbit.ir.expr import Graph
from lowbit.ir.layout import Layout
from lowbit.state.dtensors import is_dtensor, is_placed_like, local, shard_of
from lowbit.state.keys import RESIDUAL_KEYS, is_of_slots
from lowbit.state.offload import home_of, is_offloaded
from lowbit.state.options import Precision, is_pinned
from lowbit.state.shard import Shard, view_for_run
from lowbit.state.storage import Encoding, Storage, TensorSpec, full_precision
from lowbit.state.weight import Weight


class Kernels(NamedTuple):
    step: Kernel
    first_pass: Kernel | None  # of a `TwoPassRule`
    squares: Kernel | None  # of the gradient, where it is clipped


class Plan(NamedTuple):
    kernels: Kernels
    rule: Rule
    operands: Operands
    storage: Storage
    shard: Shard
    layout: Layout
    home: torch.device
    specs: tuple[TensorSpec, ...]  # of this rank's state, in the order that the kernel takes them

    def state_tensors(
        self, state: dict[str, Any], param: torch.Tensor
    ) -> list[torch.Tensor] | None:
        """The state's tensors if they are exactly what the kernel expects, else None.

        Frameworks write straight into `state`, so this runs at every step.
        """
        found, device, distributed = [], self.home, is_dtensor(param)
        for key, dtype, shape in self.specs:
            tensor = dict.get(state, key)  # `ParameterState.get` is for other code
            if distributed:
                tensor = local(tensor) if is_placed_like(tensor, param) else None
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
        # A slot may have been assigned beside its codes, and an unused residual would go stale.
        held = sum(key in RESIDUAL_KEYS or is_of_slots(key, self.rule.slots) for key in state)
        return found if held == len(found) else None


class Planner:
    """The plans of groups with one rule, precision and back end. It holds no tensors."""

    def __init__(
        self,
        rule: Rule,
        precision: Precision,
        backend: str,
        offload: bool,
        maximize: bool,
        clip: bool,
    ) -> None:
        self.rule, self.precision, self._backend = rule, precision, backend
        self._offload, self._switches = offload, (maximize, clip)
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def plan_for(self, param: torch.Tensor, gradient: torch.dtype | Encoding) -> Plan:
        """With a gradient of that dtype, or quantized in that way."""
        shape = shard_of(param) if is_dtensor(param) else param.shape
        kind = (shape, param.dtype, param.device, gradient, is_pinned(param))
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
        storage.check_fits(shard := shard_of(param))
        layout = shard.layout(param.is_complex())
        extra = [weight.residual.spec(shard.shape)] if weight.residual else []
        specs = (*extra, *storage.specs(shard))

        def build(graph: Graph, reads_state: bool = True) -> Kernel:
            kernel = kernel_for(graph, param.device, self._backend, layout.row_length)
            if reads_state and specs and is_offloaded(param.device, self._offload):
                return _staged(kernel, frozenset(spec.key for spec in specs))
            return kernel

        rounding = precision.rounding if storage.block_size else "nearest"
        kernels = Kernels(
            build(step_graph(rule, operands, rounding)),
            build(first_pass_graph(rule, operands)) if isinstance(rule, TwoPassRule) else None,
            build(squares_graph(stored), reads_state=False) if operands.clip else None,
        )
        home = home_of(param.device, self._offload)
        return Plan(kernels, rule, operands, storage, shard, layout, home, specs)


planner_for = lru_cache(maxsize=256)(Planner)
_staged = cache(StagedKernel)  # tensors of different shapes then share a launch


def numbered_in_whole(job: Job, param: torch.Tensor) -> list[Job]:
    """A job on this rank's part, as jobs that draw the noise that one process would."""
    if not is_dtensor(param):
        return [job]
    return [
        Job(
            [view_for_run(x, where, layout) for x in job.tensors] if where else job.tensors,
            layout,
            job.scalars,
            job.noise_key,
            *numbering,
        )
        for where, layout, *numbering in _runs(shard_of(param), param.is_complex())
    ]


_runs = lru_cache(maxsize=4096)(Shard.runs)
