"""The CPU's kernels use raw pointers. Every buffer of every launch here lies between guards.

Triton's kernels need no such tests, since the emulator checks each access of every launch.
"""

import ctypes
import mmap
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from strategies import given, quick, shapes, st
from table import (
    ANY_SHAPE,
    NATIVE,
    assert_identical,
    needs_llvm,
    over,
    params_of,
    snapshot,
    train,
    weights,
)

import lowbit

pytestmark = [pytest.mark.slow, needs_llvm]

_PAGE, _FILL = mmap.PAGESIZE, 0xA5
_NO_ACCESS = 0


def guarded(tensor, at_end):
    """A copy between guard bytes, and those bytes.

    One side of it touches a page that cannot even be read, where the system can arrange that.
    """
    size = -(-(tensor.nbytes + 64) // _PAGE) * _PAGE
    raw = torch.frombuffer(mmap.mmap(-1, size + 2 * _PAGE), dtype=torch.uint8).fill_(_FILL)
    start = _PAGE + (size - tensor.nbytes) * at_end
    inside = raw[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
    if sys.platform == "win32":
        return inside, [raw[:start], raw[start + tensor.nbytes :]]
    for page in (0, _PAGE + size):
        address = ctypes.c_void_p(raw.data_ptr() + page)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(_PAGE), _NO_ACCESS) == 0
    return inside, [raw[_PAGE:start], raw[start + tensor.nbytes : -_PAGE]]


def between_guards(at_end):
    from lowbit.backends.cpu import CpuKernel

    launcher_for = CpuKernel.launcher

    def checked(kernel, launch, inputs):
        jobs = range(len(inputs.noise_keys))
        tensors = {x.name: [inputs.tensors[x.name][i] for i in jobs] for x in kernel.graph.buffers}
        moved = {name: [guarded(x, at_end) for x in column] for name, column in tensors.items()}
        launch(inputs.with_tensors({name: [copy for copy, _ in moved[name]] for name in moved}))
        for name, column in tensors.items():
            for tensor, (copy, guards) in zip(column, moved[name], strict=True):
                assert (torch.cat(guards) == _FILL).all()
                if name in kernel.graph.written:
                    tensor.copy_(copy)
                assert_identical(copy, tensor)

    def launcher(kernel, regions):
        return partial(checked, kernel, launcher_for(kernel, regions))

    return mock.patch.object(CpuKernel, "launcher", launcher)


def laid_out(shape, dtype, strides):
    """Values in the middle of other ones, and all of them."""
    if strides == "transposed":
        base = torch.randn(shape[::-1], dtype=dtype)
        return base.permute(*reversed(range(len(shape)))), base
    if strides == "sliced":
        base = torch.randn(*shape[:-1], 2 * shape[-1] + 1, dtype=dtype)
        return base[..., 1::2], base
    base = torch.randn(torch.Size(shape).numel() + 2, dtype=dtype)
    return base[1:-1].view(shape), base


#: A weight's dtype, with options that bring further buffers and kernels.
KINDS = [
    (torch.float32, {}),
    (torch.bfloat16, {"master_bits": 24, "max_grad_norm": 1.0}),
    (torch.float16, {"master_bits": 32}),
    (torch.complex64, {}),
    (torch.float64, {}),
]


@over(
    ANY_SHAPE, ["auto8", "auto4", "auto16", "dynamic2048sr", "affine4", "linear4", "fp32"], NATIVE
)
@quick(12)
@given(
    shape=shapes,
    kind=st.sampled_from(KINDS),
    strides=st.sampled_from(["plain", "transposed", "sliced"]),
    one_byte_gradients=st.booleans(),
)
def test_kernels_stay_inside_their_tensors(setup, shape, kind, strides, one_byte_gradients):
    dtype, options = kind
    if setup.optimizer != "adamw":  # their own buffers differ only in state; spare the compiling
        dtype, options, one_byte_gradients = torch.float32, {}, False

    def run():
        torch.manual_seed(0)
        data, base = laid_out(shape, dtype, strides)
        optimizer, around = (
            setup.ours(
                [torch.nn.Parameter(data), *weights((3, 130), (1, 1), dtype=dtype)],
                min_size=0,
                **options,
            ),
            base.clone(),
        )
        param, *others = params_of(optimizer)
        if one_byte_gradients:
            lowbit.quantize_gradients(optimizer)
        for _ in range(2):
            param.grad = laid_out(shape, dtype, strides)[0]
            for other in others:
                other.grad = torch.randn_like(other)
            optimizer.step()
        around.as_strided(data.shape, data.stride(), data.storage_offset()).copy_(data)
        assert_identical(base, around)
        return snapshot(optimizer), optimizer.dense_state_dict(), optimizer.master_weight(param)

    expected = run()
    for at_end in (False, True):
        with between_guards(at_end):
            assert_identical(run(), expected)


@pytest.mark.parametrize(("length", "bits"), [(1, 8), (3, 4), (16, 4)])
@pytest.mark.parametrize("at_end", [False, True])
def test_kernels_for_short_rows_stay_inside_their_tensors(length, bits, at_end):
    def run():
        torch.manual_seed(0)
        params = weights(*[(rows, length) for rows in (256, 257, 271)])
        train(optimizer := lowbit.AdamW(params, bits=bits, min_size=0), steps=2)
        return snapshot(optimizer)

    expected = run()
    with between_guards(at_end):
        assert_identical(run(), expected)


def test_the_guards_catch_a_kernel_that_writes_too_far(monkeypatch):
    from lowbit.backends import table
    from lowbit.backends.cpu import tasks

    monkeypatch.setattr(tasks, "_kept_table", tasks._new_table)  # a kept one would lack the fault
    param = torch.nn.Parameter(torch.zeros(100))
    optimizer, param.grad = lowbit.SGD([param]), torch.ones(100)
    lowbit.SGD([param]).step()  # compiles
    too_long = mock.patch.object(table, "rows_of", return_value=(1, 101))
    optimizer.param_groups[0]["lr"] = 1e3  # enough to change the guard's value
    with between_guards(at_end=False), too_long, pytest.raises(AssertionError):
        optimizer.step()
