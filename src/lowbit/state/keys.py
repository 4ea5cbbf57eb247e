"""Which keys of a parameter's state are ours, and which belong to other code.

Wrappers such as Lookahead keep their own values in `optimizer.state[param]`. Those are carried
along untouched, through steps, changes of format, saving and loading.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lowbit.formats.base import Slot
from lowbit.state.torch_private import tree_map_only
from lowbit.state.weight import RESIDUALS

#: `entry` says what each is for.
BOOKKEEPING = ("step", "number", "shape", "slots")
RESIDUAL_KEYS = frozenset(residual.key for residual in RESIDUALS.values())

#: State without our bookkeeping does not say how many slots it has. There, these names are all
#: that tells another algorithm's slots from a wrapper's values.
WELL_KNOWN_SLOTS = frozenset(
    {
        *("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_avg_slow", "momentum_buffer"),
        *("square_avg", "grad_avg", "sum", "acc_delta", "exp_inf", "mu_product"),
        *("row_var", "col_var", "variance", "exp_avg_sq_row", "exp_avg_sq_col"),
        *("exp_avg_var", "exp_avg_diff", "exp_avg_res_row", "exp_avg_res_col"),
    }
)


def is_quantized_key(key: object) -> bool:
    """Such a key names a slot, a format, a block size and a part."""
    return isinstance(key, str) and key.count(":") == 3


def is_of_slots(key: object, slots: Sequence[Slot]) -> bool:
    """Does the key hold one of these slots, or a part of one, in any format?"""
    return isinstance(key, str) and key.partition(":")[0] in [slot.name for slot in slots]


def is_ours(key: object, slots: Sequence[Slot]) -> bool:
    return (
        key in BOOKKEEPING
        or key in RESIDUAL_KEYS
        or is_quantized_key(key)
        or is_of_slots(key, slots)
    )


def our_part(state: Mapping[Any, Any], slots: Sequence[Slot]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if is_ours(key, slots)}


def foreign_part(state: Mapping[Any, Any], slots: Sequence[Slot]) -> dict[Any, Any]:
    return {key: value for key, value in state.items() if not is_ours(key, slots)}


@torch.inference_mode(False)
def copy_of_foreign_part(
    state: Mapping[Any, Any], slots: Sequence[Slot], device: torch.device
) -> dict[Any, Any]:
    """Its tensors keep their dtypes. torch would cast them to the parameter's, and lose bits."""
    copied: dict[Any, Any] = tree_map_only(
        torch.Tensor, lambda x: x.detach().to(device, copy=True), foreign_part(state, slots)
    )
    return copied
