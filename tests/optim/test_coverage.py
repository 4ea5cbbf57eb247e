"""Every optimizer meets every format, back end and dtype, beside an independent reference.

Most tests run on a part of the table. The cases here are built from all of it, so a new row is
covered with no change to this file.
"""

from dataclasses import replace
from itertools import cycle, product

import pytest
import torch
from table import (
    EVERY_BACKEND,
    EVERY_FORMAT,
    OPTIMIZERS,
    QUANTIZED_DTYPES,
    Setup,
    error,
    is_quantized,
    over,
    train,
    twins,
    weights,
)

import lowbit
from lowbit.optim import catalogue

#: The error of 4 bits would hide a fault of a back end or a dtype.
FINE_FORMATS = [name for name in EVERY_FORMAT if Setup("adamw", name, "auto").bits in (8, 16)]


def dtypes_of(optimizer):
    return [x for x in QUANTIZED_DTYPES if OPTIMIZERS[optimizer].takes_complex or not x.is_complex]


def covering_cases():
    """For each optimizer, enough cases to take each of its dtypes and each back end once.

    The back ends and formats go round, so that different optimizers get different pairs.
    """
    backends, formats = cycle(EVERY_BACKEND), cycle(FINE_FORMATS)
    for optimizer in OPTIMIZERS:
        dtypes = dtypes_of(optimizer)
        for i in range(max(len(dtypes), len(EVERY_BACKEND))):
            yield Setup(optimizer, next(formats), next(backends)), dtypes[i % len(dtypes)]


def test_the_table_and_the_catalogue_have_every_optimizer_of_the_package():
    exported = {name: getattr(lowbit, name) for name in lowbit.__all__}
    classes = {name: x for name, x in exported.items() if isinstance(x, type)}
    optimizers = {name for name, x in classes.items() if issubclass(x, torch.optim.Optimizer)}
    assert optimizers == {row.kind.__name__ for row in OPTIMIZERS.values()}
    assert optimizers == set(catalogue.OPTIMIZERS)


def test_the_covering_cases_give_each_optimizer_every_backend_and_dtype():
    cases = list(covering_cases())
    assert {(s.optimizer, s.backend) for s, _ in cases} == set(product(OPTIMIZERS, EVERY_BACKEND))
    wanted = {(name, dtype) for name in OPTIMIZERS for dtype in dtypes_of(name)}
    assert {(setup.optimizer, dtype) for setup, dtype in cases} == wanted


@over(formats=EVERY_FORMAT, fully=True)
def test_every_format_follows_the_reference(setup):
    ours = weights(setup.quantizable((16, 512)), (70, 101), (1, 100))
    theirs, start = twins(ours), twins(ours)
    # Compensation moves a weight ahead of time. If steps keep growing, that is most of its way.
    arguments = setup.row.steady if setup.format in ("auto4", "codebook4") else {}
    train(setup.ours(ours, **arguments), setup.torchs(theirs, **arguments), steps=30)
    for found, truth, origin in zip(ours, theirs, start, strict=True):
        assert error(found, truth, origin) < setup.tolerance


@pytest.mark.parametrize(("setup", "dtype"), list(covering_cases()), ids=str)
def test_every_backend_and_dtype_follows_the_reference(setup, dtype):
    [ours] = weights((16, 301), dtype=dtype)
    # The reference has no stochastic rounding, so it keeps half-precision weights in fp32.
    start = ours.detach().to(torch.promote_types(dtype, torch.float32), copy=True)
    # A first step of half the weight's size is far above a half-precision last place.
    [theirs], lr = twins([start]), setup.lr_for_a_step_of(0.5, start)
    optimizer = setup.ours([ours], lr=lr)
    train(optimizer, setup.torchs([theirs], lr=lr), steps=3)
    assert is_quantized(optimizer, ours) == setup.quantizes_matrices
    assert error(ours, theirs, start) < setup.tolerance + torch.finfo(dtype).eps


@pytest.mark.parametrize(("name", "backend"), list(zip(OPTIMIZERS, cycle(EVERY_BACKEND))))
def test_float64_weights_follow_the_reference_in_double_precision(name, backend):
    setup, [ours] = Setup(name, "auto8", backend), weights((16, 301), dtype=torch.float64)
    [theirs], [start] = twins([ours]), twins([ours])
    train(setup.ours([ours], weight_decay=0.1), setup.torchs([theirs], weight_decay=0.1), steps=3)
    # Muon orthogonalises in bf16, whatever the weight's dtype.
    bound = replace(setup, format="fp32").tolerance if name == "muon" else 1e-13
    assert error(ours, theirs, start) < bound
