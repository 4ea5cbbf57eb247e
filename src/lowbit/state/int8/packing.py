"""The bytes of an 8-bit weight, in memory and in a state dict alike.

One flat uint8 tensor holds these, each padded to a multiple of 16 bytes:

    codes    int8, one for each element
    scales   bfloat16, one for each block of a row
    writes   int32: a counter that other code's writes move, for the noise that rounds them.
             For a stack, its three sizes follow.
    trailer  int32: the format's version, the block size, the rows and the columns

A stack of matrices is packed as the matrix of all its rows, which `Layout` defines.

So a state dict keeps the weight's own key, tied weights are seen to share their memory, and a
plain model refuses the tensor for its shape, where it would take bare codes for weights.
"""

import math
from collections.abc import Mapping
from functools import cache, lru_cache

import torch
from torch import Tensor

from lowbit.backends import kernel_for
from lowbit.backends.jobs import Job
from lowbit.backends.tensors import has_memory
from lowbit.formats.base import Context
from lowbit.formats.int8_weight import INT8_WEIGHT, SCALES
from lowbit.formats.weights import LACKING_BITS, WEIGHT, weight_format
from lowbit.ir.expr import Buffer, Expr, Graph, load
from lowbit.ir.layout import Layout, ceil_div
from lowbit.ir.noise import NEAREST, WEIGHT_STREAM, uniform

BUFFERS = tuple(Buffer(name, *part) for name, part in INT8_WEIGHT.parts.items())
_VERSION, _ALIGNMENT, _TRAILER_BYTES = 1, 16, 16
_VALUES = "values"


@lru_cache(maxsize=1024)
def _places(shape: tuple[int, ...]) -> tuple[dict[Buffer, tuple[slice, tuple[int, ...]]], int]:
    """Each part's bytes and shape, and the size of the whole."""
    places, start = {}, 0
    for buffer in BUFFERS:
        part_shape = Layout.of(shape).shape_for(buffer, INT8_WEIGHT.block_size)
        size = math.prod(part_shape) * buffer.dtype.itemsize
        places[buffer] = slice(start, start + size), shape if buffer.name == WEIGHT else part_shape
        start += ceil_div(size, _ALIGNMENT) * _ALIGNMENT
    return places, start + _ALIGNMENT + _TRAILER_BYTES


def packed_size(shape: tuple[int, ...]) -> int:
    return _places(tuple(shape))[1]


def parts_of(packed: Tensor, shape: tuple[int, ...]) -> dict[str, Tensor]:
    """Views of the codes and scales, by the names of their buffers. The codes have `shape`."""
    places = _places(tuple(shape))[0].items()
    return {x.name: packed[where].view(x.dtype).view(size) for x, (where, size) in places}


def writes_of(packed: Tensor) -> Tensor:
    """A view of the counter."""
    return packed[-_TRAILER_BYTES - _ALIGNMENT :].view(torch.int32)[0]


def rows_and_columns(shape: tuple[int, ...]) -> tuple[int, int]:
    """The shape of the matrix that is packed."""
    layout = Layout.of(shape)
    return layout.rows, layout.row_length


def _trailer(shape: tuple[int, ...]) -> list[int]:
    return [_VERSION, INT8_WEIGHT.block_size, *rows_and_columns(shape)]


def check_packed(packed: Tensor, shape: tuple[int, ...]) -> None:
    """Raise ValueError unless these are the bytes of a weight of that shape."""
    if packed.dim() != 1 or len(packed) < _TRAILER_BYTES:
        raise ValueError(f"uint8 values of shape {tuple(packed.shape)} are no 8-bit weight")
    version, _, *saved = found = packed[-_TRAILER_BYTES:].clone().view(torch.int32).tolist()
    if version == _VERSION and tuple(saved) != rows_and_columns(shape):
        raise ValueError(f"the saved 8-bit weight has shape {tuple(saved)}, not {tuple(shape)}")
    if found != _trailer(shape) or len(packed) != packed_size(shape):
        raise ValueError(
            "the saved 8-bit weight is damaged, or from a later version of lowbit; upgrade "
            "lowbit, or take another checkpoint"
        )


def _last_numbers(shape: tuple[int, ...]) -> list[int]:
    """All that follows the scales, for a weight that other code has not written to."""
    return [0, *(shape if len(shape) == 3 else (0, 0, 0)), *_trailer(shape)]


@torch.inference_mode(False)
def zeros(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """The bytes of a weight that is all zero."""
    packed = torch.zeros(packed_size(shape), dtype=torch.uint8, device=device)
    end = torch.tensor(_last_numbers(shape), dtype=torch.int32, device=device).view(torch.uint8)
    packed[-len(end) :] = end
    return packed


def join(shards: Tensor, shard_shape: tuple[int, ...], out: Tensor, shape: tuple[int, ...]) -> None:
    """Fill `out` from the bytes of its equal shards, end to end. The last may end in padding."""
    shards = shards.view(-1, packed_size(shard_shape))
    for buffer, (where, _) in _places(tuple(shape))[0].items():
        source, target = shards[:, _places(tuple(shard_shape))[0][buffer][0]], out[where]
        full, rest = divmod(len(target), source.shape[1])
        target[: len(target) - rest].view(full, -1).copy_(source[:full])
        if rest:
            target[-rest:].copy_(source[full, :rest])
    end = torch.tensor(_last_numbers(shape), dtype=torch.int32, device="cpu").view(torch.uint8)
    out[-len(end) :].copy_(end, non_blocking=True)


@torch.inference_mode(False)
def pack(values: Tensor) -> Tensor:
    """A matrix or a stack of them, rounded to nearest."""
    packed = zeros(values.shape, values.device)
    if not values.is_meta:
        graph = _encode_graph(values.dtype, is_overwrite=False)
        run(graph, {**parts_of(packed, values.shape), _VALUES: values.detach()})
    return packed


# These two are operators of torch's, so that torch.compile and the meta device can pass them by.
@torch.library.custom_op("lowbit::decode_weight", mutates_args=())
def decode(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The values of some rows."""
    is_known = dtype in (torch.float64, *LACKING_BITS)
    values = codes.new_empty(codes.shape, dtype=dtype if is_known else torch.float32)
    decode_into(values, codes, scales, dtype)
    return values.to(dtype)


def decode_into(out: Tensor, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> None:
    """Write the values that some rows have in `dtype`. `out` has that dtype or a wider one."""
    if codes.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("8-bit weights cannot be used in a CUDA graph; run without capturing")
    if out.dtype == torch.float64:  # a graph in float64 would give other values than a step sees
        out.copy_(decode(codes, scales, torch.float32))
        return
    tensors = {WEIGHT: codes.contiguous(), SCALES: scales.contiguous(), _VALUES: out}
    run(_decode_graph(dtype, out.dtype), tensors)


@decode.register_fake
def _(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return codes.new_empty(codes.shape, dtype=dtype)


@torch.library.custom_op("lowbit::overwrite_weight", mutates_args=("packed",))
def overwrite(packed: Tensor, values: Tensor, is_step: bool) -> None:
    """Round fp32 values stochastically. The noise follows from them, so replicas stay equal.

    Steps are counted too. One that rounding has undone would otherwise be undone every time.
    """
    writes = writes_of(packed).add_(is_step)
    key = int(values.view(torch.int32).sum(dtype=torch.int32) + writes) % 2**32
    graph = _encode_graph(torch.float32, is_overwrite=True)
    run(graph, {**parts_of(packed, values.shape), _VALUES: values}, key)


def samples() -> dict[Buffer, Expr]:
    """Valid codes and scales, made from noise alone. See `Graph`."""
    values = uniform(99).to_float() * 2.0**-31
    return stores(INT8_WEIGHT.encode(values, Context(NEAREST, values)))


def stores(parts: Mapping[str, Expr]) -> dict[Buffer, Expr]:
    return {buffer: parts[buffer.name] for buffer in BUFFERS if buffer.name in parts}


def loaded() -> dict[str, Expr]:
    return {buffer.name: load(buffer) for buffer in BUFFERS}


def value_in(dtype: torch.dtype) -> Expr:
    """An element's value, rounded to nearest if the dtype is a half-precision one."""
    value = INT8_WEIGHT.decode(loaded())
    if dtype not in LACKING_BITS:
        return value
    return weight_format(dtype, None).encode(value, Context(NEAREST, value))[WEIGHT]


@cache
def _decode_graph(dtype: torch.dtype, stored: torch.dtype) -> Graph:
    return Graph({Buffer(_VALUES, stored): value_in(dtype)}, INT8_WEIGHT.block_size)


@cache
def _encode_graph(dtype: torch.dtype, is_overwrite: bool) -> Graph:
    value = load(Buffer(_VALUES, dtype))
    context = Context(NEAREST, value)
    if is_overwrite:
        context = Context(uniform(WEIGHT_STREAM, even=False), value, old=loaded())
    parts = INT8_WEIGHT.encode(value, context)
    return Graph(stores(parts), INT8_WEIGHT.block_size, samples=samples())


def run(graph: Graph, tensors: Mapping[str, Tensor], noise_key: int = 0) -> None:
    layout, device = Layout.of(tensors[WEIGHT].shape), tensors[WEIGHT].device
    if not has_memory(tensors[WEIGHT]):
        raise RuntimeError(
            "this 8-bit weight's memory has been freed; under FSDP2, use a weight only inside the "
            "forward of the module that was sharded"
        )
    job = Job(tensors, layout, noise_key=noise_key)
    if layout.size:  # a shard may be empty
        kernel_for(graph, device, "auto", layout.row_length).run([job])
