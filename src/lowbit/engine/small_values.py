"""The values per row, column or tensor of one batch in one step: see `passes`."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from lowbit.backends.eager import OPERATIONS
from lowbit.backends.jobs import Column, Inputs, Slices
from lowbit.engine.batch import Batch
from lowbit.engine.sums import widest_float
from lowbit.formats.base import Per
from lowbit.ir.expr import Expr, Graph


class SmallValues:
    """Computes them with torch, for all of the batch's parameters at once.

    Each is whole on every rank, and has a first dimension that counts the parameters. If the rule
    uses rows or columns, the parameters have one shape, whose dimensions follow that one.
    """

    def __init__(self, batch: Batch, inputs: Inputs) -> None:
        self._batch, self._inputs, self._plan = batch, inputs, batch.plan
        self._count, self._dtype = len(batch.positions), self._plan.operands.state.dtype
        self._device = self._plan.update_kernel.device
        self._shape = self._plan.shard.whole if self._plan.trace.uses_rows_or_columns else ()
        self._known: dict[Expr, Tensor] = {}

    def take_sums(self, pass_index: int, sums: list[Tensor]) -> None:
        """Turn the sums of that pass, over all ranks, into its means."""
        means = self._plan.trace.passes[pass_index].means
        for node, total in zip(means.values(), sums, strict=True):
            if node.detail.per is Per.TENSOR:
                count: Tensor | int = self._batch.element_counts.view(total.shape)
            else:
                count = max(self._plan.shard.size // max(total[0].numel(), 1), 1)
            self._known[node] = self._finished(node, total / count)

    def inputs_for(self, graph: Graph) -> Inputs:
        columns: dict[str, Column] = {}
        for buffer, node, per in self._plan.trace.inputs:
            if buffer in graph.buffers:
                shard = self._plan.shard.stacked(self._count, per.summed_dims(len(self._shape)))
                values = self._value(node)
                if per is Per.TENSOR:
                    own = values.reshape(-1).expand(self._count).contiguous()
                    columns[buffer.name] = Slices.of_each_row(own)
                else:
                    own = shard.select(values.expand(shard.whole)).contiguous()
                    columns[buffer.name] = [*own] if per is Per.ELEMENT else Slices.of_each_row(own)
        return self._inputs.with_tensors(columns)

    def new_slots(self) -> Mapping[str, Tensor]:
        """The small slots' new values, in the shape and on the device of the state's own."""
        found = {}
        for name, node in self._plan.trace.small_slots.items():
            stored = self._inputs.tensors[name][0]
            values = self._value(node).expand(self._stacked_shape(self._per_of(name)))
            found[name] = values.reshape(self._count, *stored.shape).to(stored.device)
        return found

    def _value(self, node: Expr) -> Tensor:
        if node not in self._known:
            self._known[node] = self._compute(node, list(map(self._value, node.args)))
        return self._known[node]

    def _compute(self, node: Expr, args: list[Tensor]) -> Tensor:
        match node.op:
            case "const":
                dtype = self._dtype if node.kind == "float" else torch.int32
                return torch.full((), node.detail, dtype=dtype, device=self._device)
            case "scalar":
                return self._scalar(node.detail)
            case "load":
                column, per = self._inputs.tensors[node.detail.name], self._per_of(node.detail.name)
                stacked = torch.stack([column[i] for i in range(self._count)])
                return stacked.to(self._device).view(self._stacked_shape(per))
            case "mean":
                dims = [dim + 1 for dim in node.detail.per.summed_dims(len(self._shape))]
                wide = args[0].to(widest_float(self._device))
                return self._finished(node, wide.mean(dims, True) if dims and wide.dim() else wide)
            case "fma":  # torch may fuse in some lanes only, and so by a value's place in the batch
                return args[0] * args[1] + args[2]
            case "to_float":
                return args[0].to(self._dtype)
            case op:
                return OPERATIONS[op](*args)

    def _finished(self, node: Expr, mean: Tensor) -> Tensor:
        return (mean.sqrt() if node.detail.is_root else mean).to(self._dtype)

    def _scalar(self, name: str) -> Tensor:
        full = partial(torch.full, (), dtype=self._dtype, device=self._device)
        given = (scalars[name] for scalars in self._inputs.scalar_sets)
        values = [
            x.to(self._device, self._dtype).reshape(()) if isinstance(x, Tensor) else full(x)
            for x in given
        ]
        if len(values) == 1:
            return values[0]
        for_each = torch.stack([values[i] for i in self._inputs.scalar_set_of_job])
        return for_each.view(self._stacked_shape(Per.TENSOR))

    def _per_of(self, name: str) -> Per:
        """Beside small slots, the gradient's factor is loaded."""
        slot = self._plan.storage.small_slots.get(name)
        return slot.per if slot else Per.TENSOR

    def _stacked_shape(self, per: Per) -> tuple[int, ...]:
        summed = per.summed_dims(len(self._shape))
        return self._count, *(1 if dim in summed else n for dim, n in enumerate(self._shape))
