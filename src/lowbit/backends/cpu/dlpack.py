"""A compiled loop that takes the `fingerprints` of a list of tensors.

It asks torch about each one through DLPack's C exchange interface, which is made for launching
kernels: https://dmlc.github.io/dlpack/latest/c_api.html
"""

import ctypes
from array import array
from typing import Any

import torch
from llvmlite import ir

from lowbit.backends.cpu import jit
from lowbit.backends.cpu.builder import I32, I64, POINTER, VOID, Builder, Type, Value

_MAJOR_VERSION = 1


class _ExchangeApi(ctypes.Structure):
    _fields_ = (
        ("major_version", ctypes.c_uint32),
        ("minor_version", ctypes.c_uint32),
        ("unused", ctypes.c_void_p * 4),
        ("dltensor_from_py_object_no_sync", ctypes.c_void_p),
    )


#: The 64-bit words of a `DLTensor`. The number of dimensions is the first half of its word.
_DATA, _DEVICE, _DIMS_AND_DTYPE, _SHAPE, _STRIDES, _BYTE_OFFSET, _WORDS = range(7)
#: This kind of function keeps the GIL, and raises the error that it leaves set.
_Loop = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


class Fingerprinter:
    """Making one raises before torch 2.10, which has no such interface."""

    def __init__(self) -> None:
        capsule = torch.Tensor.__dlpack_c_exchange_api__
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        open_capsule = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
        api = _ExchangeApi.from_address(open_capsule(capsule, b"dlpack_exchange_api"))
        if api.major_version != _MAJOR_VERSION or not api.dltensor_from_py_object_no_sync:
            raise RuntimeError("this torch has another version of DLPack")
        self._engine = jit.load(_write_module(api.dltensor_from_py_object_no_sync), jit.host())
        self._loop = _Loop(self._engine.get_function_address("fingerprints"))

    def __call__(self, tensors: list[Any]) -> tuple["array[int]", "array[int]"]:
        """Their addresses and kinds. Raises RuntimeError for what is no dense tensor."""
        addresses, kinds = (array(code, [0]) * len(tensors) for code in "Qq")
        self._loop(tensors, len(tensors), addresses.buffer_info()[0], kinds.buffer_info()[0])
        return addresses, kinds


def _write_module(describe: int) -> ir.Module:
    module = ir.Module()
    b = Builder(module, "fingerprints", VOID, POINTER, I64, POINTER, POINTER)
    tensors, count, addresses, kinds = b.function.args
    description, kind = b.stack(I64, _WORDS), b.stack(I64)

    def call(address: int, result: Type, *args: Value) -> Value:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        return b.call(b.inttoptr(I64(address), signature.as_pointer()), args)

    def mix_in(word: Value) -> None:
        """Each of these operations can be undone, so a change in one word always shows."""
        product = b.mul(b.xor(b.get(kind, I64), word), I64(0x2545F4914F6CDD1D))
        b.put(b.xor(product, b.lshr(product, I64(32))), kind)

    with b.loop(I64(0), count) as i:
        tensor = call(_in_python("PyList_GetItem"), POINTER, tensors, i)
        with b.if_then(b.icmp_signed("!=", call(describe, I32, tensor, description), I32(0))):
            b.ret_void()
        address = b.add(b.get(description, I64, _DATA), b.get(description, I64, _BYTE_OFFSET))
        b.put(address, addresses, i)

        type_ = call(_in_python("PyObject_Type"), POINTER, tensor)
        call(_in_python("Py_DecRef"), VOID, type_)
        b.put(I64(0), kind)
        mix_in(b.ptrtoint(type_, I64))
        mix_in(b.get(description, I64, _DEVICE))
        mix_in(b.get(description, I64, _DIMS_AND_DTYPE))
        dims = b.sext(b.get(b.at(description, I64, _DIMS_AND_DTYPE), I32), I64)
        with b.loop(I64(0), dims) as dim:
            for field in (_SHAPE, _STRIDES):
                mix_in(b.get(b.get(description, POINTER, field), I64, dim))
        b.put(b.get(kind, I64), kinds, i)
    b.ret_void()
    return module


def _in_python(function: str) -> int:
    """The address of a function of Python's stable C interface."""
    return ctypes.cast(ctypes.pythonapi[function], ctypes.c_void_p).value or 0
