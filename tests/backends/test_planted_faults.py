"""The emulator finds faults that are planted in the printed kernels, and says what they are.

A kernel with most of these can still give the right values, so comparing would not show them.
"""

import pytest
import torch
from table import needs_emulator, train, weights

import lowbit
from lowbit.backends import kernel_for
from lowbit.backends.jobs import Job
from lowbit.ir.expr import Buffer, Graph, Level, load
from lowbit.ir.layout import Layout

pytestmark = [pytest.mark.slow, needs_emulator, pytest.mark.usefixtures("fresh_kernels")]


FAULTS = {
    "a false alignment": (
        (r"\+ start, VECTOR \* (\d)\)", r"+ start + 1, VECTOR * \1)"),
        r"misaligned 16-byte access to global memory .*, in `.*ld\.global\.v4",
    ),
    "a load without its mask": (
        (r"tl\.load\((p\d+), in_block\)", r"tl.load(\1)"),
        r"access outside global memory .*ld\.global",
    ),
    "a mask that lets one more block through": (
        ("in_job = lines <", "in_job = lines <="),
        "access outside global memory",
    ),
    "a read past the end of the table": (
        (r"tl\.load\(scalars \+ 0\)", "tl.load(scalars + 0) + 0 * tl.load(scalars + 64)"),
        "access outside global memory",
    ),
    "a store to the table": (
        (r"(in_tasks = .*)", r"\1; tl.store(changing, tl.load(changing))"),
        "write to a tensor that is only to be read",
    ),
    "tiles that overlap": (
        (r"first_block = in_tasks \* BLOCKS", "first_block = in_tasks * (BLOCKS - 1)"),
        "blocks race for global memory",
    ),
}


@pytest.mark.parametrize(("change", "message"), FAULTS.values(), ids=FAULTS)
def test_a_fault_in_a_step_is_found(plant, change, message):
    plant(*change)
    with pytest.raises(RuntimeError, match=f"Fault: .*{message}"):
        train(lowbit.SGD(weights((16, 512)), momentum=0.9, backend="triton"), steps=1)


@pytest.mark.parametrize("has_barrier", [True, False])
def test_a_missing_barrier_is_found(plant, has_barrier):
    """Four warps read each block's count, and one of them overwrites it."""
    values, counts = Buffer("values", torch.int32), Buffer("counts", torch.int32, Level.BLOCK)
    graph = Graph({values: load(values) + load(counts), counts: load(counts) + 1}, 2048)
    tensors = {x.name: torch.ones(2, 2048 // x.span(2048), dtype=x.dtype) for x in graph.buffers}

    def run():
        kernel = kernel_for(graph, torch.device("cpu"), "triton", 2048)
        kernel.run([Job(tensors, Layout.of((2, 2048)))])

    if has_barrier:
        run()
        assert all((tensor == 2).all() for tensor in tensors.values())
    else:
        plant(r"tl\.debug_barrier\(\)", "pass")
        with pytest.raises(RuntimeError, match="Fault: warps race for global memory"):
            run()
