"""Try a kernel on scratch data, against the torch back end on the CPU, before it sees a weight."""

import math
from collections import defaultdict
from itertools import product
from typing import TypeAlias

import torch

from lowbit.backends import fork
from lowbit.backends.base import Kernel
from lowbit.backends.eager import EagerKernel, Window, unpack
from lowbit.backends.jobs import Job
from lowbit.backends.whole import WholeTensorKernel, torch_kernel
from lowbit.ir.expr import WHOLE_TENSOR, Buffer, Expr, Graph, Level
from lowbit.ir.layout import BAND, Layout

_CPU = torch.device("cpu")
_SIZE = 2500  # elements per job: more than one tile of any back end
_MARGIN = 16  # elements around each tensor, which must come back untouched
_WHOLE_TENSOR_WIDTH = 128  # any row length will do where the block is the whole tensor

_Memory: TypeAlias = list[dict[str, torch.Tensor]]  # each job's tensors


class MismatchError(RuntimeError):
    """A kernel runs, and gives other values than it should."""


class _Reference(EagerKernel):
    """Rounds fp32 exactly as a processor with, or without, a fused multiply-add does.

    Any other last bit could turn a sign or a code, and move a weight far. So with `adopts`, this
    takes the checked kernel's inexact roots and quotients wherever only their last bits differ.
    """

    def __init__(self, checked: Kernel, fused: bool, adopts: bool) -> None:
        super().__init__(checked.graph, _CPU)
        self._checked, self._fused, self._adopts = checked, fused, adopts

    def compute(self, node: Expr, args: list[torch.Tensor], window: Window) -> torch.Tensor:
        exact = self._compute_exactly(node, args, window)
        if not self._adopts or (found := self._checked.inexact_result(node, args)) is None:
            return exact
        found = found.cpu()
        return found.where(found.isclose(exact, rtol=1e-6, atol=0), exact)

    def _compute_exactly(
        self, node: Expr, args: list[torch.Tensor], window: Window
    ) -> torch.Tensor:
        if node.op == "fma" and not self._fused:
            return args[0] * args[1] + args[2]
        if node.op in ("fma", "sqrt"):
            return super().compute(node, [x.double() for x in args], window).to(args[0].dtype)
        return super().compute(node, args, window)


class _WholeTensorReference(_Reference, WholeTensorKernel):
    """The same rounding, for a graph whose one block is the whole tensor."""


def check(kernel: Kernel, width: int) -> None:
    """Raise if the kernel, built for rows of `width`, disagrees. It waits for the device."""
    graph = kernel.graph
    whole = width == (graph.block_size or width)
    reference: type[_Reference] = _Reference
    if graph.block_size == WHOLE_TENSOR:
        reference, width = _WholeTensorReference, _WHOLE_TENSOR_WIDTH
    # Each variant's row length, margin and gap: full blocks with no gap, aligned rows of whole and
    # short blocks, and ragged rows at an odd address.
    cases = [(width, _MARGIN, 0), (2 * width + 16 if whole else width, _MARGIN, 5)]
    cases = [*cases, (width - 3, _MARGIN + 1, 5)][: kernel.variant + 1]
    lengths = [kernel.only_row_length or length for length, _, _ in cases]
    layouts = [Layout((_SIZE // length + 2,), (length,)) for length in lengths]
    if graph.has_matrices:  # two matrices, of two bands each if it sums columns
        rows = BAND + 3 if graph.has_bands else layouts[-1].rows // 2 + 1
        layouts[-1] = Layout((2, rows), layouts[-1].trailing)
    scalars = defaultdict(float, {n: 2.0 ** -(1 + i % 8) for i, n in enumerate(graph.scalars)})

    def run(runner: Kernel, before: _Memory) -> _Memory:
        memory = [{name: t.to(runner.device, copy=True) for name, t in x.items()} for x in before]
        jobs = []
        for tensors, layout, (_, margin, gap) in zip(memory, layouts, cases, strict=True):
            inside = {name: tensor[margin:-margin] for name, tensor in tensors.items()}
            jobs.append(Job(inside, layout, scalars, 0xC0FFEE42 + margin, 77, gap))
        runner.run(jobs)
        return memory

    with fork.serial_in_child():
        generator = torch.Generator(_CPU).manual_seed(0)
        start = [
            {b.name: _scratch(graph, b, layout, margin, generator) for b in graph.buffers}
            for layout, (_, margin, _) in zip(layouts, cases, strict=True)
        ]
        if graph.samples:
            start = run(
                torch_kernel(Graph(graph.samples, graph.block_size, graph.buffers), _CPU), start
            )
        found = run(kernel, start)
        # Adopting comes last, since on a GPU it compiles one more kernel.
        for adopts, fused in product((False, True), (True, False)):
            fault = _fault(graph, found, run(reference(kernel, fused, adopts), start))
            if fault is None:
                return
            if fused:
                reported = fault
    raise MismatchError(f"self-check failed: {reported} differ from torch's on the CPU")


def _fault(graph: Graph, found: _Memory, expected: _Memory) -> str | None:
    for ours, theirs in zip(found, expected, strict=True):
        for buffer in graph.buffers:
            a, b = ours[buffer.name], theirs[buffer.name]
            if wrong := _disagreements(buffer, a.cpu(), b, _holds_sums(graph, buffer)):
                return f"{wrong} of {len(b)} values of {buffer.name!r}"
    return None


def _scratch(
    graph: Graph, buffer: Buffer, layout: Layout, margin: int, generator: torch.Generator
) -> torch.Tensor:
    size = (math.prod(layout.shape_for(buffer, graph.block_size)) + 2 * margin,)
    if buffer.kind == "int":
        return torch.randint(2**15, size, generator=generator, device=_CPU).to(buffer.dtype)
    least = 1 if buffer.per else -128  # rules divide by values per row, and take their roots
    return (torch.randint(least, 128, size, generator=generator, device=_CPU) / 64).to(buffer.dtype)


def _holds_sums(graph: Graph, buffer: Buffer) -> bool:
    return buffer in graph.stores and (
        buffer.per == "band" or graph.stores[buffer].op == "block_sum"
    )


def _disagreements(
    buffer: Buffer, found: torch.Tensor, expected: torch.Tensor, is_sum: bool
) -> int:
    if buffer.packed_bits:
        found, expected = unpack(found, buffer.packed_bits), unpack(expected, buffer.packed_bits)
    if buffer.kind == "int":
        slack = 1 if buffer.level == Level.ELEMENT else 0  # a code may round the other way
        return int(((found.long() - expected.long() + slack) % 2**16 > 2 * slack).sum())
    tolerance = max(torch.finfo(buffer.dtype).eps, 1e-5 if buffer.dtype.itemsize == 4 else 1e-13)
    # A result near zero carries the rounding of its terms, which are of sizes up to 2.
    floor = tolerance / (8 if buffer.dtype.itemsize >= 4 and buffer.level == Level.ELEMENT else 64)
    if is_sum:  # its terms are added in any order, and may cancel
        floor = tolerance * float(expected.nan_to_num(0, 0, 0).abs().nanmedian())
    close = found.double().isclose(expected.double(), tolerance, floor, equal_nan=True)
    return int((~close).sum())
