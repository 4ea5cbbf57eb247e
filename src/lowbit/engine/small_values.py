"""The values per row, column or tensor of one batch: see `passes`."""

from collections.abc import Mapping

from torch import Tensor

from lowbit.backends.jobs import Column, Inputs, Slices
from lowbit.backends.tensors import ints_on
from lowbit.engine.plan import Plan
from lowbit.engine.small_arithmetic import Known, Problem, Stack, arithmetic_for
from lowbit.engine.sums import widest_float
from lowbit.engine.tracing import GRADIENT_FACTOR
from lowbit.formats.base import Per
from lowbit.ir.expr import WHOLE_TENSOR, Graph, in_order


class SmallValues:
    """Takes them from a pass's sums to the inputs of later kernels, and to the small slots.

    Each is whole on every rank, and has a first dimension that counts the parameters. If the rule
    uses rows or columns, the parameters have one shape, whose dimensions follow that one. All that
    is the same in every step is worked out here once, since in backward each matrix is a batch.
    """

    def __init__(self, plans: list[Plan], backend: str) -> None:
        plan, trace, device = plans[0], plans[0].trace, plans[0].update_kernel.device
        shape = plan.shard.whole if trace.uses_rows_or_columns else ()
        self._plan, self._stack = plan, Stack(len(plans), shape, plan.operands.state.dtype, device)
        self._shards = {x: plan.shard.stacked(len(plans), x.summed_dims(len(shape))) for x in Per}
        given = {node: node.detail.per for x in trace.passes for node in x.means.values()}
        if Per.TENSOR in given.values():
            per_element = 1 + plan.storage.dtype.is_complex
            counts = [max(x.shard.size * per_element, 1) for x in plans]
            self._element_counts = ints_on(device, counts).to(widest_float(device))
        pers = {name: slot.per for name, slot in plan.storage.small_slots.items()}
        self._slot_shapes = {name: self._stack.shape_for(per) for name, per in pers.items()}
        pers[GRADIENT_FACTOR] = Per.TENSOR
        for node in in_order([*(x.node for x in trace.inputs), *trace.small_slots.values()]):
            if node.op == "load" and node.detail.name in pers:
                given[node] = pers[node.detail.name]
        if trace.update.block_size == WHOLE_TENSOR:  # its kernels are torch's too
            backend = "torch"
        self._for_graph = {}
        for graph in trace.update, *(x.graph for x in trace.passes):
            read = [x for x in trace.inputs if x.buffer in graph.buffers]
            slots = trace.small_slots.values() if graph is trace.update else ()
            results = tuple(dict.fromkeys([*(x.node for x in read), *slots]))
            problem = Problem(results, tuple(given.items()))
            self._for_graph[graph] = read, arithmetic_for(problem, self._stack, backend)

    def take_sums(self, known: Known, pass_index: int, sums: list[Tensor]) -> None:
        """Turn the sums of that pass, over all ranks, into its means."""
        means = self._plan.trace.passes[pass_index].means
        for node, total in zip(means.values(), sums, strict=True):
            if node.detail.per is Per.TENSOR:
                count: Tensor | int = self._element_counts.view(total.shape)
            else:
                count = max(self._plan.shard.size // max(total.numel() // self._stack.size, 1), 1)
            known[node] = self._stack.finished(node, total / count)

    def inputs_for(self, known: Known, inputs: Inputs, graph: Graph) -> Inputs:
        """The inputs, with the small values that this graph reads."""
        read, compute = self._for_graph[graph]
        compute(known, inputs)
        columns: dict[str, Column] = {}
        for buffer, node, per in read:
            values, shard = known[node], self._shards[per]
            if per is Per.TENSOR:
                values = values.reshape(-1).expand(self._stack.size)
            elif shard.cuts or values.shape != shard.whole:
                values = shard.select(values.expand(shard.whole))
            own = values.contiguous()
            columns[buffer.name] = [*own] if per is Per.ELEMENT else Slices.of_each_row(own)
        return inputs.with_tensors(columns) if columns else inputs

    def new_slots(self, known: Known, inputs: Inputs) -> Mapping[str, Tensor]:
        """The small slots' new values, in the shape and on the device of the state's own.

        They are known once the update has its inputs.
        """
        found = {}
        for name, node in self._plan.trace.small_slots.items():
            stored, values = inputs.tensors[name][0], known[node].expand(self._slot_shapes[name])
            found[name] = values.reshape(self._stack.size, *stored.shape).to(stored.device)
        return found
