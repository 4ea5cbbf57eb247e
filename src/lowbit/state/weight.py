"""Which format a parameter's weight is in, and the tensors of its state that belong to it."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import torch

from lowbit.formats.base import Context, Format, Parts
from lowbit.formats.int8_weight import INT8_WEIGHT
from lowbit.formats.weights import LACKING_BITS, RESIDUAL_PARTS, WEIGHT, weight_format
from lowbit.ir.expr import Buffer, Expr, Graph, load
from lowbit.ir.noise import NEAREST
from lowbit.sharding.dtensors import local
from lowbit.state.int8 import packing
from lowbit.state.int8.tensor import Int8Weight, is_int8
from lowbit.state.storage import TensorSpec, values_of


class Residual(NamedTuple):
    key: str
    dtype: torch.dtype

    def spec(self, shape: tuple[int, ...]) -> TensorSpec:
        return TensorSpec.of(*self, shape)


#: By `master_bits`.
RESIDUALS = {bits: Residual(*part) for bits, part in RESIDUAL_PARTS.items()}


class Weight(NamedTuple):
    """How a weight is stored. It is to the weight what a `Storage` is to slots."""

    dtype: torch.dtype  # of what is stored, so int8 for an `Int8Weight`
    master_bits: int | None = None

    @staticmethod
    def of(dtype: torch.dtype, master_bits: int | None) -> "Weight":
        return Weight(dtype.to_real(), master_bits if dtype in LACKING_BITS else None)

    @staticmethod
    def of_parameter(param: torch.Tensor, master_bits: int | None) -> "Weight":
        return Weight.of(torch.int8 if is_int8(param) else param.dtype, master_bits)

    @staticmethod
    def recognise(param: torch.Tensor, state: Mapping[str, object]) -> "Weight":
        bits = next((n for n, residual in RESIDUALS.items() if residual.key in state), None)
        return Weight.of_parameter(param, bits)

    @property
    def is_int8(self) -> bool:
        return self.dtype == torch.int8

    @property
    def block_size(self) -> int | None:
        return INT8_WEIGHT.block_size if self.is_int8 else None

    @property
    def format(self) -> Format:
        return INT8_WEIGHT if self.is_int8 else weight_format(self.dtype, self.master_bits)

    @property
    def residual(self) -> Residual | None:
        return RESIDUALS[self.master_bits] if self.master_bits else None

    @property
    def is_rounded(self) -> bool:
        """Is each step's result rounded to 16 or 8 bits, with no residual for the rest?"""
        return self.is_int8 or (self.dtype in LACKING_BITS and not self.master_bits)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(Buffer(name, *part) for name, part in self.format.parts.items())

    @property
    def loaded(self) -> Parts:
        return {buffer.name: load(buffer) for buffer in self.buffers}

    def decode(self) -> Expr:
        return self.format.decode(self.loaded)

    def encode(self, value: Expr, noise: Expr) -> Parts:
        return self.format.encode(value, Context(noise, grad=value, old=self.loaded))

    def stores(self, parts: Parts) -> dict[Buffer, Expr]:
        return {buffer: parts[buffer.name] for buffer in self.buffers if buffer.name in parts}

    def samples(self) -> dict[Buffer, Expr]:
        return packing.samples() if self.is_int8 else {}


def tensors_of(param: torch.Tensor) -> Mapping[str, torch.Tensor]:
    """This rank's part of what the parameter itself holds, by the names of the buffers."""
    own = local(param)
    return own.parts if isinstance(own, Int8Weight) else {WEIGHT: own}


#: The weight in fp32, with all the precision that its residual adds.
MASTER = Buffer("master", torch.float32)


@cache
def join_graph(weight: Weight) -> Graph:
    """Write the master weight, from the weight and its residual."""
    return Graph({MASTER: weight.decode()}, None, (*weight.buffers, MASTER))


@cache
def split_graph(weight: Weight) -> Graph:
    """Write the weight and its residual, from the master weight."""
    stores = weight.stores(weight.encode(load(MASTER), NEAREST))
    return Graph(stores, None, (*weight.buffers, MASTER))


@torch.inference_mode(False)
def residual_for(
    shape: tuple[int, ...],
    device: torch.device,
    wanted: Residual | None,
    old: Mapping[str, torch.Tensor],
) -> dict[str, torch.Tensor]:
    """The wanted residual under its key, made from the one in `old` if there is one."""
    if wanted is None:
        return {}
    if not old:
        return {wanted.key: wanted.spec(shape).zeros(device)}
    if wanted.key in old:
        return dict(old)
    [stored] = old.values()
    if wanted.dtype == torch.int8:
        codes = (values_of(stored, torch.int16).clamp(max=127 << 8) + 128) >> 8
        return {wanted.key: codes.to(torch.int8)}
    return {wanted.key: (stored.to(torch.int16) << 8)[..., None].view(torch.uint8)}
