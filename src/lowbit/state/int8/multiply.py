"""`x @ weight`, with one panel of the weight decoded at a time.

A panel is a run of the stored rows. Where the product sums over those rows, the panels' results
are added up in fp32. torch rounds each result of a half-precision product, so there a panel is a
run of columns instead, and nothing needs adding up. On a CPU, a few rows of `x` need no panel.

The two entry points are operators of torch's, so that torch.compile neither unrolls the loops nor
keeps a decoded weight for backward. They take a `Window` apart, as an operator must.
"""

from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any, Sequence  # noqa: UP035  # torch 2.6's operators refuse collections.abc's

import torch
from torch import Tensor

from lowbit.formats.int8_weight import INT8_WEIGHT, SCALES
from lowbit.formats.weights import WEIGHT
from lowbit.ir.expr import Buffer, Graph, Level, block_sum, load
from lowbit.ir.layout import Layout, ceil_div
from lowbit.state.int8 import packing
from lowbit.state.int8.geometry import Geometry
from lowbit.state.int8.window import Window, panel_size
from lowbit.state.torch_private import cpu_has_bf16_products

_BLOCK = INT8_WEIGHT.block_size
#: The fused kernel reads the codes once for each row of `x`. With more, panels are faster.
_FEW_ROWS = 4
#: A multiple of this many rows leaves no ragged end in the tiles of torch's products.
_TILE = 64
_INPUT, _SUMS = "input", "sums"
_ALL = slice(None)


@torch.library.custom_op("lowbit::multiply_weight", mutates_args=())
def multiply(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    offset: int,
    addend: Tensor | None,
    beta: float,
    alpha: float,
    dtype: torch.dtype,
) -> Tensor:
    """`beta * addend + alpha * x @ weight`, for two matrices or two stacks."""
    window = Window(codes, scales, Geometry(tuple(size), tuple(stride), offset), x.dtype)
    out = x.new_empty((*x.shape[:-1], size[-1]), dtype=dtype)
    adds = addend is not None and beta != 0
    if addend is not None and adds:
        torch.mul(addend, beta, out=out)
    if x.dim() == 2:
        _multiply_into(out, x, window, adds, alpha)
    elif stride[0] == 0 and len(x):  # one matrix for the whole batch, as `matmul` gives it
        matrix = window.showing(window.geometry.entry(0))
        _multiply_into(out.flatten(0, 1), x.flatten(0, 1), matrix, adds, alpha)
    else:
        for i in range(len(x)):
            _multiply_into(out[i], x[i], window.showing(window.geometry.entry(i)), adds, alpha)
    return out


@multiply.register_fake
def _(x: Tensor, codes: Tensor, scales: Tensor, size: Sequence[int], *others: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], size[-1]), dtype=others[-1])


@torch.library.custom_op("lowbit::multiply_weight_groups", mutates_args=())
def multiply_groups(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    offset: int,
    ends: Tensor,
) -> Tensor:
    """Each group of rows times its own matrix of a stack. Rows after the last group give zeros."""
    stack = Window(codes, scales, Geometry(tuple(size), tuple(stride), offset), x.dtype)
    edges = [0, *ends.tolist()]
    if edges != sorted(edges) or edges[-1] > len(x):
        raise RuntimeError(f"offs must rise from 0 to at most {len(x)}, and is {edges[1:]}")
    out = x.new_zeros((len(x), size[-1]))
    for i, (start, end) in enumerate(pairwise(edges)):
        _multiply_into(out[start:end], x[start:end], stack.showing(stack.geometry.entry(i)))
    return out


@multiply_groups.register_fake
def _(x: Tensor, codes: Tensor, scales: Tensor, size: Sequence[int], *others: Any) -> Tensor:
    return x.new_empty((x.shape[0], size[-1]))


def _multiply_into(
    out: Tensor, x: Tensor, window: Window, adds: bool = False, alpha: float = 1.0
) -> None:
    """Write `alpha * x @ window` to `out`, or add it."""
    if not out.numel():
        return
    dtype = _product_dtype(x, out)
    if rows := _stored_rows(window):
        sums_rows = True
    elif rows := _stored_rows(window.showing(window.geometry.transposed())):
        sums_rows = False
    else:
        _add_up(out, _products_of_any_view(x, window), adds, alpha)
        return
    if x.is_cpu and len(x) <= _FEW_ROWS and x.dtype != torch.float64:
        _write(out, _fused_product(x, *rows, sums_rows), adds, alpha)
    elif sums_rows and dtype.itemsize >= 4:
        panels = _panels(*rows, _cuts_between_rows(rows[0], dtype, len(x)), x.dtype, dtype)
        _add_up(out, ((x[:, part], panel, _ALL) for (part, _), panel in panels), adds, alpha)
    else:
        cuts = _cuts_between_columns if sums_rows else _cuts_between_rows
        panels, x = _panels(*rows, cuts(rows[0], dtype, len(x)), x.dtype, dtype), x.to(dtype)
        for (of_rows, of_columns), panel in panels:
            part, factor = (out[:, of_columns], panel) if sums_rows else (out[:, of_rows], panel.T)
            if dtype == out.dtype and (dtype.itemsize >= 4 or part.is_contiguous()):
                part.addmm_(x, factor, beta=int(adds), alpha=alpha)
            else:  # torch's quick bf16 product does not write to a strided tensor
                part.copy_(torch.addmm(part.to(dtype), x, factor, beta=int(adds), alpha=alpha))


def _product_dtype(x: Tensor, out: Tensor) -> torch.dtype:
    """Without instructions for it, a processor multiplies half precision far slower than fp32."""
    is_quick = not x.is_cpu or (out.dtype == torch.bfloat16 and cpu_has_bf16_products())
    return out.dtype if is_quick else torch.promote_types(out.dtype, torch.float32)


def _stored_rows(window: Window) -> tuple[Tensor, Tensor] | None:
    """Its codes and scales, if each of its rows is a stored one."""
    return window.rows() if window.geometry.size[1] == window.codes.shape[1] else None


def _write(out: Tensor, product: Tensor, adds: bool, alpha: float) -> None:
    if adds:
        out.add_(product, alpha=alpha)
    else:
        out.copy_(product if alpha == 1 else product.mul_(alpha))


def _add_up(
    out: Tensor, terms: Iterator[tuple[Tensor, Tensor, slice]], adds: bool, alpha: float
) -> None:
    """Sum products in fp32 at least. Each term has two factors, and the columns that it is for."""
    dtype = torch.promote_types(out.dtype, torch.float32)
    total = (out if adds else out.zero_()).to(dtype)
    for x, panel, columns in terms:
        total[:, columns].addmm_(x.to(dtype), panel.to(dtype), alpha=alpha)
    out.copy_(total)


def _products_of_any_view(x: Tensor, window: Window) -> Iterator[tuple[Tensor, Tensor, slice]]:
    """For one that skips or splits the stored rows, such as a slice of their columns."""
    if window.geometry.numel:
        for (inner, columns), panel in window.geometry.panels(window.panel_size):
            yield x[:, inner], window.showing(panel).values(), columns


def _cuts_between_rows(codes: Tensor, dtype: torch.dtype, tokens: int) -> list[tuple[slice, slice]]:
    """Each panel costs a pass over `x` or the result, so panels grow with the number of tokens."""
    rows, length = codes.shape
    most = max(panel_size(codes.device, dtype.itemsize, tokens * length) // length, 1)
    step = most // _TILE * _TILE or most
    return [(slice(start, start + step), slice(0, length)) for start in range(0, rows, step)]


def _cuts_between_columns(
    codes: Tensor, dtype: torch.dtype, tokens: int
) -> list[tuple[slice, slice]]:
    """A panel has whole blocks, or lies inside one. A copy of its codes counts towards its size."""
    rows, length = codes.shape
    most = max(panel_size(codes.device, dtype.itemsize + 1, max(tokens, _BLOCK) * rows) // rows, 1)
    step = most // _BLOCK * _BLOCK or 1 << (most.bit_length() - 1)
    return [(_ALL, slice(start, start + step)) for start in range(0, length, step)]


def _panels(
    codes: Tensor,
    scales: Tensor,
    cuts: list[tuple[slice, slice]],
    rounded_to: torch.dtype,
    dtype: torch.dtype,
) -> Iterator[tuple[tuple[slice, slice], Tensor]]:
    """Each cut with its values. They share one buffer, so each is valid until the next."""
    buffer = codes.new_empty(codes[cuts[0]].numel(), dtype=dtype)
    for rows, columns in cuts:
        blocks = slice(columns.start // _BLOCK, ceil_div(columns.stop, _BLOCK))
        part = codes[rows, columns]
        panel = buffer[: part.numel()].view(part.shape)
        packing.decode_into(panel, part, scales[rows, blocks], rounded_to)
        yield (rows, columns), panel


def _fused_product(x: Tensor, codes: Tensor, scales: Tensor, sums_rows: bool) -> Tensor:
    """The fp32 product, from a kernel that multiplies each value as it decodes it."""
    graph, layout = _fused_graph(x.dtype, sums_rows), Layout.of(codes.shape)
    sums = x.new_empty(layout.shape_for(graph.buffers[-1], _BLOCK), dtype=torch.float32)
    product = sums.new_empty((len(x), codes.shape[int(sums_rows)]))
    for row, result in zip(x.float().contiguous().unbind(), product.unbind(), strict=True):
        packing.run(graph, {WEIGHT: codes, SCALES: scales, _INPUT: row, _SUMS: sums})
        torch.sum(sums, 0 if sums_rows else 1, out=result)
    return product


@cache
def _fused_graph(dtype: torch.dtype, sums_rows: bool) -> Graph:
    """It writes a sum for each column of a band of rows, or else for each block."""
    value = packing.value_in(dtype)
    if sums_rows:
        terms = value * load(Buffer(_INPUT, torch.float32, Level.BLOCK, per="row"))
        stores = {Buffer(_SUMS, torch.float32, per="band"): terms}
    else:
        terms = value * load(Buffer(_INPUT, torch.float32, per="column"))
        stores = {Buffer(_SUMS, torch.float32, Level.BLOCK): block_sum(terms)}
    return Graph(stores, _BLOCK, samples=packing.samples())
