"""A small graph that shows what a GPU's estimates of given roots and quotients are.

They may be off in their last bits, but the same operands always give the same result. So the
self-check can compute with the device's own estimates, and still compare all else strictly.
"""

import torch

from lowbit.backends.base import Kernel
from lowbit.backends.jobs import Job
from lowbit.ir.expr import Buffer, Expr, Graph, Level, load
from lowbit.ir.layout import Layout, ceil_div

WIDTH = 8


def _buffer(name: str, level: Level) -> Buffer:
    return Buffer(f"{name} per {level.name}", torch.float32, level)


def _graph() -> Graph:
    """A quotient per element is estimated in another way than one per block or tensor."""
    stores: dict[Buffer, Expr] = {}
    for level in (Level.ELEMENT, Level.BLOCK):
        first, last = load(_buffer("first", level)), load(_buffer("last", level))
        stores |= {_buffer("sqrt", level): last.sqrt(), _buffer("div", level): first / last}
    return Graph(stores, WIDTH, estimable=stores.values())


GRAPH = _graph()


def estimate(kernel: Kernel, node: Expr, args: list[torch.Tensor]) -> torch.Tensor:
    """What the kernel of `GRAPH` gives for that node's operation on those operands."""
    level, operands = max(node.level, Level.BLOCK), torch.broadcast_tensors(*args)
    count = operands[0].numel()
    layout = Layout((ceil_div(count, WIDTH) if level == Level.ELEMENT else count,), (WIDTH,))
    tensors = {
        x.name: torch.ones(layout.size // x.span(WIDTH), dtype=x.dtype, device=kernel.device)
        for x in GRAPH.buffers
    }
    for name, values in (("first", operands[0]), ("last", operands[-1])):
        tensors[_buffer(name, level).name][:count] = values.flatten()
    kernel.run([Job(tensors, layout)])
    return tensors[_buffer(node.op, level).name][:count].view(operands[0].shape)
