"""The compiled worker, which takes tasks from a launch's `table`.

Each thread takes the next free task until none is left, so a slow core holds nobody up.
"""

from array import array
from collections.abc import Sequence
from enum import IntEnum

from llvmlite import ir

from lowbit.backends import table as tables
from lowbit.backends.cpu.builder import I32, I64, POINTER, VOID, Builder, Value
from lowbit.backends.cpu.jit import Target
from lowbit.backends.cpu.tiles import Run, TileWriter, loop_size
from lowbit.backends.cpu.vectors import STORED, scalar_type
from lowbit.backends.jobs import Inputs, Region
from lowbit.backends.table import Field
from lowbit.ir.expr import Graph, Level

TASK_SIZE = 1 << 16  # elements

_Header = IntEnum("_Header", "NEXT_TASK TASKS FLOAT_MODE", start=0)


def outline(graph: Graph, regions: Sequence[Region]) -> tables.Table:
    size = loop_size(graph)
    return tables.outline(graph, regions, size, TASK_SIZE // size, len(_Header))


def filled(graph: Graph, blank: tables.Table, inputs: Inputs, float_mode: int) -> "array[int]":
    words, tasks, pending = tables.filled(graph, blank, inputs)
    words[_Header.TASKS], words[_Header.FLOAT_MODE] = tasks, float_mode
    for position, value in pending.items():
        number = tables.as_floats(graph, [value.item()]).tobytes()
        start = position * len(number)
        memoryview(words).cast("B")[start : start + len(number)] = number
    return words


def write_module(graph: Graph, target: Target) -> ir.Module:
    """A module with `work`, a `threads.Worker`, and `float_mode`, which `filled` needs."""
    module = ir.Module()
    b = Builder(module, "float_mode", I64)
    b.ret(_float_mode(b, target))

    b = Builder(module, "work", VOID, I64, I64, POINTER)
    table = b.function.args[2]
    # Flush-to-zero is set per thread. Use the caller's, or results would depend on who ran what.
    own_mode = _float_mode(b, target)
    _set_float_mode(b, target, b.get(table, I64, _Header.FLOAT_MODE))
    current = b.variable(b.at(table, I64, len(_Header)))
    with b.forever() as only_while:
        task = b.atomic_rmw("add", b.at(table, I64, _Header.NEXT_TASK), I64(1), "monotonic")
        only_while(b.icmp_signed("<", task, b.get(table, I64, _Header.TASKS)))
        with b.forever() as searching:
            record = b.get(current, POINTER)
            searching(b.icmp_signed(">=", task, b.get(record, I64, Field.STOP_TASK)))
            b.put(b.at(record, I64, tables.record_size(graph)), current)
        run = _read_record(b, graph, table, record, task)
        TileWriter(b, graph, run, target.register_lanes).write()
    _set_float_mode(b, target, own_mode)
    b.ret_void()
    return module


def _read_record(b: Builder, graph: Graph, table: Value, record: Value, task: Value) -> Run:
    fields = {field.name: b.get(record, I64, field) for field in Field}
    pointers = {
        buffer: b.inttoptr(b.get(record, I64, len(Field) + i), POINTER)
        for i, buffer in enumerate(graph.buffers)
    }
    inputs = {}
    for node in graph.nodes:
        if node.op == "key":
            inputs[node] = b.trunc(fields["KEY"], I32)
        elif node.op == "scalar":
            position = b.add(fields["SCALARS"], I64(graph.scalars.index(node.detail)))
            inputs[node] = b.get(table, scalar_type(graph, node), position)
        elif node.op == "load" and node.level == Level.TENSOR:
            inputs[node] = b.get(pointers[node.detail], STORED[node.detail.dtype])
    task_blocks = I64(TASK_SIZE // loop_size(graph))
    first = b.mul(b.sub(task, fields["FIRST_TASK"]), task_blocks)
    stop = b.math("smin", b.add(first, task_blocks), fields["BLOCKS"])
    rows = fields["ROW_LENGTH"], fields["FIRST_ELEMENT"], fields["ROW_GAP"]
    return Run(pointers, inputs, *rows, first, stop)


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
