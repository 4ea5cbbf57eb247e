"""The compiled worker, which takes tasks from a launch's `table`.

Each thread takes the next free task until none is left, so a slow core holds nobody up.
"""

from array import array
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache

from llvmlite import ir

from lowbit.backends.base import SHORT_ROW
from lowbit.backends.cpu.builder import I1, I8, I32, I64, POINTER, VOID, Builder, Value
from lowbit.backends.cpu.jit import Target
from lowbit.backends.cpu.short_rows import ShortRowWriter
from lowbit.backends.cpu.tiles import Run, TileWriter, loop_size
from lowbit.backends.cpu.vectors import STORED, scalar_type
from lowbit.backends.jobs import Inputs, Region
from lowbit.backends.table import KEY, Field, Records, Table, as_floats
from lowbit.ir.expr import Graph, Level
from lowbit.ir.layout import BAND

TASK_SIZE = 1 << 16  # elements

_Header = IntEnum("_Header", "NEXT_TASK TASKS FIRST_CHANGING FLOAT_MODE", start=0)


def table_for(graph: Graph, width: int, regions: Sequence[Region]) -> Table:
    """Those for one job are kept, since a one-byte sum asks for its own at every write."""
    return (_kept_table if len(regions) == 1 else _new_table)(graph, width, tuple(regions))


def _new_table(graph: Graph, width: int, regions: tuple[Region, ...]) -> Table:
    return Table(graph, regions, loop_size(graph, width), _task_blocks(graph, width), len(_Header))


_kept_table = lru_cache(maxsize=256)(_new_table)


def _task_blocks(graph: Graph, width: int) -> int:
    """A power of two, so that only a tensor's last task leaves lanes empty."""
    return TASK_SIZE >> (loop_size(graph, width) - 1).bit_length()


def filled(graph: Graph, table: Table, inputs: Inputs, float_mode: int) -> "array[int]":
    words, pending = table.filled(inputs)
    words[_Header.TASKS], words[_Header.FIRST_CHANGING] = table.tasks, table.first_changing
    words[_Header.FLOAT_MODE] = float_mode
    for position, value in pending.items():
        number = as_floats(graph, [value.item()]).tobytes()
        start = position * len(number)
        memoryview(words).cast("B")[start : start + len(number)] = number
    return words


def write_module(graph: Graph, target: Target, width: int) -> ir.Module:
    """A module with `work`, a `threads.Worker`, and `float_mode`, which `filled` needs.

    It is for blocks of at most `width` elements, or up to 16, for rows of just that many.
    """
    module = ir.Module()
    b = Builder(module, "float_mode", I64)
    b.ret(_float_mode(b, target))

    b = Builder(module, "work", VOID, I64, I64, POINTER)
    table = b.function.args[2]
    # Flush-to-zero is set per thread. Use the caller's, or results would depend on who ran what.
    own_mode = _float_mode(b, target)
    _set_float_mode(b, target, b.get(table, I64, _Header.FLOAT_MODE))
    records = Records.of(graph)
    steady = b.variable(b.at(table, I64, len(_Header)))
    changing = b.variable(b.at(table, I64, b.get(table, I64, _Header.FIRST_CHANGING)))
    with b.forever() as only_while:
        task = b.atomic_rmw("add", b.at(table, I64, _Header.NEXT_TASK), I64(1), "monotonic")
        only_while(b.icmp_signed("<", task, b.get(table, I64, _Header.TASKS)))
        with b.forever() as searching:
            record, other = b.get(steady, POINTER), b.get(changing, POINTER)
            searching(b.icmp_signed(">=", task, b.get(record, I64, Field.STOP_TASK)))
            b.put(b.at(record, I64, records.steady_size), steady)
            b.put(b.at(other, I64, records.changing_size), changing)
        run = _read_records(b, graph, table, record, other, task, width)
        if width <= SHORT_ROW:
            ShortRowWriter(b, graph, run, target, width).write()
        else:
            TileWriter(b, graph, run, target, width).write()
    _set_float_mode(b, target, own_mode)
    b.ret_void()
    return module


def _read_records(
    b: Builder, graph: Graph, table: Value, steady: Value, changing: Value, task: Value, width: int
) -> Run:
    fields = {field.name: b.get(steady, I64, field) for field in Field}
    pointers = {
        buffer: b.inttoptr(b.get(record, I64, place), POINTER)
        for record, places in zip((steady, changing), Records.of(graph), strict=True)
        for buffer, place in places.items()
    }
    inputs = {}
    for node in graph.nodes:
        if node.op == "key":
            inputs[node] = b.trunc(b.get(changing, I64, KEY), I32)
        elif node.op == "scalar":
            position = b.add(fields["SCALARS"], I64(graph.scalars.index(node.detail)))
            inputs[node] = b.get(table, scalar_type(graph, node), position)
        elif node.op == "load" and node.level == Level.TENSOR:
            inputs[node] = b.get(pointers[node.detail], STORED[node.detail.dtype])
    in_job, length = b.sub(task, fields["FIRST_TASK"]), fields["ROW_LENGTH"]
    if graph.has_bands:
        per_row = b.ceil_div(length, loop_size(graph, width))
        first, stop = (b.mul(x, per_row) for x in _band(b, in_job, fields["MATRIX_ROWS"]))
    else:
        blocks = I64(_task_blocks(graph, width))
        first = b.mul(in_job, blocks)
        stop = b.math("smin", b.add(first, blocks), fields["BLOCKS"])
    for buffer in (x for x in graph.buffers if x.per == "band"):
        pointers[buffer] = b.at(pointers[buffer], STORED[buffer.dtype], b.mul(in_job, length))
        size = b.mul(length, I64(buffer.dtype.itemsize))
        b.intrinsic("memset", [POINTER, I64], VOID, pointers[buffer], I8(0), size, I1(0))
    rows = length, fields["FIRST_ELEMENT"], fields["ROW_GAP"], fields["MATRIX_ROWS"]
    return Run(pointers, inputs, *rows, first, stop)


def _band(b: Builder, number: Value, matrix_rows: Value) -> tuple[Value, Value]:
    """The first row of the band with that number, and the row after its last."""
    bands = b.ceil_div(matrix_rows, BAND)
    matrix = b.mul(b.udiv(number, bands), matrix_rows)
    first = b.add(matrix, b.mul(b.urem(number, bands), I64(BAND)))
    return first, b.math("smin", b.add(first, I64(BAND)), b.add(matrix, matrix_rows))


def _float_mode(b: Builder, target: Target) -> Value:
    if target.is_x86:
        register = b.stack(I32)
        b.intrinsic("x86.sse.stmxcsr", [], VOID, register)
        return b.zext(b.get(register, I32), I64)
    return b.intrinsic("aarch64.get.fpcr", [], I64) if target.is_arm else I64(0)


def _set_float_mode(b: Builder, target: Target, mode: Value) -> None:
    if target.is_x86:
        b.intrinsic("x86.sse.ldmxcsr", [], VOID, b.variable(b.trunc(mode, I32)))
    elif target.is_arm:
        b.intrinsic("aarch64.set.fpcr", [], VOID, mode)
