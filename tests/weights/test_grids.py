"""Floats that were decoded from an 8-bit weight give its codes and scales back."""

import pytest
import torch
from table import assert_identical, needs_llvm

from lowbit.formats.int8_weight import SCALES
from lowbit.formats.weights import WEIGHT
from lowbit.state.int8 import floats, grids
from lowbit.state.int8.tensor import Int8Weight

pytestmark = needs_llvm
HALVES = [torch.bfloat16, torch.float16]


def trained(shape, dtype):
    """Its blocks' largest codes are all over the range that training leaves them in."""
    torch.manual_seed(0)
    per_row = shape[0], *[1] * (len(shape) - 1)
    sizes = torch.empty(per_row).uniform_(0.005, 0.1)
    weight = Int8Weight.of(torch.randn(shape) * sizes, dtype)
    codes = weight.parts[WEIGHT]
    factors = torch.empty(per_row).uniform_(0.76, 1.11)
    codes.copy_((codes * factors).round().clamp(-127, 127))
    return weight


@pytest.mark.parametrize("shape", [(4200, 128), (50, 300), (3, 20, 192), (3, 20, 64)], ids=str)
@pytest.mark.parametrize("is_widened", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_decoded_floats_give_the_same_bytes(dtype, is_widened, shape):
    weight = trained(shape, dtype)
    values = floats.of(weight).float() if is_widened else floats.of(weight)
    assert not torch.equal(Int8Weight.of(values).packed, weight.packed)
    assert_identical(floats.weight_of(values).packed, weight.packed)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_ordinary_floats_are_rounded_to_nearest_without_a_search(dtype, monkeypatch):
    monkeypatch.delattr(grids, "_restore")
    values = torch.randn(300, 260, generator=torch.Generator().manual_seed(0)).to(dtype)
    values[:5] = 0
    assert_identical(floats.weight_of(values).packed, Int8Weight.of(values).packed)


def test_new_rows_are_rounded_and_the_others_are_kept():
    weight, new = trained((100, 256), torch.bfloat16), torch.randn(4, 256).bfloat16()
    new[0], new[1, 3] = 0, torch.nan
    found = floats.weight_of(torch.cat([floats.of(weight), new]))
    for name in (WEIGHT, SCALES):
        expected = torch.cat([weight.parts[name], Int8Weight.of(new).parts[name]])
        torch.testing.assert_close(found.parts[name], expected, rtol=0, atol=0, equal_nan=True)


def test_grids_are_found_where_all_sampled_blocks_are_zeros():
    weight = trained((64, 256), torch.float32)
    weight.parts[WEIGHT][:, :128] = 0
    assert_identical(floats.weight_of(floats.of(weight)).parts[WEIGHT], weight.parts[WEIGHT])


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_a_block_that_lies_on_several_grids_keeps_its_values(dtype):
    values = floats.of(trained((200, 129), dtype))  # a row's last block has one element
    assert_identical(floats.of(floats.weight_of(values)), values)
