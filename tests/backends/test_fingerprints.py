"""Fingerprints, from the compiled loop and from Python, against the tensors' own attributes."""

import itertools
import sys

import pytest
import torch
from table import assert_identical, snapshot, train, weights

import lowbit
from lowbit.backends import fingerprints as module
from lowbit.backends.fingerprints import fingerprints

HAS_INTERFACE = hasattr(torch.Tensor, "__dlpack_c_exchange_api__")


@pytest.fixture(params=["compiled", "python"])
def either_way(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(module, "_quickest", lambda: module._in_python)
    elif not HAS_INTERFACE:
        pytest.skip("this torch has no C interface for DLPack")
    else:
        assert module._quickest() is not module._in_python


def many_kinds():
    dtypes = [torch.float32, torch.int32, torch.bfloat16, torch.float16, torch.int8, torch.uint8]
    shapes = [(), (1,), (0,), (6,), (1, 6), (6, 1), (2, 3), (3, 2), (3, 3), (1, 2, 3, 1, 2)]
    plain = [torch.zeros(x, dtype=dtype) for x, dtype in itertools.product(shapes, dtypes)]
    square = torch.zeros(3, 3)
    views = [square.t(), square[1:], square[:, :2], square[0].expand(3, 3), square.view(-1)[1:7]]
    return [*plain, *views, torch.nn.Parameter(square)]


def test_kinds_are_equal_exactly_where_the_attributes_are(either_way):
    tensors = many_kinds() + many_kinds()
    found = fingerprints(tensors)
    assert list(found.addresses) == [tensor.data_ptr() for tensor in tensors]
    attributes = [(type(x), x.dtype, x.shape, x.stride()) for x in tensors]
    pairs = set(zip(found.kinds, attributes, strict=True))
    assert len(pairs) == len(set(found.kinds)) == len(set(attributes)) > 60


@pytest.mark.parametrize("other", [None, 3, "text", torch.ones(3).to_sparse()], ids=repr)
def test_what_is_no_dense_tensor_has_no_fingerprint(either_way, other):
    assert fingerprints([torch.ones(3), other, torch.ones(3)]) is None


def test_taking_fingerprints_leaves_reference_counts_alone(either_way):
    tensors = [torch.nn.Parameter(torch.ones(3))] * 1000

    def counts():
        return sys.getrefcount(tensors[0]), sys.getrefcount(torch.nn.Parameter)

    fingerprints(tensors)
    before = counts()
    fingerprints(tensors)
    assert counts() == before


def test_a_run_is_the_same_without_the_compiled_loop(monkeypatch):
    def run():
        torch.manual_seed(0)
        train(optimizer := lowbit.LAMB(weights((16, 512), (9,)), max_grad_norm=1.0))
        return snapshot(optimizer)

    expected = run()
    monkeypatch.setattr(module, "_quickest", lambda: module._in_python)
    assert_identical(run(), expected)
