"""A graph, printed as a Triton kernel.

One program does one task of the launch's `table`: a tile of BLOCKS blocks. It loads
everything, computes in registers, and stores, so memory is read and written once.

A tile has the axes CHUNKS and BLOCKS, then LANES: each block is CHUNKS runs of LANES elements.
Triton spreads the lanes over threads, and then one of the other axes. If that one is BLOCKS, a
thread's elements all come from one block, and it works out only that block's scales.

Instructions count too. On paper an H100 has time for about 160 for each element while it moves
AdamW's bytes with fp32 weights, 100 with bf16 weights, and 80 with those and 4-bit state.
"""

import math
import textwrap
from typing import NamedTuple

import torch

from lowbit.backends.table import KEY
from lowbit.backends.triton.addressing import STORED, print_addressing, shape_of
from lowbit.ir.expr import REDUCTIONS, Buffer, Expr, Graph, Level

NAME = "lowbit_step"

_INFIX = {"add": "+", "sub": "-", "mul": "*", "lt": "<", "le": "<=", "eq": "=="}
_INFIX |= {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}

_TEMPLATES = {
    **{op: f"{{0}} {symbol} {{1}}" for op, symbol in _INFIX.items()},
    "neg": "{0} * -1",  # Triton's own minus is 0 - x, which loses the sign of zero
    "abs": "tl.abs({0})",
    "fma": "tl.fma({0}, {1}, {2})",
    "where": "tl.where({0}, {1}, {2})",
    "min": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "max": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "logical_shr": "({0}.to(tl.uint32) >> {1}.to(tl.uint32)).to(tl.int32)",
    "to_int": "{0}.to(tl.int32)",
    "bits": "{0}.to(tl.int32, bitcast=True)",
    "from_bits": "{0}.to(tl.float32, bitcast=True)",
    "key": f"tl.load(changing + {KEY}).to(tl.int32)",
    "index": "indices",
}
# In fp32 the plain forms are estimates, good to two last bits. See `Graph.estimable`.
_PLAIN = {"div": "{0} / {1}", "sqrt": "tl.sqrt({0})"}
_EXACT = {
    torch.float32: {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"},
    torch.float64: _PLAIN,
}
# NVIDIA's plain division first scales operands near the ends of the range, which these are not.
_RECIPROCAL = "'rcp.approx.ftz.f32 $0, $1;', '=f,f', [{1}], tl.float32, is_pure=True, pack=1"
_ON_NVIDIA = _PLAIN | {"div": f"{{0}} * tl.inline_asm_elementwise({_RECIPROCAL})"}


class Style(NamedTuple):
    """The ways in which a graph can be printed."""

    blocks_first: bool  # the order of the axes
    for_nvidia: bool
    #: Only for jobs with no gaps, whose rows are multiples of a block, or of the tile's width.
    full_blocks: bool


class Source(NamedTuple):
    text: str
    levels: tuple[float, ...]  # the graph's lookup tables, end to end, to pass as `levels`


def print_kernel(graph: Graph, block_size: int, style: Style) -> Source:
    axes = ("BLOCKS", "CHUNKS", "LANES") if style.blocks_first else ("CHUNKS", "BLOCKS", "LANES")
    once, lines = print_addressing(graph, block_size, axes, style.full_blocks)
    printer = _Printer(graph, axes, style)
    # Loads first, so that they are all in flight together.
    for node in sorted(graph.nodes, key=lambda node: node.op != "load"):
        lines.append(f"{printer.names[node]} = {printer.value(node)}")
    loaded = {node.detail for node in graph.nodes if node.op == "load"}
    if any(buffer.level == Level.BLOCK for buffer in loaded.intersection(graph.stores)):
        lines.append("tl.debug_barrier()  # another warp may not have read its block's scale yet")
    lines += [printer.store(buffer, node) for buffer, node in graph.stores.items()]
    if graph.has_bands:
        lines = printer.down_the_band(lines)
    constants = [f"{name}: tl.constexpr" for name in ("CHUNKS", "BLOCKS", "LANES", "VECTOR")]
    arguments = ", ".join(["table", "job_of_task", "first_changing", "levels", *constants])
    body = textwrap.indent("\n".join(once + lines), "    ")
    return Source(f"def {NAME}({arguments}):\n{body}\n", printer.levels)


def _unpacked(byte: str, buffer: Buffer) -> str:
    """Each code of the byte, in lanes next to each other."""
    bits = buffer.packed_bits
    assert bits
    if buffer.dtype.is_signed:
        codes = [f"{byte} << {32 - bits - start} >> {32 - bits}" for start in range(0, 8, bits)]
    else:
        codes = [f"{byte} >> {start} & {2**bits - 1}" for start in range(0, 8, bits)]
    codes[-1] = f"{byte} >> {8 - bits}"  # widening the byte has filled the bits above this one
    while (half := len(codes) // 2) > 0:
        codes = [f"tl.interleave({codes[i]}, {codes[i + half]})" for i in range(half)]
    return codes[0]


def _has_scalar_beside_tile(node: Expr) -> bool:
    return node.level != Level.TENSOR and any(arg.level == Level.TENSOR for arg in node.args)


class _Printer:
    def __init__(self, graph: Graph, axes: tuple[str, ...], style: Style) -> None:
        self._graph, self._axes, self._full_blocks = graph, axes, style.full_blocks
        self._types = {"float": STORED[graph.float_dtype], "int": "tl.int32"}
        self._templates = _TEMPLATES | _EXACT[graph.float_dtype]
        self._estimates = _ON_NVIDIA if style.for_nvidia else _PLAIN
        self.names = {node: f"v{i}" for i, node in enumerate(graph.nodes)}
        self.levels: tuple[float, ...] = ()

    def value(self, node: Expr) -> str:
        args = [self.names[arg] for arg in node.args]
        match node.op:
            case "const":
                return self._constant(node)
            case "scalar":
                return f"tl.load(scalars + {self._graph.scalars.index(node.detail)})"
            case "load":
                pointer, mask = self._place(node.detail)
                # What lanes outside the mask hold is neither stored nor reduced.
                loaded = f"tl.load({pointer}, {mask})"
                if node.detail.dtype == torch.bfloat16:
                    loaded = f"({loaded}.to(tl.int32) << 16).to(tl.float32, bitcast=True)"
                if node.detail.packed_bits:
                    return _unpacked(f"{loaded}.to(tl.int32)", node.detail)
                return f"{loaded}.to({self._types[node.kind]})"
            case "lookup":
                first, self.levels = len(self.levels), self.levels + node.detail
                return f"tl.load(levels + {first} + {args[0]})"
            case "to_float":
                return f"{args[0]}.to({self._types['float']})"
            case op if op in REDUCTIONS:
                neutral = f"tl.full((), {REDUCTIONS[op]}, {self._types[node.kind]})"
                inside = self._inside(args[0], neutral)
                reduce, chunks = "tl." + op.removeprefix("block_"), self._axes.index("CHUNKS")
                return f"{reduce}({reduce}({inside}, {chunks}, keep_dims=True), 2, keep_dims=True)"
            case "and" | "or" if node.kind == "bool" and _has_scalar_beside_tile(node):
                # The interpreter spreads a comparison of two floats over a tile as floats.
                left, right = (f"{arg}.to(tl.int32)" for arg in args)
                return f"({left} {_INFIX[node.op]} {right}) != 0"
            case "fma":  # unlike the operators, it does not broadcast in every version
                if node.level != Level.TENSOR:
                    kept = self._axes if node.level == Level.ELEMENT else ("BLOCKS",)
                    args = [
                        f"tl.broadcast_to({arg}, {shape_of(self._axes, *kept)})" for arg in args
                    ]
        templates = self._templates
        if node in self._graph.estimable:
            templates = self._estimates if node.level == Level.ELEMENT else _PLAIN
        return templates[node.op].format(*args)

    def store(self, buffer: Buffer, node: Expr) -> str:
        value = self.names[node]
        if buffer.per == "band":
            return f"sums{self._graph.buffers.index(buffer)} += {self._inside(value, '0.0')}"
        if buffer.dtype == torch.bfloat16:
            value = f"({value}.to(tl.float32).to(tl.int32, bitcast=True) >> 16)"
        if bits := buffer.packed_bits:
            shape = f"({', '.join(self._axes[:2])}, LANES // {8 // bits}, {8 // bits})"
            codes = f"tl.reshape({self._inside(f'{value} & {2**bits - 1}', '0')}, {shape})"
            shifts = f"(tl.arange(0, {8 // bits}) * {bits})[None, None, None, :]"
            value = f"tl.sum({codes} << {shifts}, 3)"
        pointer, mask = self._place(buffer)
        return f"tl.store({pointer}, {value}.to({STORED[buffer.dtype]}), {mask})"

    def down_the_band(self, lines: list[str]) -> list[str]:
        """Repeat the lines for each tile of a band. Threads combine their sums only at its end."""
        bands = [i for i, buffer in enumerate(self._graph.buffers) if buffer.per == "band"]
        zeros = f"tl.zeros(({', '.join(self._axes)}), {self._types['float']})"
        summed = f"{self._axes.index('BLOCKS')}, keep_dims=True"
        return [
            *(f"sums{i} = {zeros}" for i in bands),
            "for down in range(0, height, BLOCKS):",
            *(f"    {line}" for line in lines),
            *(f"tl.store(p{i}, tl.sum(sums{i}, {summed}), in_columns)" for i in bands),
        ]

    def _inside(self, value: str, otherwise: str) -> str:
        """The value in the whole tile, with another one past the end of a short block."""
        if self._full_blocks:
            return f"tl.broadcast_to({value}, ({', '.join(self._axes)}))"
        return f"tl.where(in_block, {value}, {otherwise})"

    def _constant(self, node: Expr) -> str:
        literal = repr(node.detail) if math.isfinite(node.detail) else f"float('{node.detail}')"
        return f"tl.full((), {literal}, {self._types[node.kind]})"

    def _place(self, buffer: Buffer) -> tuple[str, str | None]:
        """The buffer's pointers, and the mask of those that are inside it."""
        of_elements = f"in_bytes{buffer.packed_bits}" if buffer.packed_bits else "in_block"
        if buffer.per == "column" and self._graph.has_bands:
            of_elements = "in_columns"
        masks = {Level.TENSOR: None, Level.BLOCK: "in_job", Level.ELEMENT: of_elements}
        return f"p{self._graph.buffers.index(buffer)}", masks[buffer.level]
