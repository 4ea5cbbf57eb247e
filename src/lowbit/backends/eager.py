"""The `torch` back end: a graph as ordinary tensor operations, one bounded piece at a time."""

from collections.abc import Callable, Sequence

import torch

from lowbit.backends.base import Job, Kernel
from lowbit.expr import Buffer, Expr, Graph, Level, wrap


def _logical_shift(x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    return (x >> count) & ~(-2 << (31 - count))


# Tensors have the shape (rows, blocks, elements), with 1 wherever they are broadcast.
_OPERATIONS: dict[str, Callable[..., torch.Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "neg": torch.neg,
    "abs": torch.abs,
    "sqrt": torch.sqrt,
    "fma": lambda a, b, c: torch.addcmul(c, a, b),
    "min": torch.minimum,
    "max": torch.maximum,
    "lt": torch.lt,
    "le": torch.le,
    "eq": torch.eq,
    "where": torch.where,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
    "logical_shr": _logical_shift,
    "to_int": lambda x: x.to(torch.int32),
    "bits": lambda x: x.view(torch.int32),
    "from_bits": lambda x: x.view(torch.float32),
    "block_max": lambda x: x.amax(-1, keepdim=True),
    "block_min": lambda x: x.amin(-1, keepdim=True),
    "block_sum": lambda x: x.sum(-1, keepdim=True, dtype=torch.int32),
}


class EagerKernel(Kernel):
    def __init__(self, graph: Graph, device: torch.device) -> None:
        super().__init__(graph, device)
        self._dtypes = {"float": graph.float_dtype, "int": torch.int32}
        self._constants = {
            node: torch.tensor(node.detail, dtype=self._dtypes[node.kind], device=device)
            for node in graph.nodes
            if node.op in ("const", "lookup")
        }
        # Drop each intermediate after its last use: few stay alive, and those stay in cache.
        last_user = {arg: node for node in graph.nodes for arg in node.args}
        self._expiring: dict[Expr, list[Expr]] = {node: [] for node in graph.nodes}
        for node in last_user.keys() - set(graph.stores.values()):
            self._expiring[last_user[node]].append(node)

    def launch(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            for piece in self.pieces(job):
                length = piece.layout.row_length
                block_size = self.graph.block_size or length
                whole = length // block_size
                # The rows' whole blocks, then their short last ones: no padding and no masks.
                if whole:
                    self._evaluate(piece, 0, whole, block_size)
                if length % block_size:
                    self._evaluate(piece, whole, 1, length % block_size)

    def _evaluate(self, job: Job, first_block: int, blocks: int, width: int) -> None:
        def window(tensor: torch.Tensor, level: Level) -> torch.Tensor:
            rows = tensor.view(job.layout.rows, -1)
            if level == Level.BLOCK:
                return rows[:, first_block : first_block + blocks, None]
            start = first_block * (self.graph.block_size or 0)
            return rows[:, start : start + blocks * width].view(-1, blocks, width)

        views = {
            buffer: window(tensor, buffer.level)
            for buffer, tensor in zip(self.graph.buffers, job.tensors, strict=True)
        }
        values: dict[Expr, torch.Tensor] = {}
        for node in self.graph.nodes:
            args = [values[arg] for arg in node.args]
            if node.op == "index":
                index = torch.arange(job.layout.size, dtype=torch.int32, device=self.device)
                values[node] = window(index + wrap(job.first_element), Level.ELEMENT)
            else:
                values[node] = self._compute(node, args, job, views)
            for finished in self._expiring[node]:
                del values[finished]
        # A result can be a view of a buffer that another store is about to overwrite.
        results = {
            buffer: values[node].clone() if node.op in ("load", "from_bits") else values[node]
            for buffer, node in self.graph.stores.items()
        }
        for buffer, result in results.items():
            views[buffer].copy_(result)

    def _compute(
        self, node: Expr, args: list[torch.Tensor], job: Job, views: dict[Buffer, torch.Tensor]
    ) -> torch.Tensor:
        match node.op:
            case "const":
                return self._constants[node]
            case "lookup":
                return self._constants[node][args[0]]
            case "load":
                return views[node.detail].to(self._dtypes[node.kind])
            case "to_float":
                return args[0].to(self.graph.float_dtype)
            case "key" | "scalar":
                value = wrap(job.noise_key) if node.op == "key" else job.scalars[node.detail]
                if isinstance(value, torch.Tensor):
                    return value.to(self.device, self._dtypes[node.kind]).reshape(())
                return torch.full((), value, dtype=self._dtypes[node.kind], device=self.device)
            case op:
                return _OPERATIONS[op](*args)
