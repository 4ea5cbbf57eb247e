"""Other code's writes to an 8-bit weight, which decode all of it and round the result back.

The rounding is stochastic. If the weight is frozen, it can be undone: see `frozen`.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from lowbit.state.int8 import frozen, grids, packing
from lowbit.state.int8.geometry import Geometry

_aten = torch.ops.aten
#: The writes that set values. Any other is taken for the step of some optimizer.
SETTERS = (
    *(_aten.copy_, _aten.fill_, _aten.zero_, _aten.normal_, _aten.uniform_),
    *(_aten.index_put_, _aten.index_fill_, _aten.masked_fill_, _aten.clamp_),
)
#: The writes whose change does not depend on the weight.
ADDITIONS = (_aten.add_, _aten.sub_, _aten.index_add_, _aten.scatter_add_)


def add_to_frozen(func: Any, weight: Any, *arguments: Any, **options: Any) -> Any:
    """Adding to zeros gives the change, free of the errors of a sum in half precision.

    They have the weight's dtype, since PEFT adds an fp32 change and subtracts it in that dtype.
    """
    warn_of_foreign_step()
    change = torch.zeros(weight.matrix_shape, dtype=weight.dtype, device=weight.device)
    func(change.as_strided(*Geometry.of(weight)), *arguments, **options)
    frozen.add(weight.packed, weight.decoded(torch.float32), change)
    return weight


def copy_exactly(weight: Any, source: Tensor) -> bool:
    """Copy floats that were decoded from an 8-bit weight. Returns False for any others."""
    parts = packing.parts_of(grids.packed_of(source.to(weight.device)), weight.shape)
    is_exact = torch.equal(packing.decode(*parts.values(), source.dtype).to(source.device), source)
    if is_exact:
        torch._foreach_copy_(list(weight.parts.values()), list(parts.values()))
    elif weight.is_unseen:
        warnings.warn(
            "values that are copied into an 8-bit weight are rounded. So an average of the weights "
            "that is swapped in and out again, as by Lightning's WeightAveraging, gets less "
            "precise each time; evaluate it in a copy of the model",
            stacklevel=1,
        )
    return is_exact


def warn_of_foreign_step() -> None:
    warnings.warn(
        "an 8-bit weight is being changed by code outside lowbit, such as another library's "
        "optimizer. Each change is rounded stochastically, which is slow and lets the weights "
        "stray; lowbit's AdamW feeds the rounding error back",
        stacklevel=1,
    )


def write_back(weight: Any, values: Tensor, is_step: bool) -> None:
    """Half precision cannot hold a level exactly, and that must not move the untouched elements."""
    if weight.dtype != torch.float32:
        is_untouched = values == weight.decoded(weight.dtype)
        values = torch.where(is_untouched, weight.decoded(torch.float32), values.float())
    if weight.is_frozen and not is_step:  # an EMA's product and sum do not undo each other
        frozen.assign(weight.packed, weight.decoded(torch.float32), values)
    else:
        packing.overwrite(weight.packed, values, is_step)
