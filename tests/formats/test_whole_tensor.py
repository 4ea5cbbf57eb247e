"""block_size="tensor": one scale for all the rows."""

import pytest
import torch
from table import (
    EVERY_COMPILED,
    WITHOUT_NORMS,
    assert_identical,
    error,
    having,
    over,
    params_of,
    snapshot,
    through_file,
    train,
    twins,
    values,
    weights,
)

import lowbit
from lowbit.backends.base import Kernel

each_family = over(
    having(WITHOUT_NORMS, quantizes_matrices=True),
    ["auto8", "auto4", "dynamic", "affine4"],
    ["auto"],
)


@each_family
def test_a_single_row_is_one_ordinary_block(setup):
    whole = setup.ours(weights((1, 4095)), block_size="tensor", min_size=0)
    block = setup.ours(twins(params_of(whole)), block_size=4096, min_size=0, backend="torch")
    train(whole, block)
    assert_identical(params_of(whole), params_of(block))


@each_family
def test_pieces_and_strides_change_nothing(setup, monkeypatch):
    [plain] = weights((41, 301))
    strided = torch.nn.Parameter(plain.detach().T.contiguous().T)
    [start] = twins([plain])
    torch.manual_seed(1)
    first = setup.ours([plain], block_size="tensor")
    train(first)
    monkeypatch.setattr(Kernel, "piece_size", 2000)
    torch.manual_seed(1)
    second = setup.ours([strided], block_size="tensor")
    train(second)
    if setup.row.coupled_by:  # its sums are added up in another order
        assert error(strided, plain, start) < 1e-3
    else:
        assert_identical(snapshot(second), snapshot(first))


@each_family
def test_state_with_one_scale_resumes_and_converts(setup):
    first = setup.ours(weights((41, 301)), block_size="tensor")
    train(first)
    second = setup.ours(twins(params_of(first)), block_size="tensor")
    second.load_state_dict(through_file(first.state_dict()))
    [state] = second.state.values()
    scales = [values(state, key) for key in state if ":tensor:" in key and "codes" not in key]
    assert {x.shape for x in scales} == {(1,)}
    train(first, second)
    assert_identical(snapshot(second), snapshot(first))
    second.param_groups[0]["block_size"] = 64
    truth = setup.torchs(twins(params_of(first)))
    truth.load_state_dict(first.dense_state_dict())
    [start] = twins(params_of(first))
    train(first, second, truth, steps=40)
    for optimizer in (first, second):
        assert error(*params_of(optimizer), *params_of(truth), start) < setup.tolerance


@pytest.mark.parametrize("backend", EVERY_COMPILED)
def test_a_compiled_backend_refuses_one_scale_per_tensor(backend):
    with pytest.raises(ValueError, match="needs backend 'auto' or 'torch'"):
        lowbit.AdamW(weights((16, 512)), block_size="tensor", backend=backend)
    optimizer = lowbit.AdamW(weights((16, 512)), backend=backend)
    optimizer.param_groups[0]["block_size"] = "tensor"
    before = twins(params_of(optimizer))
    with pytest.raises(RuntimeError, match="cannot run block_size='tensor'"):
        train(optimizer)
    assert_identical(params_of(optimizer), before)
