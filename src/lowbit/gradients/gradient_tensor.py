"""The tensor that a gradient mode leaves in `.grad`. Other code works on it as on any gradient.

It takes over torch's operations below autograd, and leaves its values to a `Holder`. A sum, a
product with a number and an L2 norm go straight to that. Any other operation gets the values of
this one gradient, and what it writes to them is handed back. A view decodes nothing: it is another
`GradientTensor` of the same holder, so a write through it reaches the gradient.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import reduce
from operator import itemgetter
from typing import Any, Literal, TypeAlias, cast

import torch
from torch import Tensor

from lowbit.backends.tensors import has_memory
from lowbit.engine.params_to_step import Factor
from lowbit.engine.uncompiled import uncompiled
from lowbit.sharding import dtensors
from lowbit.state import torch_private
from lowbit.state.storage import full_precision

_aten = torch.ops.aten
_View: TypeAlias = Callable[[Any], Any]
#: Where new values come from: an operation on the old ones, a copy, or an exchange between ranks.
Source: TypeAlias = Literal["operation", "copy", "ranks"]


class Holder(ABC):
    """What holds this rank's part of a gradient, or stands for it.

    One whose `values` are only a copy overrides all the methods that write.

    Attributes:
        like: a tensor on the meta device, with the gradient's shape, strides and dtype.
    """

    def __init__(self, gradient: Tensor) -> None:
        self.like = torch.empty_like(gradient, device="meta", layout=torch.strided)
        self.device = gradient.device

    @abstractmethod
    def values(self) -> Tensor:
        """They may be more precise than `like` says. Writing to them calls for `assign`."""

    def assign(self, values: Tensor, source: Source) -> None:
        self.values().copy_(values)

    def add(self, values: Tensor, alpha: float) -> None:
        """Add alpha times a plain tensor that has its shape and dtype."""
        self.values().add_(values, alpha=alpha)

    def scale(self, factor: Factor) -> None:
        self.values().mul_(factor)

    def zero(self) -> None:
        self.values().zero_()

    def norm(self) -> Tensor:
        return cast(Tensor, torch.linalg.vector_norm(self.values()))

    def check(self, operation: Any) -> None:  # noqa: B027
        """Raise or warn, if that operation cannot do what its caller expects."""


class FloatSum(Holder):
    """A gradient in floats: one that is too small for codes, or that was assigned to `.data`."""

    def __init__(self, gradient: Tensor, values: Tensor) -> None:
        super().__init__(gradient)
        self._values = values

    def values(self) -> Tensor:
        return self._values


class GradientTensor(Tensor):
    """A gradient whose values are in its `holder`.

    Attributes:
        views: applied in turn to the whole gradient, they give this tensor.
    """

    holder: Holder
    views: tuple[_View, ...]

    def __new__(cls, holder: Holder, views: tuple[_View, ...] = ()) -> GradientTensor:
        like = _through(views, holder.like)
        layout = like.shape, like.stride(), like.storage_offset()
        # A storage that claimed any bytes would crash code that copies it, as `share_memory` does.
        tensor = Tensor._make_wrapper_subclass(
            cls, *layout, dtype=like.dtype, device=holder.device, storage_size=0
        )
        torch._C._set_conj(tensor, like.is_conj())
        torch._C._set_neg(tensor, like.is_neg())
        tensor.holder, tensor.views = holder, views
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _dispatch(func, args, kwargs or {})

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, new: Tensor) -> None:
        """The caller may go on to write to `new`, so that itself becomes the gradient."""
        if not isinstance(new, GradientTensor):
            self.holder.check(_aten.set_.source_Tensor)
            new = GradientTensor(FloatSum(new, new.detach()))
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        self.holder, self.views = new.holder, new.views

    def data_ptr(self) -> int:
        raise RuntimeError(
            "in a gradient mode, .grad has no floats in memory for another library's kernel to "
            "work on; give it grad.clone(), and copy the result back"
        )

    def __dlpack__(self, *arguments: Any, **options: Any) -> Any:
        raise BufferError("in a gradient mode, .grad has no floats to share; export grad.clone()")

    def numpy(self, *, force: bool = False) -> Any:
        copy = self.clone().numpy(force=force)
        copy.flags.writeable = False  # a write would not reach the gradient
        return copy

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self.holder).__name__}({self.clone()!r})"

    def __format__(self, spec: str) -> str:
        return format(self.clone(), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()


def holder_of(gradient: object) -> Holder | None:
    """That of a whole `GradientTensor`, which may be this rank's part of a DTensor."""
    own = dtensors.local(gradient)
    return own.holder if isinstance(own, GradientTensor) and not own.views else None


def gradient_for(param: Tensor, holder: Holder) -> Tensor:
    """What to put in the parameter's `.grad`."""
    return dtensors.placed_like(GradientTensor(holder), param, param.shape)


def _through(views: tuple[_View, ...], whole: Tensor) -> Tensor:
    return reduce(lambda tensor, view: view(tensor), views, whole)


@uncompiled
def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    is_on_whole = holder_of(args[0]) and "out" not in kwargs
    shortcut = _SHORTCUTS.get(func.overloadpacket) if is_on_whole else None
    if shortcut and (result := shortcut(*args, **kwargs)) is not NotImplemented:
        return result
    if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if func.is_view or func.overloadpacket in _UNDECLARED_VIEWS:
        return _view(func, args, kwargs)
    if torch.Tag.inplace_view in func.tags:
        raise RuntimeError(f"in a gradient mode, {func} cannot reshape .grad; assign a new tensor")
    if func.name() == "c10d::recv_":  # waiting for it here could keep this rank from sending
        raise RuntimeError("in a gradient mode, receive into a plain tensor and copy that to .grad")
    if "foreach" in func.__name__ and (len(args[0]) > 1 or func.overloadpacket in _FOR_ONE):
        return _one_by_one(func, args, kwargs)
    return _on_values(func, args, kwargs)


def _view(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensor, *rest = args
    views = tensor.views
    is_same_view = func is _aten.view.default and tuple(rest[0]) == tensor.shape  # as in `to_local`
    if not (is_same_view or func.overloadpacket in (_aten.detach, _aten.alias)):
        views += (lambda whole: func(whole, *rest, **kwargs),)
    with torch.inference_mode(tensor.is_inference()):  # a view is of its base's kind
        if isinstance(found := _through(views, tensor.holder.like), Tensor):
            return GradientTensor(tensor.holder, views)
        return [GradientTensor(tensor.holder, (*views, itemgetter(i))) for i in range(len(found))]


def _one_by_one(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """An operation on lists, with only one gradient decoded at a time."""
    results, for_one = [], _FOR_ONE.get(func.overloadpacket)
    for i in range(len(args[0])):
        if for_one:
            results.append(for_one(*(x[i] if isinstance(x, list) else x for x in args), **kwargs))
        else:
            own = ([x[i]] if isinstance(x, list) else x for x in args)
            results += func(*own, **kwargs) or []
    return results if func._schema.returns else None


def _on_values(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run it on the decoded gradients, and hand back to their holders what it has written."""
    exact: dict[Holder, Tensor] = {}
    shown: dict[Holder, Tensor] = {}  # views of one gradient share these
    tensor_behind: dict[int, Tensor] = {}

    def values_of(tensor: GradientTensor) -> Tensor:
        if (holder := tensor.holder) not in exact:
            holder.check(func)
            exact[holder] = shown[holder] = values = holder.values()
            if (values.dtype, values.stride()) != (holder.like.dtype, holder.like.stride()):
                shown[holder] = torch.empty_like(holder.like, device=holder.device).copy_(values)
        tensor_behind[id(values := _through(tensor.views, shown[holder]))] = tensor
        return values

    plain_args, plain_kwargs = torch_private.tree_map_only(
        GradientTensor, values_of, (args, kwargs)
    )
    result = func(*plain_args, **plain_kwargs)
    written = torch_private.written_arguments(func, args, kwargs)
    holders = dict.fromkeys(x.holder for x in written if isinstance(x, GradientTensor))
    is_collective = "c10d" in func.namespace
    if holders and is_collective:
        torch_private.wait_for_collective(result)
    for holder in holders:
        values, old = shown[holder], exact[holder]
        if values.dtype != old.dtype and not is_collective:
            # What is untouched keeps its precision. A zero may be a mask's, and has to be exact.
            values = torch.where((values == old.to(values.dtype)) & (values != 0), old, values)
        holder.assign(values, "ranks" if is_collective else "operation")
    return torch_private.tree_map(lambda x: tensor_behind.get(id(x), x) if holders else x, result)


def _as_factor(tensor: GradientTensor, value: object) -> Factor | None:
    """None unless it is one real number."""
    if isinstance(value, int | float):
        return float(value)
    if type(value) is not Tensor or value.numel() != 1 or value.is_complex():
        return None
    if value.is_cpu:
        return float(value)
    is_usable = value.device == tensor.device and not value.dim()
    return value.to(full_precision(tensor.dtype).to_real()) if is_usable else None


def _multiply(tensor: GradientTensor, other: object) -> Any:
    if (factor := _as_factor(tensor, other)) is None:
        return NotImplemented
    tensor.holder.scale(factor)
    return tensor


def _divide(tensor: GradientTensor, other: object, rounding_mode: str | None = None) -> Any:
    divisor = _as_factor(tensor, other)
    if divisor is None or rounding_mode or (isinstance(divisor, float) and not divisor):
        return NotImplemented
    tensor.holder.scale(1 / divisor)
    return tensor


def _add(tensor: GradientTensor, other: Any, alpha: Any = 1) -> Any:
    other = dtensors.awaited(other)
    if type(other) is not Tensor or not isinstance(alpha, int | float):
        return NotImplemented
    if (other.shape, other.dtype, other.device) != (tensor.shape, tensor.dtype, tensor.device):
        return NotImplemented
    if not has_memory(other := other.to_dense().resolve_conj().resolve_neg()):
        return NotImplemented
    tensor.holder.add(other, alpha)
    return tensor


def _copy(tensor: GradientTensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """In backward, it is DDP that copies a gradient in."""
    tensor.holder.check(_aten.copy_.default)
    values = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(source)
    tensor.holder.assign(values, "ranks" if torch_private.is_in_backward() else "copy")
    return tensor


def _zero(tensor: GradientTensor) -> Tensor:
    tensor.holder.zero()
    return tensor


def _norm(
    tensor: GradientTensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    if ord != 2 or (dim and len(dim) < tensor.dim()) or keepdim:
        return NotImplemented
    return tensor.holder.norm().to((dtype or tensor.dtype).to_real(), copy=True)


_UNDECLARED_VIEWS = (_aten.unsafe_split, _aten.unsafe_split_with_sizes, _aten._unsafe_view)
#: For whole gradients. Each returns NotImplemented for what it leaves to the general way.
_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    _aten.mul_: _multiply,
    _aten.div_: _divide,
    _aten.add_: _add,
    _aten.copy_: _copy,
    _aten.zero_: _zero,
    _aten.linalg_vector_norm: _norm,
}
#: The operations on lists that lead to those.
_FOR_ONE: dict[Any, Callable[..., Any]] = {
    _aten._foreach_mul_: Tensor.mul_,
    _aten._foreach_div_: Tensor.div_,
    _aten._foreach_add_: Tensor.add_,
    _aten._foreach_copy_: Tensor.copy_,
    _aten._foreach_zero_: Tensor.zero_,
    _aten._foreach_norm: lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
}
