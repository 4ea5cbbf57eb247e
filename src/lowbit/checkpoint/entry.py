"""One parameter's state dictionary: writing it, and reading one that cannot be trusted.

Beside the slots' tensors, it holds only what torch's distributed checkpoints can flatten:

    step    the steps taken: an int64 tensor on the CPU (torch's fp32 one sticks at 2**24)
    number  the parameter's number in the rounding noise, since wrappers renumber parameters
    shape   the parameter's shape, which the shape of the codes does not always tell
    slots   how many slots there are, to tell a lost slot from one that has not started yet

With `master_bits` there is the weight's residual too, which counts as a slot.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from lowbit.formats.base import Slot
from lowbit.storage import Storage, TensorSpec, full_precision
from lowbit.weight import RESIDUALS

BOOKKEEPING = ("step", "number", "shape", "slots")


class Entry(NamedTuple):
    storage: Storage
    tensors: Mapping[str, torch.Tensor]
    step: int
    number: int
    residual: Mapping[str, torch.Tensor]  # under its key, if there is one

    @torch.inference_mode(False)
    def to_state(self, param: torch.Tensor) -> dict[str, Any]:
        return {
            "step": torch.tensor(self.step, dtype=torch.int64, device="cpu"),
            "number": self.number,
            "shape": _shape_tensor(param),
            "slots": len(self.storage.slots) + len(self.residual),
            **self.tensors,
            **self.residual,
        }


def refresh_shape(state: dict[str, Any], param: torch.Tensor) -> None:
    """Live state belongs to its parameter, even after a reshape or zeroing every tensor."""
    if "shape" in state and _shape(state["shape"]) != param.shape:
        state["shape"] = _shape_tensor(param)


def _shape_tensor(param: torch.Tensor) -> torch.Tensor:
    return torch.tensor(param.shape, dtype=torch.int64, device="cpu")


def read_entry(
    state: Any,
    param: torch.Tensor,
    number: int,
    known: Sequence[Slot],
    needed: Sequence[Slot],
    torch_counts_steps: bool,
) -> Entry:
    """Check our state, or torch's, against a parameter. Raises ValueError with the cause.

    `known` are all the slots that the optimizer can have, and `needed` those its group uses
    now. `number` is for state that has none. The entry shares its tensors with `state`.
    """
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise ValueError("its state is not a dictionary with string keys")
    keys = {key for key, value in state.items() if value is not None} - set(BOOKKEEPING)
    extra = [TensorSpec(*r, tuple(param.shape)) for r in RESIDUALS.values() if r.key in keys][:1]
    keys -= {spec.key for spec in extra}
    storage = Storage.recognise(keys, known, full_precision(param.dtype))
    specs = storage.specs(param.shape)
    if unknown := sorted(keys - {spec.key for spec in specs}):
        raise ValueError(f"unknown state {_listed(unknown)}; is it another optimizer's?")

    ours = bool(storage.encoding or extra) or any(key in state for key in BOOKKEEPING[1:])
    counted = ("step",) if torch_counts_steps else ()
    missing = [key for key in (BOOKKEEPING if ours else counted) if key not in state]
    missing += [spec.key for spec in specs if spec.key not in keys]
    missing += [s.over for s in storage.slots if s.over and s.over not in _names(storage.slots)]
    absent = [name for name in _names(needed) if name not in _names(storage.slots)]
    if ours and not missing and _whole(state, "slots") != len(storage.slots) + len(extra):
        others = [name for name in _names(known) if name not in _names(storage.slots)]
        if not (missing := absent or others + ["residual"] * (not extra)):
            raise ValueError(f"'slots' is {state['slots']}, which is not how many there are")
    elif not ours and (storage.slots or counted):
        missing += absent
    if missing:
        raise ValueError(f"its state lacks {_listed(missing)}")

    if ours and _shape(state["shape"]) != tuple(param.shape):
        raise ValueError(f"its state is for shape {_shape(state['shape'])}")
    for key, dtype, shape in specs:
        _check_tensor(key, state[key], dtype, shape, exact=storage.encoding is not None)
    for key, dtype, shape in extra:
        _check_tensor(key, state[key], dtype, shape, exact=True)
    residual = {spec.key: state[spec.key].to_dense() for spec in extra}
    tensors = {spec.key: state[spec.key].to_dense() for spec in specs}
    if damaged := storage.damaged_key(tensors):
        raise ValueError(f"{damaged!r} holds impossible values")
    step = _whole(state, "step") if "step" in state else 0
    return Entry(storage, tensors, step, _whole(state, "number") if ours else number, residual)


def _check_tensor(
    key: str, tensor: Any, dtype: torch.dtype, shape: tuple[int, ...], exact: bool
) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"{key!r} is a {type(tensor).__name__}, not a tensor")
    if not is_plain(tensor) or tensor.is_meta:
        raise ValueError(f"{key!r} has no data of its own ({type(tensor).__name__})")
    if tensor.shape != shape:
        raise ValueError(f"{key!r} has shape {tuple(tensor.shape)}, not {shape}")
    castable = tensor.is_complex() if dtype.is_complex else tensor.is_floating_point()
    if tensor.dtype != dtype and (exact or not castable):
        raise ValueError(f"{key!r} has dtype {tensor.dtype}, not {dtype}")


def is_plain(tensor: torch.Tensor) -> bool:
    """False for a subclass that keeps its data somewhere else, such as a DTensor."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _whole(state: Mapping[str, Any], key: str) -> int:
    value = state[key]
    if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_meta:
        value = value.item()
    if not isinstance(value, int | float) or not 0 <= value < 2**62 or value % 1:
        raise ValueError(f"{key!r} must be a whole number, not {value!r}")
    return int(value)


def _shape(value: Any) -> tuple[int, ...]:
    if not isinstance(value, torch.Tensor) or value.dim() != 1 or value.is_meta:
        raise ValueError(f"'shape' must be a 1-D tensor, not {value!r}")
    return tuple(value.tolist())


def _names(slots: Sequence[Slot]) -> list[str]:
    return [slot.name for slot in slots]


def _listed(keys: Sequence[str]) -> str:
    return ", ".join(map(repr, dict.fromkeys(keys)))
