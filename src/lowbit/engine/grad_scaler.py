"""Stepping under a GradScaler without waiting to learn whether the gradients overflowed.

A scaler usually waits for that answer, and then calls `step` or does not. An optimizer can ask to
be called anyway, with the answer as a tensor on the device. Our kernels then read it there.
That is also the only way in which a scaler takes fp16 gradients, which `fused=True` asks for.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowbit.backends.staging import Queue
from lowbit.engine.reader import Found
from lowbit.state import dtensors
from lowbit.state.contents import Contents
from lowbit.state.options import clip_limit

#: Where `register_step_pre_hook`, its twin, and their global forms keep the hooks.
_OWN_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_GLOBAL_HOOKS = ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")
#: The modules of torch's own scalers, and of its wrappers of `step`.
_SCALERS = ("torch.amp.grad_scaler", "torch.cuda.amp.grad_scaler", "torch.cpu.amp.grad_scaler")
_HARMLESS_WRAPPERS = ("torch.optim.lr_scheduler", "torch.optim.optimizer")
#: The attributes that a scaler sets on the optimizer for the time of one step.
_ATTRIBUTES = ("found_inf", "grad_scale")


class Verdict(NamedTuple):
    overflowed: Tensor  # a float32 that is not 0 if the step is to be skipped
    scale: Tensor | None  # of the gradients, unless they have been unscaled

    def unscaled_step(
        self, contents: Contents, step: Callable[[Contents, Tensor], Tensor | None]
    ) -> Tensor | None:
        """Call `step`, with the tensor that says whether to skip. Returns the norm, if it clips."""
        params = contents.params()
        if self.scale is None or not _has_fp16_gradient(params):
            self._unscale(params)
            return step(contents, self.overflowed)
        # Unscaled in fp16, small values would be lost. The kernels that clip can do it in fp32.
        limit = clip_limit(contents.defaults)
        defaults = contents.defaults | {"max_grad_norm": limit or math.inf}
        norm = step(
            contents._replace(defaults=defaults, gradient_scale=self.scale), self.overflowed
        )
        self._unscale(params)
        return norm if limit else None

    def _unscale(self, params: Sequence[Tensor]) -> None:
        """In place and to the same bits as the scaler would, since programs may read them later."""
        if self.scale is None:
            return
        by_kind: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for grad in (dtensors.local(x.grad) for x in params if x.grad is not None):
            values = grad._values() if grad.is_sparse else grad
            by_kind.setdefault((grad.device, grad.dtype), []).append(values)
        inverse = self.scale.double().reciprocal().float()
        for (device, _), gradients in by_kind.items():
            unused = torch.zeros((), dtype=torch.float32, device=device)
            torch._amp_foreach_non_finite_check_and_unscale_(gradients, unused, inverse.to(device))


class TakesVerdicts:
    """The attribute by which a scaler asks. It exists only where no other code could tell.

    Hooks, closures, subclasses and wrappers of `step` expect unscaled gradients, and no call after
    an overflow. A scaler's subclass may agree on the verdict with other ranks in a method that
    would be passed over. Lightning asks too, and refuses to clip if the answer is yes.

    The exception is `fused=True` with fp16 gradients. A scaler refuses to unscale those, so all
    get the answer that torch's optimizer gives.
    """

    def __set_name__(self, owner: Any, name: str) -> None:
        self._name, self._own_step = name, vars(owner)["step"]

    def __get__(self, optimizer: Any, owner: Any = None) -> bool:
        # A wrapper may inherit from its optimizer's class, or ask for it in `__getattr__`. The
        # scaler would leave its verdict on that wrapper, and the step would not unscale.
        caller = sys._getframe(1)
        is_own = "step_engine" in getattr(optimizer, "__dict__", ())
        if not is_own or caller.f_code.co_name == "__getattr__" or optimizer.keeps_state_in_groups:
            raise AttributeError(self._name)
        params = (param for group in optimizer.param_groups for param in group["params"])
        if optimizer.defaults.get("fused") and _has_fp16_gradient(params):
            return True
        if (
            _is_plain_scalers_step(caller)
            and optimizer.step_engine.can_skip_on_device
            and _inside_torchs_wrappers(optimizer.step) is self._own_step.__get__(None, owner)
            and not _has_hooks(optimizer)
        ):
            return True
        raise AttributeError(self._name)


def _has_fp16_gradient(params: Iterable[Tensor]) -> bool:
    return any(x.grad is not None and x.grad.dtype == torch.float16 for x in params)


def _is_plain_scalers_step(caller: FrameType) -> bool:
    if caller.f_globals.get("__name__") != _SCALERS[0]:
        return False
    given = caller.f_locals
    has_arguments = given.get("args") or given.get("kwargs")
    return type(given.get("self")).__module__ in _SCALERS and not has_arguments


def _inside_torchs_wrappers(step: Any) -> Any:
    """It goes by where each function was defined, since `functools.wraps` copies all else."""
    function = getattr(step, "__func__", step)
    while getattr(function, "__globals__", {}).get("__name__") in _HARMLESS_WRAPPERS:
        function = getattr(function, "__wrapped__", None)
    return function


def _has_hooks(optimizer: Any) -> bool:
    tables = [getattr(import_module("torch.optim.optimizer"), name) for name in _GLOBAL_HOOKS]
    tables += [getattr(optimizer, name) for name in _OWN_HOOKS]
    owners = {getattr(hook, "__module__", None) for table in tables for hook in table.values()}
    return bool(owners - {"lowbit.patching"})  # whose hook looks only at the optimizer's class


@contextmanager
def verdict_for(optimizer: object) -> Iterator[Verdict | None]:
    """The scaler's verdict on this step, if it has left one."""
    attributes = vars(optimizer)
    if not all(name in attributes for name in _ATTRIBUTES) or attributes["found_inf"] is None:
        yield None
        return
    try:
        yield Verdict(*(attributes[name] for name in _ATTRIBUTES))
    except BaseException:
        for name in _ATTRIBUTES:  # the scaler would not, and would multiply into the stale scale
            del attributes[name]
        raise


class UnsettledStep:
    """A step that has been counted, although the device may have skipped it."""

    def __init__(self, overflowed: Tensor, found: Sequence[Found]) -> None:
        self._params = [param for x in found for param in x.survey.params]
        self._steps = [step for x in found for step in x.steps]
        self._overflowed = overflowed.to("cpu", non_blocking=True, copy=True)
        self._has_arrived = Queue(overflowed.device, current=True).mark()

    def settle(self, state: Mapping[Any, Any]) -> None:
        """Take the count back if it was skipped. This waits for nothing that came after it."""
        if self._has_arrived:
            self._has_arrived.synchronize()
        if self._overflowed.item():
            for param, step in zip(self._params, self._steps, strict=True):
                # Other code may have copied the state since, or have set the counter.
                own = state.get(param)
                if isinstance(own, dict) and own.get("step") == step:
                    own["step"] -= 1
