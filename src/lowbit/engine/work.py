"""One batch in one step: the inputs of its kernels, and its update."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import add
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lowbit.backends.jobs import Inputs, Job, Region, Slices
from lowbit.backends.tensors import floats_on
from lowbit.engine import feedback_scalars
from lowbit.engine.batch import Batch, Columns
from lowbit.engine.params_to_step import ParamsToStep
from lowbit.engine.plan import Plan
from lowbit.engine.scalars import scalars_for
from lowbit.engine.small_arithmetic import Known
from lowbit.engine.tracing import GRADIENT_FACTOR, SQUARES
from lowbit.formats.weights import WEIGHT
from lowbit.ir.expr import Graph
from lowbit.ir.layout import real_view
from lowbit.sharding.sharded_jobs import with_global_indices
from lowbit.state import live
from lowbit.state.optimizer_view import Group, OptimizerView


class Update(NamedTuple):
    """One parameter's update, as a `Watcher` sees it."""

    param: Tensor
    group: Group
    plan: Plan
    job: Job  # on this rank's part
    counter: Tensor


class Watcher(Protocol):
    """Reads a batch's tensors just before and just after its update."""

    def before(self, view: OptimizerView, updates: Sequence[Update]) -> None: ...

    def after(self, updates: Sequence[Update]) -> None: ...


class Work:
    """A batch with this step's tensors and scalars.

    Attributes:
        todo: the batch's own parameters.
        inputs: of its kernels. Each phase adds to them.
        known_values: the small values that this step has so far.
        factors: `todo.factors` as one tensor, if there are any.
    """

    def __init__(
        self, batch: Batch, todo: ParamsToStep, tensors: Columns, steps: list[int]
    ) -> None:
        self.batch, self.plan, self.todo, self.tensors = batch, batch.plan, todo, tensors
        self._steps, plan, is_new = steps, batch.plan, batch.first.has_new_slot
        pairs, set_of_job = batch.scalar_sharing(todo.group_indices, steps)
        sets = [scalars_for(todo, plan, group_index, step, is_new) for group_index, step in pairs]
        if plan.storage.dtype.is_complex:
            tensors = {name: list(map(real_view, column)) for name, column in tensors.items()}
        noise_keys = list(map(add, batch.first_noise_keys, steps))
        self.inputs = Inputs(tensors, sets, set_of_job, noise_keys)
        self.known_values: Known = {}
        self._new_small_slots: Mapping[str, Tensor] = {}
        if momentum := plan.trace.feedback:
            self.inputs, self._new_debts = feedback_scalars.with_feedback(
                self.inputs, momentum, steps, todo.states
            )
        self.factors: Tensor | None = None
        if todo.factors:
            kernel = plan.update_kernel
            self.factors = floats_on(kernel.device, todo.factors, kernel.graph.float_dtype)
            self._give_factors(Slices.of_each_row(self.factors))

    def scale_gradients(self, factor: Tensor) -> None:
        """Have its kernels multiply each gradient by that, as well as by its own factor."""
        kernel = self.plan.update_kernel
        factor = factor.to(kernel.graph.float_dtype).to(kernel.device)
        if self.factors is None:
            self._give_factors(Slices.repeating(factor, len(self._steps)))
        else:
            self._give_factors(Slices.of_each_row(self.factors * factor))

    def _give_factors(self, column: Slices) -> None:
        self.inputs = self.inputs.with_tensors({GRADIENT_FACTOR: column})

    def jobs(self) -> list[Job]:
        """One for each parameter, on all of this rank's part."""
        return self.inputs.jobs([Region(x.plan.layout) for x in self.batch.prepared])

    def inputs_for(self, graph: Graph) -> Inputs:
        """With the small values that this graph reads."""
        return self.batch.small_values.inputs_for(self.known_values, self.inputs, graph)

    def add_small_values(self) -> None:
        """Work out those that the update reads or stores. Call this after the last phase."""
        if self.plan.trace.has_small_values:
            self.inputs = self.inputs_for(self.plan.trace.update)
            small = self.batch.small_values
            self._new_small_slots = small.new_slots(self.known_values, self.inputs)
            self.known_values = {}

    def update(self, watcher: Watcher | None) -> None:
        """Write the weights and the state, count the step, and free the scratch memory."""
        batch, todo = self.batch, self.todo
        if watcher:
            watcher.before(todo.view, updates := self._updates())
        squares = self._add_room_for_squares() if self.plan.measures_gradient else []
        self._launch()
        batch.count(self._steps)
        for name, values in self._new_small_slots.items():
            torch._foreach_copy_(list(self.tensors[name]), values.unbind())
        if momentum := self.plan.trace.feedback:
            feedback_scalars.record_debts(self._new_debts, momentum, todo.states)
        if batch.first.has_pending_state:
            for position, state in enumerate(todo.states):
                live.put(todo.view, todo.listed(position), state)
        if watcher:
            watcher.after(updates)
        if squares and todo.norms is not None:
            todo.norms.update(zip(todo.indices, (x.sum().sqrt() for x in squares), strict=True))
        del self.inputs

    def _add_room_for_squares(self) -> list[Tensor]:
        graph, device = self.plan.update_kernel.graph, self.plan.update_kernel.device
        assert graph.block_size is not None
        shapes = (x.plan.layout.shape_of(graph.block_size) for x in self.batch.prepared)
        squares = [torch.empty(x, dtype=graph.float_dtype, device=device) for x in shapes]
        self.inputs = self.inputs.with_tensors({SQUARES: squares})
        return squares

    def _launch(self) -> None:
        plan = self.plan
        if self.batch.first.region:
            self.batch.launch_update(self.inputs)
            # Autograd cannot see a write through a raw pointer unless it is told.
            torch.autograd.graph.increment_version(self.tensors[WEIGHT])
        else:
            kernel, [job] = plan.update_kernel, self.jobs()
            is_complex = plan.storage.dtype.is_complex
            kernel.run(with_global_indices(kernel.graph, job, plan.shard, is_complex))
        if self.batch.first.dtensor_descriptions or plan.has_int8_weight:
            torch.autograd.graph.increment_version(self.todo.params)

    def _updates(self) -> list[Update]:
        todo, plans = self.todo, [x.plan for x in self.batch.prepared]
        groups = [todo.groups[i] for i in todo.group_indices]
        counters = [state["step"] for state in todo.states]
        return list(map(Update, todo.params, groups, plans, self.jobs(), counters))
