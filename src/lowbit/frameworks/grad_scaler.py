"""Taking fp16 gradients from a GradScaler, which `fused=True` asks for.

A scaler refuses to unscale those, since small values would be lost. An optimizer can ask to be
given the scale, and whether the gradients overflowed. Our kernels then unscale them in fp32.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from lowbit.sharding import dtensors

#: The attributes that a scaler sets on the optimizer for the time of one step.
_ATTRIBUTES = ("found_inf", "grad_scale")
_HAS_AGREED = "_has_agreed_to_unscale"


class AgreesToUnscale:
    """The attribute by which a scaler asks. It exists only for `fused=True` and fp16 gradients.

    Lightning asks too, and refuses to clip if the answer is yes.
    """

    def __get__(self, optimizer: Any, owner: Any = None) -> bool:
        # A wrapper may inherit from its optimizer's class, and has no engine then.
        if "step_engine" in getattr(optimizer, "__dict__", ()) and optimizer.defaults.get("fused"):
            dtypes = (grad.dtype for grad in _gradients_of(optimizer))
            if torch.float16 in dtypes:
                vars(optimizer)[_HAS_AGREED] = True  # the step must not go ahead without a scale
                return True
        raise AttributeError("_step_supports_amp_scaling")


def step_unless_overflowed(optimizer: Any, step: Callable[[Tensor | None], None]) -> None:
    """Call `step` with the factor that unscales the gradients, or with None if they need none."""
    attributes = vars(optimizer)
    has_agreed = attributes.pop(_HAS_AGREED, False)
    overflowed, scale = map(attributes.get, _ATTRIBUTES)
    if overflowed is None:
        if has_agreed:
            raise RuntimeError(
                "a GradScaler has left its scale on a wrapper of this optimizer, and the fp16 "
                "gradients would stay scaled; give scaler.step the optimizer itself"
            )
        return step(None)
    inverse = None if scale is None else scale.double().reciprocal().float()
    try:
        if not overflowed.item():
            step(inverse)
    except BaseException:
        for name in _ATTRIBUTES:  # the scaler would not, and would multiply into the stale scale
            attributes.pop(name, None)
        raise
    if inverse is not None:
        _unscale(optimizer, inverse)


def _gradients_of(optimizer: Any) -> Iterator[Tensor]:
    params = (param for group in optimizer.param_groups for param in group["params"])
    return (dtensors.local(param.grad) for param in params if param.grad is not None)


def _unscale(optimizer: Any, inverse: Tensor) -> None:
    """In place and to the same bits as the scaler would, since programs may read them later."""
    by_kind: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for grad in _gradients_of(optimizer):
        values = grad._values() if grad.is_sparse else grad
        by_kind.setdefault((grad.device, grad.dtype), []).append(values)
    for (device, _), gradients in by_kind.items():
        unused = torch.zeros((), dtype=torch.float32, device=device)
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, unused, inverse.to(device))
