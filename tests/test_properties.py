"""Seeded property tests over shapes and values."""

import math

import pytest
import torch
from table import ANY_SHAPE, BASIC, EVERY_QUANTIZED, NATIVE, over, params_of, train

import lowbit
from lowbit.layout import Layout

hypothesis = pytest.importorskip("hypothesis")
given, st = hypothesis.given, hypothesis.strategies


def quick(examples):
    return hypothesis.settings(
        max_examples=examples, derandomize=True, deadline=None, database=None
    )


shapes = st.lists(st.sampled_from([1, 2, 3, 15, 16, 17, 127, 129, 300]), min_size=1, max_size=4)
shapes = shapes.filter(lambda shape: math.prod(shape) < 50_000).map(tuple)


@quick(150)
@given(shapes, st.integers(1, 3000), st.sampled_from([32, 128, 4096]))
def test_pieces_cover_a_tensor_in_order_and_between_blocks(shape, limit, block_size):
    layout, positions = Layout.of(shape), torch.arange(math.prod(shape)).view(shape)
    element = block = 0
    for piece in layout.pieces(limit, block_size):
        assert (piece.first_element, layout.entries_of(piece, block_size).start) == (element, block)
        assert element % layout.row_length % block_size == 0
        size = piece.rows * piece.row_length
        assert size <= max(limit, 128 * block_size)
        assert torch.equal(positions[piece.where].flatten(), torch.arange(size) + element)
        element += size
        block += piece.rows * math.ceil(piece.row_length / block_size)
    assert element == layout.size


def guarded(tensor):
    """A copy in the middle of a larger buffer, and the bytes on both sides of it."""
    raw = torch.full((tensor.nbytes + 512,), 0xA5, dtype=torch.uint8)
    inside = raw[256:-256].view(tensor.dtype).view(tensor.shape).copy_(tensor)
    return inside, [raw[:256], raw[-256:]]


@over(
    ANY_SHAPE,
    formats=["auto8", "auto4", "auto16", "dynamic2048sr", "affine4", "fp32"],
    backends=NATIVE,
)
@quick(15)
@given(shape=shapes, master_bits=st.sampled_from([None, 24]))
def test_a_step_writes_only_inside_its_tensors(setup, shape, master_bits):
    data, guards = guarded(torch.randn(shape, dtype=torch.bfloat16))
    optimizer = setup.ours([torch.nn.Parameter(data)], min_size=0, master_bits=master_bits)
    train(optimizer, steps=1)
    [param] = params_of(optimizer)
    state = optimizer.state[param]
    for key in list(state)[4:]:
        state[key], more = guarded(state[key])
        guards += more
    train(optimizer, steps=1)
    assert optimizer.state[param] is state
    assert (torch.cat(guards) == 0xA5).all()


@over([*BASIC, "adagrad", "lion", "ademamix"], formats=EVERY_QUANTIZED)
@quick(10)
@given(low=st.integers(-44, 38), spread=st.integers(0, 80), seed=st.integers(0, 99))
def test_any_finite_gradients_leave_a_state_that_loads_and_decodes(setup, low, spread, seed):
    torch.manual_seed(seed)
    param = torch.nn.Parameter(torch.zeros(16, 300))
    optimizer = setup.ours([param])
    for _ in range(3):
        exponents = (low + spread * torch.rand(16, 300, dtype=torch.float64)).clamp(max=37)
        param.grad = (torch.randn(16, 300).sign() * 10**exponents).float()
        optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert param.isfinite().all()
    assert all(x.isfinite().all() for x in optimizer.dense_state_dict()["state"][0].values())


@quick(40)
@given(shapes, st.integers(-30, 30), st.sampled_from(["dynamic", "auto", "linear", "affine"]))
def test_quantize_is_within_a_coarse_step_of_each_row(shape, exponent, scheme):
    torch.manual_seed(0)
    values = torch.randn(shape) * 10.0**exponent
    found = lowbit.quantize(values, scheme=scheme).dequantize()
    rows = Layout.of(shape).rows
    worst = (found - values).view(rows, -1).abs().amax(1)
    assert (worst <= 0.02 * values.view(rows, -1).abs().amax(1)).all()
