"""Convert checkpoints without their model.

torch's optimizers are shrunk, ours are expanded or recoded, and 8-bit weights become floats.
"""

import copy
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from lowbit.checkpoint import VERSION_KEY, bitsandbytes
from lowbit.formats.base import Per, Slot
from lowbit.ir.layout import Layout, ceil_div
from lowbit.memory import tensors_in
from lowbit.optim.base import Optimizer
from lowbit.optim.catalogue import class_for, with_any_lr
from lowbit.state import forms, live
from lowbit.state.int8 import floats
from lowbit.state.keys import RESIDUAL_KEYS, is_of_slots, our_part
from lowbit.state.options import FACTORED, SAVED_OPTIONS, is_pinned, pin


class Change(NamedTuple):
    optimizer: str
    direction: str  # "shrunk", "expanded" or "recoded"
    bytes_before: int
    bytes_after: int
    dropped_residuals: int


class DecodedWeight(NamedTuple):
    bytes_before: int
    bytes_after: int


def convert(
    contents: Any, options: Mapping[str, Any], dtype: torch.dtype | None = None
) -> tuple[Any, list[Change | DecodedWeight]]:
    """A copy with every optimizer and 8-bit weight in it converted. Raises ValueError if unfit.

    With `options` the result is for lowbit, so the weights stay packed.
    """
    changes: list[Change] = []

    def converted(saved: dict[Any, Any]) -> dict[Any, Any]:
        if not _is_optimizer(saved):
            return saved
        result, change = _convert(saved, options)
        changes.append(change)
        return result

    contents = _with_dicts_replaced(contents, converted)
    contents, weights = (contents, []) if options else decode_weights(contents, dtype)
    return contents, [*changes, *weights]


def decode_weights(contents: Any, dtype: torch.dtype | None) -> tuple[Any, list[DecodedWeight]]:
    """A copy with floats in place of the bytes of 8-bit weights. Raises ValueError if unfit.

    The bytes do not tell the model's dtype. Without `dtype`, it is that of the floats beside them
    if those all have the same, and else fp32, which holds the values in full.
    """
    changes: dict[int, DecodedWeight] = {}  # tied weights count once

    def decoded(saved: dict[Any, Any]) -> dict[Any, Any]:
        tensors = [x for x in saved.values() if isinstance(x, torch.Tensor)]
        beside = {x.dtype for x in tensors if x.is_floating_point() and x.itemsize > 1}
        wanted = dtype or (beside.pop() if len(beside) == 1 else torch.float32)
        result = copy.copy(saved)
        for key, value in saved.items():
            if shape := floats.packed_shape(value):
                try:
                    floats.put(result, key, floats.weight_on(value, shape, wanted))
                except ValueError as error:
                    raise ValueError(f"in {key!r}, {error}") from None
                changes[id(result[key])] = DecodedWeight(value.nbytes, result[key].nbytes)
        return result

    return _with_dicts_replaced(contents, decoded), list(changes.values())


def _is_optimizer(saved: dict[Any, Any]) -> bool:
    return "state" in saved and "param_groups" in saved


def _with_dicts_replaced(contents: Any, function: Callable[[dict[Any, Any]], Any]) -> Any:
    try:
        _check_for_cycles(contents, {})
        return _replaced(contents, function, {})
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _check_for_cycles(value: Any, is_finished: dict[int, bool]) -> None:
    if not isinstance(value, dict | list | tuple) or is_finished.get(id(value)):
        return
    if id(value) in is_finished:
        raise ValueError(f"a {type(value).__name__} in it contains itself; save it without that")
    is_finished[id(value)] = False
    for inner in value.values() if isinstance(value, dict) else value:
        _check_for_cycles(inner, is_finished)
    is_finished[id(value)] = True


def _replaced(value: Any, function: Callable[[dict[Any, Any]], Any], copies: dict[int, Any]) -> Any:
    """What the value holds in several places is copied once, and is shared in the result too."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, dict) and _is_optimizer(value):
        result = function(value)
    elif isinstance(value, dict):
        result = copy.copy(value)  # a model's state dict has its version in an attribute
        for key, inner in value.items():
            result[key] = _replaced(inner, function, copies)
        result = function(result)
    elif type(value) in (list, tuple):
        result = type(value)(_replaced(inner, function, copies) for inner in value)
    else:
        return value
    copies[id(value)] = result
    return result


def _convert(saved: Mapping[str, Any], options: Mapping[str, Any]) -> tuple[dict[str, Any], Change]:
    groups, state = saved["param_groups"], saved["state"]
    if (
        not isinstance(state, dict)
        or not isinstance(groups, list)
        or not groups
        or not all(map(_is_group, groups))
    ):
        raise ValueError("its 'state' or 'param_groups' are not those of an optimizer")
    if bitsandbytes.wrote(state, groups):
        raise ValueError("it is from bitsandbytes; lowbit's load_state_dict takes it as it is")
    if any(group.get("max_unorm") for group in groups):
        raise ValueError(
            "it has a max_unorm, which torch.optim would silently ignore; resume it with lowbit's "
            "own load_state_dict"
        )
    if (kind := class_for(groups[0])) is None:
        raise ValueError("it is of an algorithm that lowbit does not have")
    if any(
        x.numel() > x.untyped_storage().nbytes()
        for x in tensors_in(state)
        if x.layout is torch.strided
    ):
        raise ValueError("a tensor in it has more elements than data")
    ours = VERSION_KEY in groups[0]
    direction = "shrunk" if not ours else "recoded" if options else "expanded"
    ids = [x for group in groups for x in group["params"]]
    by_text = {str(x): x for x in ids}  # a distributed checkpoint turns every key into text
    state = {by_text.get(key, key): value for key, value in state.items()}
    # What other code keeps in the state is passed on, and has no say in a parameter's shape.
    own = {k: our_part(x, kind.slots) for k, x in state.items() if isinstance(x, dict)}
    _check_can_convert(kind, list(own.values()), direction, options)
    stand_ins = [
        {
            "params": [
                _stand_in(own.get(x, {}), kind.slots, group.get("bits", 32) != 32)
                for x in group["params"]
            ],
            "use_muon": bool(group.get("use_muon", True)),
        }
        for group in groups
    ]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the checkpoint's own format|.*are 3-D")
        optimizer = with_any_lr(kind, stand_ins, **options)
        optimizer.load_state_dict({**saved, "state": state})
    if direction == "recoded":
        _recode(optimizer, options)
    strays = {key: optimizer.state.pop(key) for key in state.keys() - set(ids)}
    result = optimizer.dense_state_dict() if direction == "expanded" else optimizer.state_dict()

    result["state"] = {ids[number]: x for number, x in result["state"].items()} | strays
    # A key that the file lacks, such as whether decay is decoupled, is left to whoever loads it.
    added = (*SAVED_OPTIONS, FACTORED, VERSION_KEY)
    result["param_groups"] = [
        {key: x for key, x in new.items() if key in old or key in added} | {"params": old["params"]}
        for old, new in zip(groups, result["param_groups"], strict=True)
    ]
    before, after = (sum(x.nbytes for x in tensors_in(s)) for s in (state, result["state"]))
    residuals = sum(key in RESIDUAL_KEYS for x in own.values() for key in x) * (
        direction == "expanded"
    )
    name = "AdamW" if groups[0].get("decoupled_weight_decay") else kind.__name__
    return {**saved, **result}, Change(name, direction, before, after, residuals)


def _check_can_convert(
    kind: type[Optimizer], states: list[Any], direction: str, options: Mapping[str, Any]
) -> None:
    if FACTORED in options and not kind.can_be_factored:
        raise ValueError(
            f"only Adam and AdamW can be factored, and this is {kind.__name__}; leave out "
            "--factored"
        )
    if not kind.translation or not kind.translation.needs_weight:
        return
    has_offsets = any(is_of_slots(key, kind.translation.own) for x in states for key in x)
    if has_offsets == (direction == "expanded" or options.get("bits") == 32):
        raise ValueError(
            f"quantized, {kind.__name__} keeps {kind.translation.reference[0].name!r} as its "
            "distance from the weights, which only the program has. There, load_state_dict takes "
            "this as it is, and dense_state_dict gives the reference's form"
        )


def _recode(optimizer: Optimizer, options: Mapping[str, Any]) -> None:
    """A group that has asked for 32 bits, where others have fewer, keeps them."""
    quantized = [group for group in optimizer.param_groups if group["bits"] != 32]
    for group in quantized or optimizer.param_groups:
        group.update(options)
        optimizer.check_whole_group(group, resumed=True)
    view = optimizer.current_view()
    for member in view.members():
        if our_part(view.state.get(member.param, {}), optimizer.slots):
            entry = forms.as_wanted(view, member, live.entry_for(view, member))
            live.put(view, member, live.state_of(view, entry, member.param))


def _is_group(group: Any) -> bool:
    ids = group.get("params") if isinstance(group, dict) else None
    return isinstance(ids, list) and all(isinstance(x, int | str) for x in ids)


def _stand_in(state: dict[str, Any], known: tuple[Slot, ...], was_quantizing: bool) -> torch.Tensor:
    """A parameter with no memory, of the shape and kind that its state tells."""
    held = {key: x for key, x in state.items() if isinstance(x, torch.Tensor)}
    small = {x.name: x for x in known if x.per is not Per.ELEMENT and x.name in held}
    slots = {key: x for key, x in held.items() if key not in ("step", "shape", *small)}
    unquantized = [x for key, x in slots.items() if ":" not in key]
    # Prodigy's reference flattens some of its slots.
    plain = max(
        unquantized, key=lambda x: (x.dim(), x.numel()), default=torch.empty(0, 0, device="cpu")
    )
    dtype, shape = torch.promote_types(plain.dtype, torch.float32), plain.shape
    try:
        if not slots and (factors := {x.per: (x, held[x.name]) for x in small.values()}):
            shape, dtype = _matrix_of(factors)
        shape = torch.Size(held["shape"].tolist()) if "shape" in held else shape
        stand_in = torch.empty((), dtype=dtype, device="cpu").expand(shape)
    except (TypeError, RuntimeError, ValueError, LookupError):
        raise ValueError("a parameter's 'shape' is not a shape") from None
    # State that is unquantized where its group would quantize it belongs to a pinned parameter.
    if any(map(is_pinned, slots.values())) or (
        was_quantizing and "shape" in held and plain.numel()
    ):
        pin(stand_in)
    # Codes hold twice as many values for a complex parameter.
    for key, codes in slots.items():
        if key.endswith(":codes") and (bits := re.match(r"[^:]*:\D*(2|4|8|16)", key)):
            real = Layout.of(stand_in.shape)
            if codes.numel() > real.rows * ceil_div(real.row_length * int(bits[1]), 8):
                return torch.empty((), dtype=torch.complex64, device="cpu").expand(shape)
    return stand_in


def _matrix_of(factors: dict[Per, tuple[Slot, torch.Tensor]]) -> tuple[torch.Size, torch.dtype]:
    """The shape and dtype of a parameter that has only slots per row and column."""
    (slot, rows), (_, columns) = factors[Per.ROW], factors[Per.COLUMN]
    shape = torch.Size((*rows.shape[: -1 if slot.keepdim else None], columns.shape[-1]))
    return shape, torch.promote_types(rows.dtype, torch.float32)
