"""How a kernel reads and writes a weight: as it is, or with a residual that adds precision.

With a residual, a half-precision weight is the nearest to the *master* weight, and the
residual is the rest of the master's size, as a signed fraction of the last place. It is
arithmetic on bit patterns, so a bf16 weight and 16 more bits are exactly an fp32 value.
"""

import math
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import torch

from lowbit.formats.floats import MANTISSA_BITS, pattern, with_sign_of
from lowbit.ir.expr import Buffer, Expr, Graph, load, maximum, where
from lowbit.ir.noise import NEAREST, below
from lowbit.state.storage import TensorSpec, values_of


class Residual(NamedTuple):
    key: str
    dtype: torch.dtype

    def spec(self, shape: tuple[int, ...]) -> TensorSpec:
        return TensorSpec.of(*self, shape)


#: By `master_bits`.
RESIDUALS = {24: Residual("residual:8", torch.int8), 32: Residual("residual:16", torch.int16)}

#: The bits of fp32's mantissa that each half-precision type lacks.
_LACKING = {torch.bfloat16: MANTISSA_BITS - 7, torch.float16: MANTISSA_BITS - 10}
# fp16's subnormals are spaced like its smallest normal octave, so they are lifted into that one.
_FP16_NORMAL = torch.finfo(torch.float16).smallest_normal


class Weight(NamedTuple):
    dtype: torch.dtype
    residual: Residual | None = None

    @staticmethod
    def of(dtype: torch.dtype, master_bits: int | None) -> "Weight":
        kept = RESIDUALS[master_bits] if master_bits and dtype in _LACKING else None
        return Weight(dtype.to_real(), kept)

    @staticmethod
    def recognise(dtype: torch.dtype, state: Mapping[str, object]) -> "Weight":
        return Weight.of(dtype, next((n for n, r in RESIDUALS.items() if r.key in state), None))

    @property
    def is_rounded(self) -> bool:
        """Is each step's result rounded to half precision, with nothing kept of the rest?"""
        return self.dtype in _LACKING and not self.residual

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        weight = Buffer("weight", self.dtype)
        return (weight, Buffer(*self.residual)) if self.residual else (weight,)

    def decode(self) -> Expr:
        weight, *rest = map(load, self.buffers)
        if not self.residual:
            return weight
        spare = 8 * self.residual.dtype.itemsize - _LACKING[self.dtype]
        offset = rest[0] >> spare if spare > 0 else rest[0] << -spare
        # Users may overwrite a weight. With any residual, it stays within half a last place.
        size = maximum(abs(weight).bits() + offset, 0).from_bits()
        if self.dtype == torch.float16:
            lifted = (abs(weight) + _FP16_NORMAL).bits() + offset
            small = maximum(lifted, pattern(_FP16_NORMAL)).from_bits() - _FP16_NORMAL
            size = where(size < _FP16_NORMAL, small, size)
        return where(abs(weight) < math.inf, with_sign_of(weight.bits(), size), weight)

    def encode(self, value: Expr, noise: Expr) -> dict[Buffer, Expr]:
        """Round to a value that the buffers hold exactly. Such values do not move."""
        if self.dtype not in _LACKING:
            return {self.buffers[0]: value}
        lacking, is_number = _LACKING[self.dtype], value.equals(value)
        if self.dtype == torch.bfloat16:
            patterns = value.bits()  # nothing below reaches the sign, unless the value is NaN
        else:
            lift = where(abs(value) < _FP16_NORMAL, _FP16_NORMAL, 0.0)
            patterns = (abs(value) + lift).bits()
        stores = {}
        if self.residual:
            spare = 8 * self.residual.dtype.itemsize - lacking
            if spare < 0:
                patterns = patterns + below(noise, -spare)
            rest = (patterns << (32 - lacking)) >> (32 - lacking - spare)
            stores[self.buffers[1]], noise = where(is_number, rest, 0), NEAREST
        rounded = ((patterns + below(noise, lacking)) & -(1 << lacking)).from_bits()
        if self.dtype == torch.float16:
            rounded = with_sign_of(value.bits(), rounded - lift)
        return {self.buffers[0]: where(is_number, rounded, value), **stores}


_MASTER = Buffer("master", torch.float32)


@cache
def join_graph(weight: Weight) -> Graph:
    """It takes the weight's buffers, then the master weight to write."""
    return Graph({_MASTER: weight.decode()}, None, (*weight.buffers, _MASTER))


@cache
def split_graph(weight: Weight) -> Graph:
    """It takes the weight's buffers to write, then the master weight."""
    return Graph(weight.encode(load(_MASTER), NEAREST), None, (*weight.buffers, _MASTER))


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
