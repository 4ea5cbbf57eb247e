"""Try a compiled kernel on scratch data, against the torch back end, before it sees a weight."""

from collections import defaultdict

import torch

from lowbit.backends import fork
from lowbit.backends.base import Job, Kernel
from lowbit.backends.eager import EagerKernel, unpack
from lowbit.expr import Buffer, Graph, Level
from lowbit.layout import Layout

_CPU = torch.device("cpu")
_SIZE = 2500  # elements per job: more than one tile of any back end
_MARGIN = 16  # elements around each tensor, which must come back untouched
_MOST_EXCUSED = 2
_SINGLE = 1e-5  # the tolerance of fp32 values


def check(kernel: Kernel, width: int) -> None:
    """Raise if the kernel, built for rows of `width`, disagrees. It waits for the device once."""
    graph = kernel.graph
    whole = width == (graph.block_size or width)
    # Aligned rows of whole and short blocks, then ragged rows at an odd address.
    cases = [(2 * width + 16 if whole else width, _MARGIN), (width - 3, _MARGIN + 1)]
    layouts = [Layout((_SIZE // length + 2,), (length,)) for length, _ in cases]
    # Powers of two, times values of few digits, come out the same fused or not.
    scalars = defaultdict(float, {n: 2.0 ** -(1 + i % 8) for i, n in enumerate(graph.scalars)})

    def run(runner: Kernel, memory: list[list[torch.Tensor]]) -> None:
        jobs = [
            Job([t[margin:-margin] for t in tensors], layout, scalars, 0xC0FFEE42 + margin, 77)
            for tensors, layout, (_, margin) in zip(memory, layouts, cases, strict=True)
        ]
        runner.run(jobs)

    with fork.serial_in_child():
        generator, reference = torch.Generator(_CPU).manual_seed(0), EagerKernel(graph, _CPU)
        expected = [
            [_scratch(graph, buffer, layout, margin, generator) for buffer in graph.buffers]
            for layout, (_, margin) in zip(layouts, cases, strict=True)
        ]
        if graph.samples:
            run(EagerKernel(Graph(graph.samples, graph.block_size, graph.buffers), _CPU), expected)
        if any(node.op == "load" and node.detail in graph.stores for node in graph.nodes):
            run(reference, expected)  # only a first step can make valid state out of zeros
        found = [[t.to(kernel.device, copy=True) for t in tensors] for tensors in expected]
        run(reference, expected)
        run(kernel, found)
        for ours, theirs, layout, (_, margin) in zip(found, expected, layouts, cases, strict=True):
            ours = [tensor.cpu() for tensor in ours]
            _excuse_compensation(graph, layout, margin, ours, theirs)
            _excuse_last_places(graph, margin, ours, theirs)
            for buffer, a, b in zip(graph.buffers, ours, theirs, strict=True):
                if wrong := _disagreements(buffer, a, b):
                    raise RuntimeError(
                        f"self-check failed: {wrong} of {len(b)} values of {buffer.name!r} "
                        "differ from the torch back end's"
                    )


def _scratch(
    graph: Graph, buffer: Buffer, layout: Layout, margin: int, generator: torch.Generator
) -> torch.Tensor:
    rows, per_row = layout.shape_of(buffer.span(graph.block_size))
    size = (rows * per_row + 2 * margin,)
    written = buffer in graph.stores
    if written and (buffer.kind == "int" or buffer.level == Level.BLOCK):
        return torch.zeros(size, dtype=buffer.dtype, device=_CPU)
    if buffer.kind == "int":
        return torch.randint(2**15, size, generator=generator, device=_CPU).to(buffer.dtype)
    # A written buffer may hold squares, so only inputs get both signs.
    digits = torch.randint(1 if written else -128, 128, size, generator=generator, device=_CPU)
    return (digits / 64).to(buffer.dtype)


def _excuse_compensation(
    graph: Graph, layout: Layout, margin: int, ours: list[torch.Tensor], theirs: list[torch.Tensor]
) -> None:
    """Where a rare 4-bit code has rounded the other way, its weight may have moved to match."""
    weight = [i for i, b in enumerate(graph.buffers) if graph.buffers[0] in (b, b.extends)]
    for buffer, a, b in zip(graph.buffers, ours, theirs, strict=True):
        if buffer.packed and graph.buffers[0] in graph.stores:
            a, b = (unpack(t[margin:-margin].view(layout.rows, -1)) for t in (a, b))
            rare = (a != b)[:, : layout.row_length].flatten().nonzero()[:_MOST_EXCUSED] + margin
            for i in weight:
                ours[i][rare] = theirs[i][rare]


def _excuse_last_places(
    graph: Graph, margin: int, ours: list[torch.Tensor], theirs: list[torch.Tensor]
) -> None:
    """Where a buffer extends a float, the two together need only agree as fp32 values do."""
    for buffer, a, b in zip(graph.buffers, ours, theirs, strict=True):
        if buffer.extends:
            size = theirs[graph.buffers.index(buffer.extends)].double().abs()
            unit = size * torch.finfo(buffer.extends.dtype).eps / 2 ** (8 * a.itemsize + 1)
            steps = (a - b).double().abs()  # it wraps, as a carry into the float does
            close = ((steps - 1) * unit <= _SINGLE * (size + 1 / 8))[margin:-margin]
            a[margin:-margin][close] = b[margin:-margin][close]


def _disagreements(buffer: Buffer, found: torch.Tensor, expected: torch.Tensor) -> int:
    if buffer.packed:
        found, expected = unpack(found), unpack(expected)
    if buffer.kind == "int":
        slack = 1 if buffer.level == Level.ELEMENT else 0  # a code may round the other way
        return int(((found.long() - expected.long() + slack) % 2**16 > 2 * slack).sum())
    tolerance = max(torch.finfo(buffer.dtype).eps, _SINGLE if buffer.dtype.itemsize == 4 else 1e-13)
    # A result near zero carries the rounding of its terms, which are of sizes up to 2.
    floor = tolerance / (8 if buffer.dtype.itemsize >= 4 and buffer.level == Level.ELEMENT else 64)
    close = found.double().isclose(expected.double(), tolerance, floor, equal_nan=True)
    return int((~close).sum())
