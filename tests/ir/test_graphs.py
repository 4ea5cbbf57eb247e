"""The expression layer, noise and layout, against plain Python."""

import math

import pytest
import torch
from table import EVERY_BACKEND

from lowbit.backends import kernel_for
from lowbit.backends.jobs import Job
from lowbit.ir import expr, noise
from lowbit.ir.expr import Buffer, Graph, Level, load, wrap
from lowbit.ir.layout import Layout

A, B = Buffer("a", torch.int32), Buffer("b", torch.int32)
OUT = Buffer("out", torch.int32)


def run(graph, backend, *tensors, key=0, first=0):
    named = {buffer.name: tensor for buffer, tensor in zip(graph.buffers, tensors, strict=True)}
    job = Job(named, Layout.of(tensors[0].shape), {}, key, first)
    kernel_for(graph, tensors[0].device, backend, job.layout.row_length, rows=1000).run([job])


@pytest.mark.parametrize("backend", EVERY_BACKEND)
@pytest.mark.parametrize(
    ("traced", "plain"),
    [
        (lambda a, b: a * b + 0xDEADBEEF - b, None),
        (lambda a, b: (a << (b & 31)) ^ (a >> (b & 31)) | -b, None),
        (lambda a, b: a.logical_shift(b & 31), lambda a, b: a % 2**32 >> (b & 31)),
        (lambda a, b: expr.clamp(a, -5, abs(b >> 1)), lambda a, b: min(abs(b >> 1), max(a, -5))),
        (
            lambda a, b: expr.where((a >= b) & (b > 0) | a.equals(0), 1, b),
            lambda a, b: 1 if a >= b > 0 or a == 0 else b,
        ),
    ],
)
def test_integer_operations(backend, traced, plain):
    a, b = torch.randint(-(2**31), 2**31, (2, 333), dtype=torch.int32)
    a[:3] = torch.tensor([0, -(2**31), 2**31 - 1])
    out = torch.zeros_like(a)
    run(Graph({OUT: traced(load(A), load(B))}, None, (A, B)), backend, a, b, out)
    pairs = zip(a.tolist(), b.tolist(), strict=True)
    assert out.tolist() == [wrap((plain or traced)(*pair)) for pair in pairs]


@pytest.mark.parametrize("backend", EVERY_BACKEND)
@pytest.mark.parametrize("length", [1, 6, 15, 32, 47, 200])
def test_chained_reductions_in_place_over_ragged_rows(backend, length):
    a, sums = load(A), Buffer("sums", torch.int32, Level.BLOCK)
    shifted = a - expr.block_min(a)
    flagged = expr.where((a > -50) & (expr.block_max(shifted) > 90), shifted, load(B))
    graph = Graph({A: flagged, B: a, sums: expr.block_sum(flagged)}, 32, (A, B, sums))
    x, y = torch.randint(-100, -1, (2, 37, length), dtype=torch.int32)
    results = [x.clone(), y.clone(), torch.zeros(37, math.ceil(length / 32), dtype=torch.int32)]
    run(graph, backend, *results)
    expected = []
    for block, other in zip(x.split(32, 1), y.split(32, 1), strict=True):
        above = block - block.amin(1, keepdim=True)
        expected.append(above.where((block > -50) & (above.amax(1, keepdim=True) > 90), other))
    assert torch.equal(results[0], torch.cat(expected, 1))
    assert torch.equal(results[1], x)
    assert results[2].tolist() == torch.stack([block.sum(1) for block in expected], 1).tolist()


@pytest.mark.parametrize("backend", EVERY_BACKEND)
@pytest.mark.parametrize("length", [1, 2, 5, 15, 32, 33, 47, 200])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8], ids=str)
def test_packed_buffers_of_two_widths(backend, length, dtype):
    def packed(rows, bits):
        def byte(codes):
            return sum(code % 2**bits << i * bits for i, code in enumerate(codes.tolist()))

        return torch.tensor([[*map(byte, row.split(8 // bits))] for row in rows]).to(dtype)

    def codes(bits):
        lowest = -(2 ** (bits - 1)) * dtype.is_signed
        return torch.randint(lowest, lowest + 2**bits, (2, 37, length), dtype=torch.int32)

    (old4, new4), (old2, new2) = codes(4), codes(2)
    four, two = (Buffer(f"{bits} bits", dtype, packed_bits=bits) for bits in (4, 2))
    swap = {A: load(four), four: load(A), B: load(two), two: load(B)}
    tensors = [new4.clone(), packed(old4, 4), new2.clone(), packed(old2, 2)]
    run(Graph(swap, 32, (A, four, B, two)), backend, *tensors)
    for found, expected in zip(
        tensors, [old4, packed(new4, 4), old2, packed(new2, 2)], strict=True
    ):
        assert torch.equal(found, expected)


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_a_value_per_tensor_reaches_elements_and_blocks(backend):
    gain, sums = Buffer("gain", torch.int32, Level.TENSOR), Buffer("sums", torch.int32, Level.BLOCK)
    total = expr.block_sum(load(A) * load(gain)) + load(gain)
    graph = Graph({A: total * load(gain) + load(A), sums: total}, 32, (A, gain, sums))
    x = torch.randint(100, (37, 20), dtype=torch.int32)
    found = [x.clone(), torch.tensor([3], dtype=torch.int32), torch.zeros(37, 1, dtype=torch.int32)]
    run(graph, backend, *found)
    assert torch.equal(found[2], 3 * x.sum(1, keepdim=True) + 3)
    assert torch.equal(found[0], 3 * found[2] + x)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: load(A) + 0.5,
        lambda: load(A) + expr.scalar("x"),
        lambda: load(A).sqrt(),
        lambda: max(load(A), load(B)),
        lambda: expr.where(load(A) == load(B), 0, 1),
        lambda: expr.block_max(load(A).to_float()),
        lambda: Graph({OUT: expr.scalar("x")}),
        lambda: Graph({OUT: expr.block_max(load(A))}),
        lambda: Graph({OUT: load(Buffer("nibbles", torch.uint8, packed_bits=4))}),
        lambda: Graph({Buffer("once", torch.int32, Level.TENSOR): expr.const(1)}),
    ],
)
def test_mistakes_fail_while_tracing(mistake):
    with pytest.raises(TypeError):
        mistake()


def draw(backend, stream, key, first=0, count=1 << 14):
    out = torch.zeros(count, dtype=torch.int32)
    graph = Graph({OUT: noise.below(noise.uniform(stream), 16)})
    run(graph, backend, out, key=key, first=first)
    return out / 65536


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_noise_is_uniform_and_uncorrelated_between_elements_slots_and_parameters(backend):
    keys = [noise.key_for(*x) for x in [(0, 0, 1), (0, 0, 1, 1), (0, 1, 1), (1, 0, 1)]]
    rows = [draw(backend, stream, key) for stream in (-1, 0, 1, 2) for key in keys]
    rows += [draw(backend, s, keys[0], first) for s in (0, 1) for first in (1, 2, 128, 768)]
    for row in rows:
        assert (torch.histc(row, 16, 0, 1) - 1024).abs().max() < 5 * 32
    assert (torch.stack(rows).corrcoef() - torch.eye(len(rows))).abs().max() < 0.05


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_noise_follows_the_global_index(backend):
    start = 2**31 - 100
    whole = draw(backend, 1, 2**32 - 1, start, 300)
    assert torch.equal(whole[170:], draw(backend, 1, 2**32 - 1, start + 170, 130))


@pytest.mark.parametrize("backend", EVERY_BACKEND)
@pytest.mark.parametrize("block_size", [None, 32])
@pytest.mark.parametrize("shape", [(700, 5), (3, 4100), (3, 60000)], ids=str)
def test_the_index_skips_the_gap_between_rows(backend, block_size, shape):
    rows, length = shape
    out, graph = (
        torch.zeros(shape, dtype=torch.int32),
        Graph({OUT: expr.element_index()}, block_size),
    )
    job = Job({"out": out}, Layout.of(shape), {}, 0, first_element=2**32 + 7, row_gap=11)
    kernel_for(graph, out.device, backend, length, rows).run([job])
    assert torch.equal(out, torch.arange(rows * (length + 11)).view(rows, -1)[:, :length].int() + 7)


@pytest.mark.parametrize(
    ("shape", "rows", "length"),
    [
        ((), 1, 1),
        ((9000,), 1, 9000),
        ((2048, 16), 2048, 16),
        ((4, 5, 128), 20, 128),
        ((4, 5, 127), 4, 635),
        ((4, 5, 64, 2), 20, 128),
        ((64, 3, 3, 3), 64, 27),
    ],
)
def test_rows(shape, rows, length):
    layout = Layout.of(shape)
    assert (layout.rows, layout.row_length) == (rows, length)
