"""One parameter's state dictionary: writing it, and reading one that cannot be trusted.

Beside the slots' tensors, it holds only what torch's distributed checkpoints can flatten:

    step    the steps taken: an int64 tensor on the CPU (torch's fp32 one sticks at 2**24)
    number  the parameter's number in the rounding noise, since wrappers renumber parameters
    shape   the parameter's shape, which the shape of the codes does not always tell
    slots   how many slots there are, to tell a lost slot from one that has not started yet

With `master_bits` there is the weight's residual too, which counts as a slot. Any other key
belongs to other code: see `keys`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from lowbit.backends.tensors import has_memory, is_plain, is_readable
from lowbit.formats.base import Slot
from lowbit.sharding import dtensors
from lowbit.sharding.shard import Shard
from lowbit.state.keys import (
    BOOKKEEPING,
    WELL_KNOWN_SLOTS,
    foreign_part,
    is_quantized_key,
    our_part,
)
from lowbit.state.offload import on_state_device, state_device
from lowbit.state.recode import recode
from lowbit.state.storage import Storage, full_precision
from lowbit.state.weight import RESIDUALS


class Entry(NamedTuple):
    """Its tensors are plain: of a sharded parameter's state, they are this rank's part."""

    storage: Storage
    tensors: Mapping[str, torch.Tensor]
    step: int
    number: int
    residual: Mapping[str, torch.Tensor]  # under its key, if there is one

    @staticmethod
    def empty(number: int) -> "Entry":
        """That of a parameter which has not stepped."""
        return Entry(Storage((), None), {}, 0, number, {})

    @property
    def slot_count(self) -> int:
        return len(self.storage.slots) + len(self.residual)

    @torch.inference_mode(False)
    def to_state(self, param: torch.Tensor, offload: bool) -> dict[str, Any]:
        return {
            "step": torch.tensor(self.step, dtype=torch.int64, device="cpu"),
            "number": self.number,
            "shape": shape_tensor(param, state_device(param.device, offload)),
            "slots": self.slot_count,
            **self.placed_like(param),
        }

    def placed_like(self, param: torch.Tensor) -> dict[str, torch.Tensor]:
        """The slots' tensors and the residual, as DTensors if the parameter is one."""
        specs = [*self.storage.specs(Shard(param.shape))]
        specs += [residual.spec(param.shape) for residual in RESIDUALS.values()]
        shapes, small = {spec.key: spec.shape for spec in specs}, self.storage.small_slots
        return {
            key: part if key in small else dtensors.placed_like(part, param, shapes[key])
            for key, part in {**self.tensors, **self.residual}.items()
        }

    def on_state_device(self, param: torch.Tensor, offload: bool) -> "Entry":
        tensors, residual = (
            {key: on_state_device(tensor, param.device, offload) for key, tensor in held.items()}
            for held in (self.tensors, self.residual)
        )
        return self._replace(tensors=tensors, residual=residual)


def bookkeeping_bytes(param: torch.Tensor) -> int:
    """Those of "step" and "shape"."""
    return (1 + param.dim()) * torch.int64.itemsize


def shape_tensor(param: torch.Tensor, device: torch.device) -> torch.Tensor:
    """torch loads a full state dict only if all tensors with a dimension share a device."""
    return torch.tensor(param.shape, dtype=torch.int64, device=device)


def read_entry(
    state: Any,
    param: torch.Tensor,
    number: int,
    known: Sequence[Slot],
    needed: Sequence[Slot],
    dense_state_has_step: bool,
) -> Entry:
    """Check our state, or torch's, against a parameter. Raises ValueError with the cause.

    `known` are all the slots that the optimizer can have, and `needed` those its group uses
    now. `number` is for state that has none. The entry shares its tensors with `state`.
    """
    if not isinstance(state, Mapping):
        raise ValueError("its state is not a dictionary")
    state, foreign = our_part(state, known), list(foreign_part(state, known))
    keys = {key for key, value in state.items() if value is not None} - set(BOOKKEEPING)
    extra = [r.spec(param.shape) for r in RESIDUALS.values() if r.key in keys][:1]
    keys -= {spec.key for spec in extra}
    storage = Storage.recognise(keys, known, full_precision(param.dtype))
    specs = storage.specs(Shard(param.shape))
    ours = bool(storage.encoding or extra) or any(key in state for key in BOOKKEEPING[1:])
    miscounted = "slots" in state and _whole(state, "slots") != len(storage.slots) + len(extra)
    unknown = sorted(keys - {spec.key for spec in specs})
    if miscounted or not ours:
        unknown += [key for key in foreign if key in WELL_KNOWN_SLOTS]
    if unknown:
        hint = "is it another optimizer's?"
        if {key.partition(":")[0] for key in unknown} <= set(_names(storage.slots)):
            hint = (
                "two formats are mixed. Before a distributed load, build the optimizer with the "
                "saved options, or for torch.optim's state with bits=32"
            )
        raise ValueError(f"unknown state {_listed(unknown)}; {hint}")
    if not ours and not keys and not ("step" in state and _whole(state, "step")):
        return Entry.empty(number)  # a wrapper has been here before the first step

    counted = ("step",) if dense_state_has_step else ()
    missing = [key for key in (BOOKKEEPING if ours else counted) if key not in state]
    missing += [spec.key for spec in specs if spec.key not in keys]
    missing += [s.over for s in storage.slots if s.over and s.over not in _names(storage.slots)]
    absent = [name for name in _names(needed) if name not in _names(storage.slots)]
    if miscounted and not missing:
        others = [name for name in _names(known) if name not in _names(storage.slots)]
        if not (missing := absent or others + ["residual"] * (not extra)):
            raise ValueError(f"'slots' is {state['slots']}, which is not how many there are")
    elif not ours and (storage.slots or counted):
        missing += absent
    if missing:
        raise ValueError(f"its state lacks {_listed(missing)}")

    if ours and saved_shape(state) != tuple(param.shape):
        raise ValueError(f"its state is for shape {saved_shape(state)}")
    for key, dtype, shape in specs:
        _check_tensor(key, state[key], param, dtype, shape, exact=is_quantized_key(key))
        if key in storage.small_slots and dtensors.is_dtensor(state[key]):
            raise ValueError(f"{key!r} is a DTensor, and every rank must hold all of it")
    for key, dtype, shape in extra:
        _check_tensor(key, state[key], param, dtype, shape, exact=True)
    found = {spec.key: _dense(state[spec.key]) for spec in specs}
    if damaged := storage.damaged_key({key: dtensors.local(x) for key, x in found.items()}):
        raise ValueError(f"{damaged!r} holds impossible values")
    storage, tensors = _own_part(storage, found, param)
    residual = {spec.key: dtensors.part_of(_dense(state[spec.key]), param) for spec in extra}
    step = _whole(state, "step") if "step" in state else 0
    return Entry(storage, tensors, step, _whole(state, "number") if ours else number, residual)


def _own_part(
    storage: Storage, tensors: dict[str, torch.Tensor], param: torch.Tensor
) -> tuple[Storage, dict[str, torch.Tensor]]:
    """Whole tensors whose blocks the parameter's shards would split are decoded first."""
    if not storage.fits(shard := dtensors.shard_of(param)):
        if any(map(dtensors.is_dtensor, tensors.values())):
            storage.check_fits(shard)
        dense = replace(storage, encoding=None)
        storage, tensors = dense, recode(tensors, storage, dense, Shard(param.shape), param.device)
    return storage, {
        key: tensor if key in storage.small_slots else dtensors.part_of(tensor, param)
        for key, tensor in tensors.items()
    }


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.layout is torch.strided else tensor.to_dense()


def _check_tensor(
    key: str,
    tensor: Any,
    param: torch.Tensor,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    exact: bool,
) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"{key!r} is a {type(tensor).__name__}, not a tensor")
    if dtensors.is_dtensor(tensor) and not dtensors.is_placed_like(tensor, param):
        raise ValueError(
            f"{key!r} is a DTensor that is not sharded as the parameter is; "
            "torch.distributed.checkpoint can reshard it"
        )
    if not is_plain(dtensors.local(tensor)) or tensor.is_meta:
        raise ValueError(f"{key!r} has no data of its own ({type(tensor).__name__})")
    if tensor.layout is torch.strided and not has_memory(dtensors.local(tensor)):
        raise RuntimeError(f"the memory of {key!r} has been freed")
    if tensor.shape != shape:
        raise ValueError(f"{key!r} has shape {tuple(tensor.shape)}, not {shape}")
    castable = tensor.is_complex() if dtype.is_complex else tensor.is_floating_point()
    if tensor.dtype != dtype and (exact or not castable):
        raise ValueError(f"{key!r} has dtype {tensor.dtype}, not {dtype}")


def _whole(state: Mapping[str, Any], key: str) -> int:
    value = state[key]
    if is_readable(value) and not has_memory(dtensors.local(value)):
        raise RuntimeError(f"the memory of {key!r} has been freed")
    if is_readable(value) and value.numel() == 1:
        value = value.item()
    if not isinstance(value, int | float) or not 0 <= value < 2**62 or value % 1:
        raise ValueError(f"{key!r} must be a whole number, not {value!r}")
    return int(value)


def saved_shape(state: Mapping[str, Any]) -> tuple[int, ...]:
    value = state["shape"]
    if not is_readable(value) or value.dim() != 1 or len(value) > 64:
        raise ValueError(f"'shape' must be a short, dense 1-D tensor, not {value!r}")
    return tuple(value.tolist())


def _names(slots: Sequence[Slot]) -> list[str]:
    return [slot.name for slot in slots]


def _listed(keys: Sequence[str]) -> str:
    return ", ".join(map(repr, dict.fromkeys(keys)))
