"""The `torch` back end: a graph as ordinary tensor operations, one bounded piece at a time."""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple, TypeAlias

import torch

from lowbit.backends.atomic import in_turn
from lowbit.backends.base import Kernel
from lowbit.backends.jobs import Job
from lowbit.ir.expr import WHOLE_TENSOR, Buffer, Expr, Graph, Level, wrap
from lowbit.ir.layout import BAND, ceil_div

Values: TypeAlias = dict[Expr, torch.Tensor]
Results: TypeAlias = list[tuple[torch.Tensor, torch.Tensor]]  # each after the place it is for


def write(results: Results) -> None:
    """This takes no memory, and so cannot fail half-way."""
    for place, result in results:
        place.copy_(result)


def unpack(packed: torch.Tensor, bits: int) -> torch.Tensor:
    codes = [(packed << (8 - bits - start)) >> (8 - bits) for start in range(0, 8, bits)]
    return torch.stack(codes, -1).flatten(-2)


def pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    per_byte = 8 // bits
    padded = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % per_byte)) & (2**bits - 1)
    shifted: list[torch.Tensor] = [padded[..., i::per_byte] << i * bits for i in range(per_byte)]
    return reduce(torch.bitwise_or, shifted)


def _shiftable(x: torch.Tensor) -> torch.Tensor:
    """On Apple's GPUs, torch 2.6 swaps the operands of a shift if the left one is a scalar."""
    return x if x.dim() else x[None]


def _logical_shift(x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    sign_copies = count.new_full((1,), -2) << (31 - count)
    return (_shiftable(x) >> count) & ~sign_copies


# Tensors have the shape (rows, blocks, elements), with 1 wherever they are broadcast.
OPERATIONS: dict[str, Callable[..., torch.Tensor]] = {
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
    "shl": lambda x, count: _shiftable(x) << count,
    "shr": lambda x, count: _shiftable(x) >> count,
    "logical_shr": _logical_shift,
    "to_int": lambda x: x.to(torch.int32),
    "bits": lambda x: x.view(torch.int32),
    "from_bits": lambda x: x.view(torch.float32),
    "block_max": lambda x: x.amax(-1, keepdim=True),
    "block_min": lambda x: x.amin(-1, keepdim=True),
    "block_sum": lambda x: x.sum(-1, keepdim=True, dtype=x.dtype),
}


def evaluate(node: Expr, leaves: Mapping[Expr, torch.Tensor]) -> torch.Tensor:
    """The value of a short expression of floats, in which tensors stand for the leaves."""
    if node.op == "const":
        return next(iter(leaves.values())).new_full((), node.detail)
    if node in leaves:
        return leaves[node]
    return OPERATIONS[node.op](*(evaluate(arg, leaves) for arg in node.args))


class Window(NamedTuple):
    """In every row of a contiguous job, `blocks` blocks of `width` elements from `start`."""

    job: Job
    start: int
    blocks: int
    width: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.job.layout.rows, self.blocks, self.width

    def of(self, tensor: torch.Tensor, span: int) -> torch.Tensor:
        if span == WHOLE_TENSOR:
            return tensor.view(1, 1, 1)
        first, entries = self.start // span, ceil_div(self.width, span)
        rows = tensor.view(-1, ceil_div(self.job.layout.row_length, span))
        return rows[:, first : first + self.blocks * entries].view(-1, self.blocks, entries)

    def down_columns(self, values: torch.Tensor) -> torch.Tensor:
        """From a row of values for each matrix to one for each row."""
        layout = self.job.layout
        return values.repeat_interleave(layout.matrix_rows, 0) if layout.matrices > 1 else values

    def band_sums(self, values: torch.Tensor) -> torch.Tensor:
        layout = self.job.layout
        matrices = values.expand(self.shape).unflatten(0, (layout.matrices, layout.matrix_rows))
        return torch.stack([band.sum(1) for band in matrices.split(BAND, 1)], 1).flatten(0, 1)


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

    def can_share_launch(self, job: Job) -> bool:
        return False

    def inexact_result(self, node: Expr, args: list[torch.Tensor]) -> torch.Tensor | None:
        """torch's division and square root need not round exactly on every device."""
        if node.op not in ("div", "sqrt"):
            return None
        return self.operate(node.op, [x.to(self.device) for x in args])

    def launch(self, jobs: Sequence[Job]) -> None:
        in_turn(partial(self.piece_by_piece, job, self._run_piece) for job in jobs)

    def _run_piece(self, piece: Job) -> None:
        length = piece.layout.row_length
        block_size = self.graph.block_size or length
        whole = length // block_size
        # The rows' whole blocks, then their short last ones: no padding and no masks.
        windows = [Window(piece, 0, whole, block_size)] if whole else []
        if length % block_size:
            windows.append(Window(piece, whole * block_size, 1, length % block_size))
        write([x for w in windows for x in self.results(w, self.evaluate(w, self.graph.nodes, {}))])

    def evaluate(self, window: Window, nodes: Sequence[Expr], known: Values) -> Values:
        """Compute the nodes in order. Intermediate values are dropped on the way."""
        values = dict(known)
        for node in nodes:
            if node not in known:
                values[node] = self.compute(node, [values[arg] for arg in node.args], window)
            for finished in self._expiring[node]:
                values.pop(finished, None)
        return values

    def results(
        self, window: Window, values: Values, levels: Container[Level] = tuple(Level)
    ) -> Results:
        found = []
        for buffer, node in self.graph.stores.items():
            if buffer.level in levels:
                # It can be a view of a buffer that another result is about to overwrite.
                result = values[node].clone() if node.op in ("load", "from_bits") else values[node]
                if buffer.packed_bits:
                    result = pack(result.expand(window.shape), buffer.packed_bits)
                if buffer.per == "band":
                    result = window.band_sums(result)
                found.append((self._view(window, buffer), result))
        return found

    def _view(self, window: Window, buffer: Buffer) -> torch.Tensor:
        tensor = window.job.tensors[buffer.name]
        if buffer.per == "row":
            return tensor.view(-1, 1, 1)
        return window.of(tensor, buffer.span(self.graph.block_size))

    def compute(self, node: Expr, args: list[torch.Tensor], window: Window) -> torch.Tensor:
        job = window.job
        match node.op:
            case "const":
                return self._constants[node]
            case "lookup":
                return self._constants[node][args[0][None]][0]  # a 0-dim index would be read back
            case "load":
                loaded = self._view(window, node.detail)
                if node.detail.packed_bits:
                    loaded = unpack(loaded, node.detail.packed_bits)[..., : window.width]
                if node.detail.per == "column":
                    loaded = window.down_columns(loaded)
                return loaded.to(self._dtypes[node.kind])
            case "index":
                count = partial(torch.arange, dtype=torch.int32, device=self.device)
                pitch = wrap(job.layout.row_length + job.row_gap)
                starts = count(job.layout.rows) * pitch + wrap(job.first_element)
                return window.of(starts[:, None] + count(job.layout.row_length), 1)
            case "to_float":
                return args[0].to(self.graph.float_dtype)
            case "key" | "scalar":
                value = wrap(job.noise_key) if node.op == "key" else job.scalars[node.detail]
                if isinstance(value, torch.Tensor):
                    return value.to(self.device, self._dtypes[node.kind]).reshape(())
                return torch.full((), value, dtype=self._dtypes[node.kind], device=self.device)
            case op:
                return self.operate(op, args)

    def operate(self, op: str, args: list[torch.Tensor]) -> torch.Tensor:
        return OPERATIONS[op](*args)
