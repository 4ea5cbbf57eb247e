"""The table that describes a launch, and the compiled worker that reads it.

Every job is cut into tasks of a fixed number of blocks. Each thread takes the next free task
until none is left, so one call serves any number of tensors, and a slow core holds nobody up.
The table is 64-bit words: a `_Header`, then for each job a `_Record`, its pointers and its
scalars.
"""

import struct
from array import array
from collections.abc import Sequence
from enum import IntEnum

from llvmlite import ir

from lowbit.backends.base import Job
from lowbit.backends.cpu.builder import F64, I32, I64, POINTER, VOID, Builder, Value
from lowbit.backends.cpu.jit import Target
from lowbit.backends.cpu.tiles import Run, TileWriter, loop_size
from lowbit.backends.cpu.vectors import scalar_type
from lowbit.expr import Graph
from lowbit.layout import ceil_div

TASK_SIZE = 1 << 16  # elements

_Header = IntEnum("_Header", "NEXT_TASK TASKS FLOAT_MODE", start=0)
_Record = IntEnum("_Record", "FIRST_TASK STOP_TASK BLOCKS ROW_LENGTH FIRST_ELEMENT KEY", start=0)


def pack(graph: Graph, jobs: Sequence[Job], float_mode: int) -> "array[int]":
    size = loop_size(graph)
    task_blocks, count = TASK_SIZE // size, len(graph.scalars)
    words = [0, 0, float_mode]
    tasks, scalars = 0, None
    for job in jobs:
        if job.scalars is not scalars:
            scalars = job.scalars
            doubles = struct.pack(f"{count}d", *(float(scalars[name]) for name in graph.scalars))
            scalar_words = struct.unpack(f"{count}Q", doubles)
        layout = job.layout
        # Without blocks, rows mean nothing: one long row has no ragged ends.
        rows, length = (layout.rows, layout.row_length) if graph.block_size else (1, layout.size)
        blocks = rows * ceil_div(length, size)
        first, tasks = tasks, tasks + ceil_div(blocks, task_blocks)
        words += (first, tasks, blocks, length, job.first_element, job.noise_key)
        words += [tensor.data_ptr() for tensor in job.tensors]
        words += scalar_words
    words[_Header.TASKS] = tasks
    return array("Q", words)


def write_module(graph: Graph, target: Target) -> ir.Module:
    """A module with `work`, a `threads.Worker`, and `float_mode`, which `pack` needs."""
    module = ir.Module()
    b = Builder(module, "float_mode", I64)
    b.ret(_float_mode(b, target))

    b = Builder(module, "work", VOID, I64, I64, POINTER)
    table = b.function.args[2]
    # Flush-to-zero is set per thread. Use the caller's, or results would depend on who ran what.
    own_mode = _float_mode(b, target)
    _set_float_mode(b, target, b.get(table, I64, _Header.FLOAT_MODE))
    record_size = len(_Record) + len(graph.buffers) + len(graph.scalars)
    current = b.variable(b.at(table, I64, len(_Header)))
    with b.forever() as only_while:
        task = b.atomic_rmw("add", b.at(table, I64, _Header.NEXT_TASK), I64(1), "monotonic")
        only_while(b.icmp_signed("<", task, b.get(table, I64, _Header.TASKS)))
        with b.forever() as searching:
            record = b.get(current, POINTER)
            searching(b.icmp_signed(">=", task, b.get(record, I64, _Record.STOP_TASK)))
            b.put(b.at(record, I64, record_size), current)
        TileWriter(b, graph, _read_record(b, graph, record, task), target.register_lanes).write()
    _set_float_mode(b, target, own_mode)
    b.ret_void()
    return module


def _read_record(b: Builder, graph: Graph, record: Value, task: Value) -> Run:
    fields = {field.name: b.get(record, I64, field) for field in _Record}
    pointers = {
        buffer: b.inttoptr(b.get(record, I64, len(_Record) + i), POINTER)
        for i, buffer in enumerate(graph.buffers)
    }
    inputs = {}
    for node in graph.nodes:
        if node.op == "key":
            inputs[node] = b.trunc(fields["KEY"], I32)
        elif node.op == "scalar":
            position = len(_Record) + len(pointers) + graph.scalars.index(node.detail)
            inputs[node] = b.fptrunc(b.get(record, F64, position), scalar_type(graph, node))
    task_blocks = I64(TASK_SIZE // loop_size(graph))
    first = b.mul(b.sub(task, fields["FIRST_TASK"]), task_blocks)
    stop = b.math("smin", b.add(first, task_blocks), fields["BLOCKS"])
    return Run(pointers, inputs, fields["ROW_LENGTH"], fields["FIRST_ELEMENT"], first, stop)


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
