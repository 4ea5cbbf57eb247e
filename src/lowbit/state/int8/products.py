"""torch's matrix products, each brought to the form `x @ weight` that `multiply` computes.

The functions are called as those of `reads` are, and likewise leave bad arguments to torch.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lowbit.state.int8.multiply import multiply, multiply_groups
from lowbit.state.int8.window import Window

_aten = torch.ops.aten
_HALVES = (torch.bfloat16, torch.float16)
_DTYPES = (torch.float32, torch.float64, *_HALVES)
#: Each product's number of dimensions, for its first and second factor.
_PLAIN = {_aten.mm: (2, 2), _aten.bmm: (3, 3), _aten.mv: (2, 1)}
_ADDING = {
    **dict.fromkeys([_aten.addmm, _aten.addmm_], (2, 2)),
    **dict.fromkeys([_aten.baddbmm, _aten.baddbmm_], (3, 3)),
    **dict.fromkeys([_aten.addmv, _aten.addmv_], (2, 1)),
}


def _product(func: Any, *args: Any, beta: Any = 1, alpha: Any = 1, out: Any = None) -> Any:
    packet = func.overloadpacket
    addend = args[0] if packet in _ADDING else None
    a, b, *given_dtype = args[1:] if packet in _ADDING else args
    dims = _ADDING.get(packet) or _PLAIN[packet]
    if packet.__name__.endswith("_"):
        out = addend
    window, x = (b, a) if isinstance(b, Window) else (a, b)
    if not isinstance(window, Window) or (len(_size(a)), len(_size(b))) != dims:
        return NotImplemented
    [dtype] = given_dtype or [window.dtype]
    if dtype != window.dtype and (dtype != torch.float32 or window.dtype not in _HALVES):
        return NotImplemented
    if not _suits(x, window, window.dtype):
        return NotImplemented
    if not all(_suits(y, window, dtype) for y in (addend, out) if y is not None):
        return NotImplemented
    (*batch, rows, inner), other = _size(a), _size(b)
    size = (*batch, rows, *other[len(batch) + 1 :])
    if other[: len(batch) + 1] != (*batch, inner) or (out is not None and out.shape != size):
        return NotImplemented
    if addend is not None:
        addend = addend.expand(size)
    if window is b:
        result = _times(x, window, addend, beta, alpha, dtype)
    else:  # (a @ b).T is b.T @ a.T
        x, addend = _as_rows(x), None if addend is None else _as_rows(addend)
        result = _times(x, _transposed(window), addend, beta, alpha, dtype).mT.reshape(size)
    return result.contiguous() if out is None else out.copy_(result)


def _grouped(
    func: Any, a: Any, b: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """A stack times groups of rows, or of columns as in backward, or times another stack."""
    window, x = (b, a) if isinstance(b, Window) else (a, b)
    if not isinstance(window, Window) or not _suits(x, window, window.dtype):
        return NotImplemented
    if bias is not None or out_dtype not in (None, window.dtype):
        return NotImplemented
    if offs is None:
        return _product(_aten.bmm.default, a, b)
    if (len(_size(window)), x.dim()) != (3, 2) or _size(a)[-1] != _size(b)[-2]:
        return NotImplemented
    if offs.dtype != torch.int32 or offs.shape != _size(window)[:1]:
        return NotImplemented
    if window is a:
        x, window = x.T, _transposed(window)
    result = multiply_groups(x, window.codes, window.scales, *window.geometry, offs)
    return result if window is b else result.T.contiguous()


def _times(
    x: Tensor, window: Window, addend: Tensor | None, beta: float, alpha: float, dtype: torch.dtype
) -> Any:
    return multiply(x, window.codes, window.scales, *window.geometry, addend, beta, alpha, dtype)


def _size(x: Tensor | Window) -> tuple[int, ...]:
    return x.geometry.size if isinstance(x, Window) else tuple(x.shape)


def _as_rows(columns: Tensor) -> Tensor:
    return columns[None] if columns.dim() == 1 else columns.mT


def _transposed(window: Window) -> Window:
    return window.showing(window.geometry.transposed())


def _suits(x: Any, window: Window, dtype: torch.dtype) -> bool:
    """Is it an ordinary tensor beside the weight? While torch.compile traces, both are fake."""
    if type(x) not in (Tensor, nn.Parameter, type(window.codes)) or dtype not in _DTYPES:
        return False
    is_dense = x.layout is torch.strided and not x.is_nested
    return is_dense and (x.dtype, x.device) == (dtype, window.codes.device)


OPERATIONS: dict[Any, Callable[..., Any]] = {
    getattr(packet, overload): _product
    for packet in (*_PLAIN, *_ADDING)
    for overload in ("default", "out", "dtype", "dtype_out")
    if overload in packet.overloads()
}
if grouped_mm := getattr(_aten, "_grouped_mm", None):  # from torch 2.8
    OPERATIONS[grouped_mm.default] = _grouped
