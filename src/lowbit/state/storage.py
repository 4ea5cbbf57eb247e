"""How a parameter's slots lie in its state dictionary.

The keys say what the tensors are. A full-precision slot has torch's own key, `exp_avg`. A
quantized one has a key per part, `exp_avg:ratio8:128:codes`: slot, format, block size, part.
So state describes itself wherever it travels, and a loader that matches keys can never take
one format for another.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from lowbit.formats import BLOCK_SIZES, SCHEMES, format_for
from lowbit.formats.base import Context, Format, MeanSlot, Parts, Per, RatioSlot, Slot
from lowbit.ir.expr import Buffer, Expr, load, maximum, scalar
from lowbit.ir.noise import NEAREST, uniform
from lowbit.sharding.shard import Shard

#: The scalar that a rule adds to the root of a squared slot before dividing by it.
EPS = "eps"
# Quantized state holds a root under 2**-63 as zero. Beside a smaller eps than this, a step would
# then be too large, or 0 / 0. (A step's inflow to the root is about 2**-5 of the gradient.)
_SMALLEST_EPS = 2.0**-58


class Encoding(NamedTuple):
    """The options that decide what quantized state looks like."""

    scheme: str
    bits: int
    block_size: int | str

    def format_for(self, slot: Slot) -> Format:
        return format_for(self.scheme, slot, self.bits, BLOCK_SIZES[self.block_size])


class TensorSpec(NamedTuple):
    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @staticmethod
    def of(key: str, dtype: torch.dtype, shape: tuple[int, ...]) -> TensorSpec:
        """Neither NCCL nor gloo can send int16, so state holds those as pairs of bytes."""
        if dtype == torch.int16:
            return TensorSpec(key, torch.uint8, (*shape, 2))
        return TensorSpec(key, dtype, tuple(shape))

    @torch.inference_mode(False)  # state must stay writable outside it
    def zeros(self, device: torch.device) -> torch.Tensor:
        return torch.zeros(self.shape, dtype=self.dtype, device=device)


def values_of(stored: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A tensor of state, as the values of that dtype that it holds."""
    if dtype != torch.int16:
        return stored
    return stored.contiguous().view(dtype).squeeze(-1)


def full_precision(weight_dtype: torch.dtype) -> torch.dtype:
    """The dtype of unquantized state for such weights."""
    return torch.promote_types(weight_dtype, torch.float32)


@dataclass(frozen=True)
class Storage:
    """Some slots in one encoding, or with `encoding=None` unquantized in `dtype`.

    Kernels see only its slots per element. The `small_slots` are plain, whole tensors.
    """

    slots: tuple[Slot, ...]
    encoding: Encoding | None
    dtype: torch.dtype = torch.float32

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle also has the cached buffers, which may be of an older kind."""
        vars(self).update({field.name: state[field.name] for field in fields(self)})

    @staticmethod
    def recognise(keys: Collection[str], slots: Sequence[Slot], dtype: torch.dtype) -> Storage:
        """The storage that accounts for most of these keys, with the slots that they name."""
        named = {key.partition(":")[0] for key in keys}
        present = tuple(slot for slot in slots if slot.name in named)
        best = Storage(present, None, dtype)
        sizes = {key.split(":")[2] for key in keys if key.count(":") == 3}
        candidates = [
            Storage(present, Encoding(name, bits, size), dtype)
            for size in BLOCK_SIZES
            if str(size) in sizes
            for name, scheme in SCHEMES.items()
            if not scheme.codebook or (scheme.codebook.signed and any(name in k for k in keys))
            for bits in scheme.bits
        ]
        return max([best, *candidates], key=lambda s: sum(b.name in keys for b in s.buffers))

    def simplest(self) -> Storage:
        """One representative for all the storages that a kernel cannot tell apart."""
        slots = self.element_slots
        return Storage(slots, self.encoding if slots else None, self.dtype.to_real())

    @property
    def element_slots(self) -> tuple[Slot, ...]:
        return tuple(slot for slot in self.slots if slot.per is Per.ELEMENT)

    @cached_property
    def small_slots(self) -> dict[str, Slot]:
        """Those per row, column or tensor, by name."""
        return {slot.name: slot for slot in self.slots if slot.per is not Per.ELEMENT}

    @property
    def block_size(self) -> int | None:
        if self.encoding is None or not self.element_slots:
            return None
        return BLOCK_SIZES[self.encoding.block_size]

    @cached_property
    def _parts(self) -> dict[str, dict[str, Buffer]]:
        """Each slot's buffers, by the name of the part."""
        if self.encoding is None:
            dtype = self.dtype.to_real()
            return {s.name: {"values": Buffer(s.name, dtype)} for s in self.element_slots}
        found = {}
        for slot in self.element_slots:
            form = self.encoding.format_for(slot)
            prefix = f"{slot.name}:{form.name}:{self.encoding.block_size}"
            found[slot.name] = {
                name: Buffer(f"{prefix}:{name}", *part) for name, part in form.parts.items()
            }
        return found

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        """One for each state key of the slots per element, and named as it is."""
        return tuple(buffer for parts in self._parts.values() for buffer in parts.values())

    def specs(self, shard: Shard) -> tuple[TensorSpec, ...]:
        """The tensors that hold these slots for that much of a parameter."""
        if self.encoding is None:
            specs = [TensorSpec(b.name, self.dtype, shard.shape) for b in self.buffers]
        else:
            layout, size = shard.layout(self.dtype.is_complex), self.block_size
            specs = [
                TensorSpec.of(b.name, b.dtype, layout.shape_of(b.span(size))) for b in self.buffers
            ]
        for name, slot in self.small_slots.items():
            specs.append(TensorSpec(name, self.dtype.to_real(), slot.shape_for(shard.whole)))
        return tuple(specs)

    def zeros(self, shard: Shard, device: torch.device) -> dict[str, torch.Tensor]:
        return {spec.key: spec.zeros(device) for spec in self.specs(shard)}

    def fits(self, shard: Shard) -> bool:
        """Can its tensors be cut as the parameter is?"""
        spans = {buffer.span(self.block_size) for buffer in self.buffers if self.encoding}
        return all(shard.respects(span, self.dtype.is_complex) for span in spans)

    def check_fits(self, shard: Shard) -> None:
        if self.encoding and not self.fits(shard):
            others = {
                n: replace(self, encoding=self.encoding._replace(block_size=n)) for n in BLOCK_SIZES
            }
            sizes = [n for n, other in others.items() if isinstance(n, int) and other.fits(shard)]
            below = [n for n in sizes if n < BLOCK_SIZES[self.encoding.block_size]] or sizes
            remedy = f"block_size={max(below)}" if below else "bits=32, as no block size fits"
            raise ValueError(
                f"its shards split a block (block_size={self.encoding.block_size!r}); "
                f"give its group {remedy}"
            )

    def damaged_key(self, tensors: Mapping[str, torch.Tensor]) -> str | None:
        """A key whose tensor holds values that no step could have written, if there is one."""
        for slot in self.slots:
            if self.encoding is None or slot.per is not Per.ELEMENT:
                if not slot.signed and (tensors[slot.name].real < 0).any():
                    return slot.name
                continue
            for part, buffer in self._parts[slot.name].items():
                values = values_of(tensors[buffer.name], buffer.dtype)
                if not self.encoding.format_for(slot).is_intact(part, values):
                    return buffer.name
        return None

    def decode(self) -> dict[str, Expr]:
        """Each slot's value."""
        loaded = {
            slot: {name: load(buffer) for name, buffer in parts.items()}
            for slot, parts in self._parts.items()
        }
        if self.encoding is None:
            return {slot.name: loaded[slot.name]["values"] for slot in self.slots}
        formats = {slot.name: self.encoding.format_for(slot) for slot in self.slots}
        roots = {s.name: formats[s.over].root(loaded[s.over]) for s in self.slots if s.over}
        return {name: form.decode(loaded[name], roots.get(name)) for name, form in formats.items()}

    def eps(self) -> Expr:
        """The scalar EPS, as the formats hold it."""
        if self.encoding is None:
            return scalar(EPS)
        eps = maximum(_SMALLEST_EPS, scalar(EPS))
        for slot in self.slots:
            eps = self.encoding.format_for(slot).rounded_eps(eps)
        return eps

    def encode(
        self, values: Mapping[str, Expr], grad: Expr | None, rounding: str
    ) -> dict[Buffer, Expr]:
        """What to store for these values. `grad` is None outside a step.

        `rounding` is "nearest" or "stochastic", or "compensated", which is stochastic too.
        """
        stores = {}
        for slot in self.slots:
            parts: Parts = {"values": values[slot.name]}
            if self.encoding:
                context = self._context(slot, values, grad, rounding)
                parts = self.encoding.format_for(slot).encode(values[slot.name], context)
            stores.update({b: parts[name] for name, b in self._parts[slot.name].items()})
        return stores

    def lost(self, values: Mapping[str, Expr], grad: Expr, rounding: str) -> dict[str, Expr]:
        """What `encode` rounds away from each slot that a rule is to compensate for."""
        if not self.encoding or rounding != "compensated":
            return {}
        return {
            slot.name: self.encoding.format_for(slot).lost(
                values[slot.name], self._context(slot, values, grad, rounding)
            )
            for slot in self.slots
            if isinstance(slot, RatioSlot)
            or (slot.over and not slot.slow and not isinstance(slot, MeanSlot))
        }

    def samples(self) -> dict[Buffer, Expr]:
        """Valid contents, made from noise alone. See `Graph`."""
        noise = {s: uniform(2 * i + 101).to_float() * 2.0**-31 for i, s in enumerate(self.slots)}
        values = {s.name: x if s.signed else x * x * 3.0 + 1.0 for s, x in noise.items()}
        return self.encode(values, None, "nearest")

    def _context(
        self, slot: Slot, values: Mapping[str, Expr], grad: Expr | None, rounding: str
    ) -> Context:
        nearest = rounding == "nearest" or not slot.accumulates
        stream = self.slots.index(slot)
        if slot == self.slots[-1]:
            # The last slot gets 32 bits of noise, because Adagrad's sum can grow by less than
            # 2**-16 of a level.
            stream |= 1
        is_even = not self.encoding or self.encoding.format_for(slot).takes_even_noise
        return Context(
            noise=NEAREST if nearest else uniform(stream, is_even),
            eps=self.eps(),
            squared=slot.squared,
            grad=values[slot.name] if grad is None else grad,
            divisor=values[slot.over] if slot.over else None,
            in_step=grad is not None,
        )
