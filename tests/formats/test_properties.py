"""Seeded property tests over shapes and values."""

import math

import torch
from strategies import given, quick, shapes, st
from table import BASIC, EVERY_QUANTIZED, over

import lowbit
from lowbit.ir.expr import Buffer, Level
from lowbit.ir.layout import Layout


@quick(150)
@given(shapes, st.integers(1, 3000), st.sampled_from([32, 128, 4096]))
def test_pieces_cover_a_tensor_in_order_and_between_blocks(shape, limit, block_size):
    layout, positions = Layout.of(shape), torch.arange(math.prod(shape)).view(shape)
    element = block = 0
    scales = Buffer("scales", torch.float32, Level.BLOCK)
    for piece in layout.pieces(limit, block_size):
        first_block = layout.entries_of(piece, scales, block_size).start
        assert (piece.first_element, first_block) == (element, block)
        assert element % layout.row_length % block_size == 0
        size = piece.rows * piece.row_length
        assert size <= max(limit, 128 * block_size)
        assert torch.equal(positions[piece.where].flatten(), torch.arange(size) + element)
        element += size
        block += piece.rows * math.ceil(piece.row_length / block_size)
    assert element == layout.size


@over([*BASIC, "adagrad", "lion", "ademamix", "factored", "schedule-free"], formats=EVERY_QUANTIZED)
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
