"""The `torch` back end for a graph whose one block is the whole tensor.

A reduction then needs a pass over every piece, so the graph is computed again from its loads
for each round of reductions. That is slow, but takes no memory that grows with the tensor.
"""

from collections.abc import Callable, Sequence

import torch

from lowbit.backends.eager import EagerKernel, Results, Values, Window, write
from lowbit.backends.jobs import Job
from lowbit.ir.expr import REDUCTIONS, WHOLE_TENSOR, Expr, Graph, Level, in_order

# A sum of ints comes out as int64: over a whole tensor it could wrap.
_TOTALS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "block_max": torch.amax,
    "block_min": torch.amin,
    "block_sum": torch.sum,
}


class WholeTensorKernel(EagerKernel):
    def __init__(self, graph: Graph, device: torch.device) -> None:
        super().__init__(graph, device)
        depth: dict[Expr, int] = {}
        self._rounds: dict[int, list[Expr]] = {}
        for node in graph.nodes:
            depth[node] = max((depth[arg] for arg in node.args), default=0)
            if node.op in REDUCTIONS:
                depth[node] += 1
                self._rounds.setdefault(depth[node], []).append(node)

    def launch(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            self.launch_strided(job)

    def launch_strided(self, job: Job) -> None:
        known: Values = {}
        for _, reductions in sorted(self._rounds.items()):
            needed = set(in_order(reductions))
            nodes = [node for node in self.graph.nodes if node in needed]
            shares: dict[Expr, list[torch.Tensor]] = {node: [] for node in reductions}
            for piece in self.pieces(job):
                values = self.evaluate(_window(self.job_for(job, piece)), nodes, known)
                for node in reductions:
                    shares[node].append(_TOTALS[node.op](values[node]))
            known |= {node: _TOTALS[node.op](torch.stack(x)) for node, x in shares.items()}
        scales: Results = []

        def run_piece(piece: Job) -> None:
            values = self.evaluate(window := _window(piece), self.graph.nodes, known)
            scales[:] = self.results(window, values, [Level.BLOCK])
            write(self.results(window, values, [Level.ELEMENT]))

        self.piece_by_piece(job, run_piece)
        write(scales)  # last: every piece has to read the old ones


def torch_kernel(graph: Graph, device: torch.device) -> EagerKernel:
    """The `torch` back end's kernel for a graph of any block size."""
    kind = WholeTensorKernel if graph.block_size == WHOLE_TENSOR else EagerKernel
    return kind(graph, device)


def _window(piece: Job) -> Window:
    return Window(piece, 0, 1, piece.layout.row_length)
