"""The values per row, column or tensor of one batch: see `passes`."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from lowbit.backends.eager import OPERATIONS
from lowbit.backends.jobs import Column, Inputs, Slices
from lowbit.backends.tensors import ints_on
from lowbit.engine.plan import Plan
from lowbit.engine.sums import widest_float
from lowbit.formats.base import Per
from lowbit.ir.expr import Expr, Graph
from lowbit.sharding.shard import Shard

#: The values that one step has so far.
Known: TypeAlias = dict[Expr, Tensor]


class _Operation(NamedTuple):
    node: Expr
    #: It takes the values of the node's arguments. If there are none, it takes the step's `Inputs`.
    function: Callable[..., Tensor]


class SmallValues:
    """Computes them with torch, for all of the batch's parameters at once.

    Each is whole on every rank, and has a first dimension that counts the parameters. If the rule
    uses rows or columns, the parameters have one shape, whose dimensions follow that one. All that
    is the same in every step is worked out here once, since in backward each matrix is a batch.
    """

    def __init__(self, plans: list[Plan]) -> None:
        plan, trace = plans[0], plans[0].trace
        self._plan, self._count = plan, len(plans)
        self._dtype, self._device = plan.operands.state.dtype, plan.update_kernel.device
        shape = plan.shard.whole if trace.uses_rows_or_columns else ()
        self._summed_dims = {per: per.summed_dims(len(shape)) for per in Per}
        whole = plan.shard if trace.uses_rows_or_columns else Shard(())
        self._shards = {per: whole.stacked(len(plans), x) for per, x in self._summed_dims.items()}
        self._from_passes = {node for x in trace.passes for node in x.means.values()}
        if any(node.detail.per is Per.TENSOR for node in self._from_passes):
            per_element = 1 + plan.storage.dtype.is_complex
            counts = [max(x.shard.size * per_element, 1) for x in plans]
            self._element_counts = ints_on(self._device, counts).to(widest_float(self._device))
        self.constants: Known = {}
        graphs = trace.update, *(x.graph for x in trace.passes)
        self._inputs = {g: [x for x in trace.inputs if x.buffer in g.buffers] for g in graphs}
        self._for_inputs = {g: self._towards(x.node for x in self._inputs[g]) for g in graphs}
        self._for_slots = self._towards(trace.small_slots.values())

    def take_sums(self, known: Known, pass_index: int, sums: list[Tensor]) -> None:
        """Turn the sums of that pass, over all ranks, into its means."""
        means = self._plan.trace.passes[pass_index].means
        for node, total in zip(means.values(), sums, strict=True):
            if node.detail.per is Per.TENSOR:
                count: Tensor | int = self._element_counts.view(total.shape)
            else:
                count = max(self._plan.shard.size // max(total.numel() // self._count, 1), 1)
            known[node] = self._finished(node, total / count)

    def inputs_for(self, known: Known, inputs: Inputs, graph: Graph) -> Inputs:
        """The inputs, with the small values that this graph reads."""
        _run(self._for_inputs[graph], known, inputs)
        columns: dict[str, Column] = {}
        for buffer, node, per in self._inputs[graph]:
            values, shard = known[node], self._shards[per]
            if per is Per.TENSOR:
                values = values.reshape(-1).expand(self._count)
            elif shard.cuts or values.shape != shard.whole:
                values = shard.select(values.expand(shard.whole))
            own = values.contiguous()
            columns[buffer.name] = [*own] if per is Per.ELEMENT else Slices.of_each_row(own)
        return inputs.with_tensors(columns) if columns else inputs

    def new_slots(self, known: Known, inputs: Inputs) -> Mapping[str, Tensor]:
        """The small slots' new values, in the shape and on the device of the state's own."""
        _run(self._for_slots, known, inputs)
        found = {}
        for name, node in self._plan.trace.small_slots.items():
            stored, values = inputs.tensors[name][0], known[node].expand(self._shape_of(name))
            found[name] = values.reshape(self._count, *stored.shape).to(stored.device)
        return found

    def _towards(self, roots: Iterable[Expr]) -> list[_Operation]:
        """In order, the operations that give those values from the constants and the passes."""
        found: dict[Expr, _Operation] = {}

        def visit(node: Expr) -> None:
            if node.op == "const":
                dtype = self._dtype if node.kind == "float" else torch.int32
                self.constants[node] = torch.full((), node.detail, dtype=dtype, device=self._device)
            elif node not in found and node not in self._from_passes:
                for arg in node.args:
                    visit(arg)
                found[node] = _Operation(node, self._function_for(node))

        for root in roots:
            visit(root)
        return list(found.values())

    def _function_for(self, node: Expr) -> Callable[..., Tensor]:
        match node.op:
            case "scalar":
                return partial(self._scalar, node.detail)
            case "load":
                return partial(self._stacked, node.detail.name, self._shape_of(node.detail.name))
            case "mean":
                dims = [dim + 1 for dim in self._summed_dims[node.detail.per]]
                return partial(self._mean, node, dims)
            case "fma":  # torch may fuse in some lanes only, and so by a value's place in the batch
                return lambda a, b, c: a * b + c
            case "to_float":
                return partial(Tensor.to, dtype=self._dtype)
            case op:
                return OPERATIONS[op]

    def _mean(self, node: Expr, dims: list[int], values: Tensor) -> Tensor:
        wide = values.to(widest_float(self._device))
        return self._finished(node, wide.mean(dims, True) if dims and wide.dim() else wide)

    def _finished(self, node: Expr, mean: Tensor) -> Tensor:
        return (mean.sqrt() if node.detail.is_root else mean).to(self._dtype)

    def _stacked(self, name: str, shape: tuple[int, ...], inputs: Inputs) -> Tensor:
        column = inputs.tensors[name]
        return torch.stack([column[i] for i in range(self._count)]).to(self._device).view(shape)

    def _scalar(self, name: str, inputs: Inputs) -> Tensor:
        values = [
            x.to(self._device, self._dtype).reshape(())
            if isinstance(x := scalars[name], Tensor)
            else torch.scalar_tensor(x, dtype=self._dtype, device=self._device)
            for scalars in inputs.scalar_sets
        ]
        if len(values) == 1:
            return values[0]
        for_each = torch.stack([values[i] for i in inputs.scalar_set_of_job])
        return for_each.view(self._shards[Per.TENSOR].whole)

    def _shape_of(self, name: str) -> tuple[int, ...]:
        """Beside small slots, the gradient's factor is loaded."""
        slot = self._plan.storage.small_slots.get(name)
        return self._shards[slot.per if slot else Per.TENSOR].whole


def _run(operations: list[_Operation], known: Known, inputs: Inputs) -> None:
    value_of = known.__getitem__
    for node, function in operations:
        if node not in known:
            known[node] = function(*map(value_of, node.args)) if node.args else function(inputs)
