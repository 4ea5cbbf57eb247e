"""Copies of an 8-bit weight are plain tensors, unless they take the weight's place."""

import pytest
import torch
from int8 import int8_weight, quantized
from table import assert_identical, train
from torch import nn

import lowbit
from lowbit.state.int8.tensor import Int8Weight

COPIES = {
    "float": lambda x: x.detach().float(),
    "data": lambda x: x.data.double(),
    "detached afterwards": lambda x: x.float().detach(),
    "copy=True": lambda x: x.detach().to(torch.float32, copy=True),
    "same dtype": lambda x: x.detach().to("cpu", copy=True),
    "type_as": lambda x: x.detach().type_as(torch.ones(1)),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_is_plain_and_can_hold_an_average(name):
    weight = int8_weight(dtype=torch.bfloat16)
    plain = nn.Parameter(weight.detach().clone())
    average, expected = COPIES[name](weight), COPIES[name](plain)
    assert type(average) is torch.Tensor
    for x in (average, expected):
        x.lerp_(torch.ones_like(x), 1e-4)
    assert_identical(average, expected)
    assert_identical(weight.detach().clone(), plain.detach())


def test_gradients_pass_through_a_copy():
    weight = int8_weight(dtype=torch.bfloat16)
    weight.float().square().sum().backward()
    assert_identical(weight.grad, 2 * weight.detach().clone())


@pytest.mark.parametrize("source", [lambda x: x.data, lambda x: x], ids=["data", "parameter"])
def test_a_copy_that_is_assigned_to_data_keeps_the_bytes(source):
    weight = int8_weight(dtype=torch.bfloat16)
    weight.data[0, 0] = torch.nan
    before = weight.packed.clone()
    for dtype in (torch.float32, torch.float16, torch.float64, torch.bfloat16):
        weight.data = source(weight).to(dtype)
        assert (type(weight), weight.dtype, weight.requires_grad) == (Int8Weight, dtype, True)
        assert_identical(weight.packed, before)
    train(lowbit.AdamW([weight]), steps=1)
    assert not torch.equal(weight.packed, before)


def test_a_write_to_an_assigned_copy_reaches_the_weight():
    weight = int8_weight(dtype=torch.bfloat16)
    weight.data = assigned = weight.data.float()
    assigned.zero_()
    assert not weight.any()


def test_a_copy_that_has_changed_or_has_an_alias_cannot_be_assigned():
    weight = int8_weight(dtype=torch.bfloat16)
    before, master = weight.packed.clone(), weight.data.float()
    for new in (master * 1.001, master.data, weight.data.clone(), master.T):
        with pytest.raises(RuntimeError, match="cannot become a plain tensor"):
            weight.data = new
        assert type(new) is torch.Tensor
    assert weight.dtype == torch.bfloat16
    assert_identical(weight.packed, before)


def test_a_refused_copy_stays_on_the_memory_of_its_alias():
    weight = int8_weight(dtype=torch.bfloat16)
    master = weight.data.float()
    alias = master.detach()
    with pytest.raises(RuntimeError, match="cannot become a plain tensor"):
        weight.data = master
    alias.zero_()
    assert not master.any()


def test_a_layer_that_got_the_weight_after_conversion_moves_it_in_8_bits():
    layer = nn.Linear(300, 64)
    layer.weight = weight = int8_weight()
    before = weight.packed.clone()
    assert layer.bfloat16().weight is weight
    assert weight.dtype == torch.bfloat16
    assert_identical(weight.packed, before)


def test_a_meta_weight_changes_its_dtype_in_8_bits():
    weight = quantized(nn.Linear(64, 64)).to("meta").weight
    weight.data = weight.data.bfloat16()
    assert (type(weight), weight.dtype, weight.is_meta) == (Int8Weight, torch.bfloat16, True)
