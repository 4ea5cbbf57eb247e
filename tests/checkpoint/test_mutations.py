"""Spoil valid checkpoints of every kind, in one place at a time, in every way listed here."""

import copy
import functools
import math
import warnings

import pytest
import torch
from table import (
    assert_identical,
    error,
    needs_llvm,
    params_of,
    slow_after,
    snapshot,
    train,
    twins,
    weights,
)
from torch.utils._python_dispatch import TorchDispatchMode

import lowbit

pytestmark = needs_llvm

SHAPES = [(16, 256), (5,)]
GONE = object()
VALUES = [GONE, None, "text", -1, 2**70, 0.5, math.nan, True, [], {}, [[1]], (None, None)]
VALUES += [torch.ones(2, 2), torch.tensor(3j), torch.ones(1).expand(10**6, 10**6)]


def peer(module, name):
    return lambda params: getattr(pytest.importorskip(module), name)(params)


def with_codebook(params):
    return lowbit.AdamW(params, bits=4, scheme=lowbit.fit_codebook(torch.randn(64, 128), 4))


#: What writes the checkpoint, and what reads it.
KINDS = {
    "ours": (lowbit.AdamW, lowbit.AdamW),
    "residuals": (functools.partial(lowbit.SGD, momentum=0.9, master_bits=32), lowbit.SGD),
    "codebook": (with_codebook, lowbit.AdamW),
    "torch": (torch.optim.AdamW, lowbit.AdamW),
    "bitsandbytes": (peer("bitsandbytes.optim", "AdamW8bit"), lowbit.AdamW),
    "torchao": (peer("torchao.optim", "AdamW4bit"), lowbit.AdamW),
}


def inside(value):
    if hasattr(value, "qmap"):  # torchao's
        return {key: vars(value)[key] for key in ("codes", "scale", "qmap")}
    return (
        value if isinstance(value, dict) else dict(enumerate(value)) if type(value) is list else {}
    )


def places(value, path=()):
    for key, inner in inside(value).items():
        yield (*path, key), inner
        yield from places(inner, (*path, key))


def with_change(value, path, new):
    key, *rest = path
    if hasattr(value, "qmap"):
        changed = type(value)(*inside(value).values(), value.signed, value.shape, value.dtype)
    else:
        changed = copy.copy(value)
    holder = vars(changed) if hasattr(value, "qmap") else changed
    holder[key] = with_change(holder[key], rest, new) if rest else new
    if holder[key] is GONE:
        del holder[key]
    return changed


def spoilt_forms(value):
    """Each with whether it still holds the same numbers."""
    yield from ((x, False) for x in VALUES)
    if type(value) is torch.Tensor:
        yield from ((x, False) for x in (value.flatten()[:-1], value.to("meta"), -value.clone()))
        yield from ((x, True) for x in (value[None], value.double(), value.to_sparse()))
        yield value.to(torch.int32), not value.is_floating_point()
        if value.is_floating_point():
            yield from ((torch.full_like(value, x), False) for x in (math.nan, math.inf))


class SmallAllocations(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if type(result) is torch.Tensor and result.layout is torch.strided:
            assert result.untyped_storage().nbytes() < 1 << 20
        return result


@pytest.mark.parametrize("kind", slow_after(1, KINDS))
def test_each_loads_as_it_should_or_is_refused_with_nothing_changed(kind):
    write, read = KINDS[kind]
    dtype = torch.bfloat16 if kind == "residuals" else torch.float32
    with torch.compiler.set_stance("force_eager"):
        train(source := write(weights(*SHAPES, dtype=dtype)), steps=2)
    saved, refusals = source.state_dict(), 0

    def loaded(state):
        optimizer = read(twins(params_of(source)))
        optimizer.load_state_dict(state)
        return optimizer

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        truth, victim = loaded(saved).dense_state_dict()["state"], loaded(saved)
        before = snapshot(victim)
        for path, value in places(saved):
            for new, same in spoilt_forms(value):
                spoilt, where = with_change(saved, path, new), f"{path} = {str(new)[:40]}"
                try:
                    with SmallAllocations():
                        victim.load_state_dict(spoilt)
                except ValueError:
                    refusals += 1
                    assert_identical(snapshot(victim), before)
                    continue
                except Exception as other:
                    raise AssertionError(where) from other
                found = victim.dense_state_dict()["state"]
                if same:
                    assert all(
                        error(found[i][k], x) < 0.02 for i in truth for k, x in truth[i].items()
                    ), where
                try:
                    train(copy.deepcopy(victim), steps=1)  # what loads must be fit to step
                except Exception as other:
                    raise AssertionError(where) from other
                victim = loaded(saved)
    assert refusals > 300
