"""A tensor that looks like a float matrix, and holds one byte for each element.

It takes over torch's operations *below* autograd. So autograd saves this tensor for backward, and
not its values, and gradients are ordinary ones. There are three kinds of operation:

- One that reads decodes what it needs, and lets it go. `products` and `reads` have those that
  work a panel at a time. Any other gets all the values that its argument shows.
- A view, such as a transpose or a slice, decodes nothing. It is another `Int8Weight` on the same
  bytes, with a shape and strides of its own. So a write through a view reaches the weight.
- One that writes decodes the matrix, runs, and rounds the result back: see `writes`.

lowbit's optimizers use none of these. Their kernels work on `parts` directly.
"""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lowbit.formats.int8_weight import SCALES
from lowbit.formats.weights import WEIGHT
from lowbit.sharding.dtensors import local
from lowbit.state.callers import is_called_from
from lowbit.state.int8 import autocast, copies, packing, products, reads, replicas, writes
from lowbit.state.int8.geometry import Geometry
from lowbit.state.int8.window import Window
from lowbit.state.torch_private import (
    return_and_correct_aliasing,
    run_python_kernel,
    tree_map,
    tree_map_only,
    written_arguments,
)

_aten = torch.ops.aten
REMEDY = "call lowbit.dequantize_weights(model) first"
_OWN_ATTRIBUTES = ("packed", "matrix_shape", "parts", "is_unseen", "views_frozen_weight")
_SAVED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_GROUPED_EXPERTS = "transformers.integrations.moe"
_ON_WINDOWS = {**reads.OPERATIONS, **products.OPERATIONS}
#: Other libraries' operators whose Python code only multiplies and indexes the weight.
_OPENED = (
    "torch_nn::_linear_cross_entropy_batch_chunked",
    "torch_nn::_linear_cross_entropy_batch_chunked_no_reduction",
    "transformers::grouped_mm_fallback",
    "transformers::grouped_mm_fallback_backward",
)


class Int8Weight(Tensor):
    """Its `dtype` is the one that it decodes to, and that its gradient has.

    Attributes:
        packed: the bytes of the whole matrix: see `packing`.
        matrix_shape: the shape of that matrix, or of a stack. A view has another shape of its own.
        is_unseen: the program does not know of lowbit, so its copies and pickles hold floats.
    """

    packed: Tensor
    matrix_shape: tuple[int, ...]
    is_unseen = views_frozen_weight = False

    def __new__(
        cls,
        packed: Tensor,
        matrix_shape: tuple[int, ...] = (),
        dtype: torch.dtype | None = None,
        geometry: Sequence[Any] | None = None,
        requires_grad: bool | None = None,
    ) -> Int8Weight:
        if dtype is None or requires_grad is not None:  # as `type(param)(values, requires_grad)`
            raise RuntimeError(
                "an 8-bit weight cannot be rebuilt from floats, as Accelerate's offloading and "
                f"set_module_tensor_to_device do; use model.to() or load_state_dict(), or {REMEDY}"
            )
        replicas.guard_coalesced_broadcasts(cls)
        size, stride, offset = geometry or Geometry.of_whole(matrix_shape)
        weight = Tensor._make_wrapper_subclass(
            cls, size, strides=stride, storage_offset=offset, dtype=dtype, device=packed.device
        )
        weight.packed, weight.matrix_shape = packed, tuple(matrix_shape)
        return weight

    @staticmethod
    def of(values: Tensor, dtype: torch.dtype | None = None) -> Int8Weight:
        """A plain matrix, rounded to nearest."""
        return Int8Weight(packing.pack(values), values.shape, dtype or values.dtype)

    @cached_property
    def parts(self) -> dict[str, Tensor]:
        """The codes and scales, by the names of their buffers."""
        with torch.inference_mode(self.packed.is_inference()):
            return packing.parts_of(self.packed, self.matrix_shape)

    @property
    def is_whole(self) -> bool:
        return Geometry.of(self) == Geometry.of_whole(self.matrix_shape)

    @property
    def is_frozen(self) -> bool:
        """The parameter decides this for its views, since `.data` never requires a gradient."""
        if isinstance(self, nn.Parameter):
            return not self.requires_grad
        return self.views_frozen_weight

    @property
    def window(self) -> Window:
        codes, scales = self.parts[WEIGHT], self.parts[SCALES].flatten(0, -2)
        shape = packing.rows_and_columns(self.matrix_shape)
        return Window(codes.view(shape), scales, Geometry.of(self), self.dtype)

    def decoded(self, dtype: torch.dtype) -> Tensor:
        """The whole matrix, as a new plain tensor."""
        values: Tensor = packing.decode(self.parts[WEIGHT], self.parts[SCALES], dtype)
        return values

    def on_same_bytes(self, dtype: torch.dtype, geometry: Geometry) -> Int8Weight:
        with torch.inference_mode(self.is_inference()):  # a view is of its base's kind
            view = Int8Weight(self.packed, self.matrix_shape, dtype, geometry)
        view.views_frozen_weight, view.is_unseen = self.is_frozen, self.is_unseen
        return view

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in autocast.PRODUCTS and kwargs.get("out") is None:
                args = [autocast.cast(x) if isinstance(x, cls) else x for x in args]
                kwargs = {
                    k: autocast.cast(x) if isinstance(x, cls) else x for k, x in kwargs.items()
                }
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (result := _without_whole_copy(func, args, kwargs)) is not NotImplemented:
            return result
        if "c10d" in func.namespace and not replicas.is_gather(func):
            return replicas.broadcast(func, *args)
        if torch.Tag.inplace_view in func.tags or func is _aten.view.dtype:
            raise RuntimeError(f"{func} cannot work on an 8-bit weight; {REMEDY}")
        if func.is_view:
            return _view(func, args, kwargs)
        if (
            func.overloadpacket in writes.ADDITIONS
            and isinstance(args[0], cls)
            and args[0].is_frozen
        ):
            return writes.add_to_frozen(func, *args, **kwargs)
        return _on_decoded_values(func, args, kwargs)

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, new: Tensor) -> None:
        """The caller may go on to write to `new`, as DeepSpeed does, so a copy will not do.

        For that reason the result of `self.to(...)` itself becomes an 8-bit weight here.
        """
        if self.is_whole and copies.is_converted_copy(new, self):
            with copies.kept_in_8_bits():
                torch.utils.swap_tensors(new, self.detach().to(new.device, new.dtype))
        if not isinstance(new, Int8Weight) or not new.is_whole:
            raise RuntimeError(
                "an 8-bit weight's .data cannot become a plain tensor or a view, as DeepSpeed and "
                f"resizing need; {REMEDY}. To set its values, use copy_()"
            )
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        self.packed, self.matrix_shape, self.parts = new.packed, new.matrix_shape, new.parts

    def data_ptr(self) -> int:
        """PEFT compares addresses to find tied weights, and carries on after this kind of error."""
        if torch.__version__ < "2.11" and self.is_cpu and is_called_from((_GROUPED_EXPERTS,)):
            raise NotImplementedError(
                "on a CPU, transformers' grouped_mm needs torch 2.11 or later for 8-bit experts; "
                'load the model with experts_implementation="eager"'
            )
        raise NotImplementedError(
            "an 8-bit weight has no floats in memory for another library's kernel to work on; "
            f"use one of lowbit's optimizers, or {REMEDY}"
        )

    def numpy(self, *, force: bool = False) -> Any:
        raise RuntimeError("an 8-bit weight has no floats to share; use weight.clone().numpy()")

    def __dlpack__(self, *arguments: Any, **options: Any) -> Any:
        raise BufferError("an 8-bit weight has no floats to share; export weight.clone()")

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def share_memory_(self) -> Int8Weight:
        self.packed.share_memory_()
        return self

    def is_shared(self) -> bool:
        return bool(self.packed.is_shared())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Int8Weight(shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self.is_unseen:
            return self._plain_copy("cpu").__reduce_ex__(protocol)
        made_from = self.packed, self.matrix_shape, self.dtype, tuple(Geometry.of(self))
        return rebuilt, (made_from, self.requires_grad, added_attributes(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if self.is_unseen:
            return self._plain_copy(self.device)
        return rebuilt(*copy.deepcopy(self.__reduce_ex__(None)[1], memo))

    def _plain_copy(self, device: torch.device | str) -> Tensor:
        param = self.detach().clone().to(device)
        if isinstance(self, nn.Parameter):
            param = nn.Parameter(param, self.requires_grad)
        vars(param).update({k: x for k, x in added_attributes(self).items() if k != "_is_param"})
        return param

    # With these two, torch.compile can trace it.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["packed"], (self.matrix_shape, self.dtype, int(self.storage_offset()))

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, size: Any, stride: Any) -> Int8Weight:
        shape, dtype, offset = context
        return Int8Weight(inner["packed"], shape, dtype, (size, stride, offset))

    def _stable_hash_for_caching(self) -> str:
        """The key in torch.compile's cache. torch's own leaves out the strides of a view."""
        kind = self.dtype, self.device, self.requires_grad, self.is_inference()
        return repr(
            (Geometry.of(self), self.matrix_shape, self.packed.shape, *kind, _code_digest())
        )


@cache
def _code_digest() -> str:
    """A compiled graph holds what this package did, and the cache outlives an upgrade."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def int8_part(tensor: Tensor) -> Int8Weight | None:
    """The tensor if it has 8 bits, or this rank's shard if it is a DTensor that has."""
    part = local(tensor)
    return part if isinstance(part, Int8Weight) else None


def is_int8(tensor: Tensor) -> bool:
    """Ask this of a parameter. `isinstance` would miss one that FSDP2 has sharded."""
    return int8_part(tensor) is not None


def added_attributes(tensor: Tensor) -> dict[str, Any]:
    """Those that other code has set on it."""
    own = _OWN_ATTRIBUTES if isinstance(tensor, Int8Weight) else ()
    return {name: value for name, value in vars(tensor).items() if name not in own}


def rebuilt(made_from: Any, requires_grad: bool, attributes: dict[str, Any]) -> Int8Weight:
    """Pickles name this function."""
    weight = Int8Weight(*made_from)
    vars(weight.requires_grad_(requires_grad)).update(attributes)
    return weight


def _without_whole_copy(func: Any, args: Any, kwargs: Any) -> Any:
    """The result, or NotImplemented for an operation that is left to the general way."""
    if func in _ON_BYTES and (result := _ON_BYTES[func](*args, **kwargs)) is not NotImplemented:
        return result
    if func in _ON_WINDOWS:
        windows = (x.window if isinstance(x, Int8Weight) else x for x in args)
        return _ON_WINDOWS[func](func, *windows, **kwargs)
    if func.name() in _OPENED and all(map(_has_real_bytes, args)):
        with copies.kept_in_8_bits(only_read=True):
            return run_python_kernel(func, args, kwargs)
    return func.decompose(*args, **kwargs)


def _has_real_bytes(x: Any) -> bool:
    """A Python kernel may look at values, which a traced or meta tensor lacks."""
    return not isinstance(x, Int8Weight) or (type(x.packed) is Tensor and not x.is_meta)


def _view(func: Any, args: Any, kwargs: Any) -> Any:
    """The meta device works out the view's geometry."""
    weight, *rest = args
    if func in replicas.CUTS:
        replicas.refuse_sharding()
    stand_in = torch.empty(weight.matrix_shape, device="meta").as_strided(*Geometry.of(weight))
    views = tree_map(
        lambda view: weight.on_same_bytes(weight.dtype, Geometry.of(view)),
        func(stand_in, *rest, **kwargs),
    )
    return return_and_correct_aliasing(func, args, kwargs, views)


def _on_decoded_values(func: Any, args: Any, kwargs: Any) -> Any:
    if func is _aten.cat.default:
        replicas.refuse_sharding()
    weights = (x for x in written_arguments(func, args, kwargs) if isinstance(x, Int8Weight))
    written = {(id(x.packed), x.dtype): x for x in weights}
    is_step = func.overloadpacket not in writes.SETTERS
    if written and is_step:
        writes.warn_of_foreign_step()
    matrices = {key: x.decoded(x.dtype) for key, x in written.items()}  # which their views share
    weight_behind: dict[int, Tensor] = {}

    def values_of(weight: Int8Weight) -> Tensor:
        if (key := (id(weight.packed), weight.dtype)) not in matrices:
            return weight.window.values()
        values = matrices[key].as_strided(*Geometry.of(weight))
        weight_behind[id(values)] = weight
        return values

    plain_args, plain_kwargs = tree_map_only(Int8Weight, values_of, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)
    for key, weight in written.items():
        writes.write_back(weight, matrices[key], is_step)
    return tree_map(lambda x: weight_behind.get(id(x), x), result) if written else result


def _to_copy(weight: Int8Weight, **options: Any) -> Any:
    """A copy that is to take the weight's place stays in 8 bits: see `copies`."""
    dtype = options.get("dtype") or weight.dtype
    if not (copies.stay_in_8_bits.get() and weight.is_whole and dtype.is_floating_point):
        return NotImplemented
    if copies.are_only_read.get() and options.get("device") in (None, weight.device):
        return weight.on_same_bytes(dtype, Geometry.of(weight))
    where = {key: x for key, x in options.items() if key in ("device", "non_blocking")}
    return Int8Weight(_aten._to_copy(weight.packed, **where), weight.matrix_shape, dtype)


def _copy(target: Tensor, source: Any, non_blocking: bool = False) -> Any:
    """From one whole weight to another the copy is exact, and so it is from its floats."""
    if not isinstance(target, Int8Weight) or not target.is_whole or target.shape != source.shape:
        return NotImplemented
    if isinstance(source, Int8Weight) and source.is_whole:
        target.packed.copy_(source.packed, non_blocking)
        return target
    is_usable = type(source) in (Tensor, nn.Parameter) and source.dtype in _SAVED_DTYPES
    is_usable = is_usable and source.layout is torch.strided and _has_real_bytes(target)
    return target if is_usable and writes.copy_exactly(target, source) else NotImplemented


#: The copies that decode nothing. Each returns NotImplemented for any other.
_ON_BYTES: dict[Any, Callable[..., Any]] = {
    _aten._to_copy.default: _to_copy,
    _aten.copy_.default: _copy,
}
