"""Which loop computes each node of a graph.

A reduction splits a graph into *phases*: nothing that needs a block's maximum can start until
every element has been seen. A square root ends a phase too. One loop from decoding through
root and division is a chain of dependent instructions too long for the processor to overlap
with its next turn, and two short loops measure about a tenth faster. The exception is fp32
weights with AVX-512 and whole bytes of state, which are close to waiting on memory: one loop
draws on it more evenly.
"""

from collections import defaultdict
from functools import partial

from lowbit.ir.expr import REDUCTIONS, Buffer, Expr, Graph, Level


class Schedule:
    """
    Attributes:
        phase: of each node. A buffer is written in the phase of its value.
        kept: the nodes that one loop leaves in scratch memory for another.
        prefetched: for each phase, the buffers whose next tile it asks the memory for.
    """

    def __init__(self, graph: Graph, register_lanes: int) -> None:
        self._graph = graph
        written = (buffer for buffer in graph.stores if buffer.level == Level.ELEMENT)
        is_fp32 = any(x.dtype.itemsize >= 4 for x in written)
        near_memory = register_lanes == 16 and is_fp32 and not graph.packed_widths
        has_roots = any(node.op == "sqrt" for node in graph.nodes)
        self._has_long_first_loop = near_memory and has_roots
        # Without blocks there is little arithmetic, and the one loop waits on memory anyway.
        self._splits_at_roots = bool(graph.block_size) and not near_memory
        self.phase: dict[Expr, int] = {}
        for node in graph.nodes:
            ready = (self.phase[arg] + self._ends_phase(arg) for arg in node.args)
            self.phase[node] = max(ready, default=0) + (node.op in REDUCTIONS)
        self.phases = max(self.phase.values()) + 1
        self._delay_loads()
        self.kept = self._find_kept()
        self.prefetched = self._spread_prefetches()

    def _ends_phase(self, node: Expr) -> bool:
        return self._splits_at_roots and node.op == "sqrt" and node.level == Level.ELEMENT

    def _delay_loads(self) -> None:
        """Move a load, and what follows from it alone, to the phase that first needs it."""
        graph = self._graph
        users: dict[Expr, list[Expr]] = defaultdict(list)
        origin: dict[Expr, Buffer] = {}
        for node in graph.nodes:
            for arg in node.args:
                users[arg].append(node)
            varying = [arg for arg in node.args if arg.level != Level.TENSOR]
            if node.level != Level.ELEMENT or self._ends_phase(node):
                continue
            if node.op == "load":
                origin[node] = node.detail
            elif len(varying) == 1 and varying[0] in origin:
                origin[node] = origin[varying[0]]
        for node in reversed(origin):
            if node not in set(graph.stores.values()):
                needed = [self.phase[user] - (user.op in REDUCTIONS) for user in users[node]]
                if origin[node] in graph.stores:  # read it before it is overwritten
                    needed.append(self.phase[graph.stores[origin[node]]])
                self.phase[node] = min(needed)

    def _find_kept(self) -> list[Expr]:
        graph = self._graph
        kept = [v for b, v in graph.stores.items() if v.level == Level.BLOCK != b.level]
        from_memory: set[Expr] = set()  # the rest is noise, computed afresh where it is used
        for node in graph.nodes:
            streams = node.op == "load" and node.level != Level.TENSOR
            if streams or from_memory.intersection(node.args):
                from_memory.add(node)
            if node.op in REDUCTIONS:
                kept.append(node)
            elif node.level == Level.ELEMENT:
                for arg in node.args:
                    earlier = arg in from_memory and self.phase[arg] < self.phase[node]
                    if earlier or arg.level == Level.BLOCK:
                        kept.append(arg)
        return list(dict.fromkeys(kept))

    def _spread_prefetches(self) -> list[list[Buffer]]:
        """Give the phases bytes in step with their time, so that the memory is never left idle."""
        shares: list[list[Buffer]] = [[] for _ in range(self.phases)]
        ends_first = [0, *range(self.phases - 1, 0, -1)]

        def load_with(buffer: Buffer, phase: int) -> float:
            length = 2 if self._has_long_first_loop and not phase else 1
            return sum(x.dtype.itemsize for x in (*shares[phase], buffer)) / length

        if self.phases > 1:  # a single loop streams evenly, and the hardware sees it coming
            streams = [b for b in self._graph.buffers if b.level == Level.ELEMENT and not b.per]
            for buffer in sorted(streams, key=lambda b: -b.dtype.itemsize):
                shares[min(ends_first, key=partial(load_with, buffer))].append(buffer)
        return shares
