"""`quantize_gradients`: each gradient is added to a sum of one byte per element."""

import math
import weakref
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch

from lowbit.engine.checks import check_parameter, usable_gradient
from lowbit.engine.engine import Engine
from lowbit.engine.modes.accumulator import Accumulator
from lowbit.engine.modes.base import Mode, with_limit
from lowbit.engine.modes.trainers import Trainer
from lowbit.engine.stepper import Stepper
from lowbit.engine.survey import QuantizedGradient, Survey
from lowbit.engine.uncompiled import uncompiled
from lowbit.state.contents import Contents, Member
from lowbit.state.dtensors import local_gradient, placed_like
from lowbit.state.options import Precision


class QuantizeGradients(Mode):
    """
    Attributes:
        sums: of each parameter that has had a gradient since the last step.
    """

    name = "quantize_gradients"
    how_to_clip = (
        "Give the lowbit optimizer that limit as max_grad_norm, or pass `lowbit run` an option "
        "such as --option max_grad_norm=1.0"
    )

    def __init__(self, engine: Engine, current: Callable[[], Contents]) -> None:
        self.sums: dict[torch.Tensor, Accumulator] = {}
        self._stepper = Stepper()
        super().__init__(engine, current)
        _follow_modules_zero_grad()
        _live.add(self)

    def take(self, contents: Contents, param: torch.Tensor) -> None:
        if not self.sums:  # a wrapper may have replaced the groups since the last step
            self.attach(contents)
        listed, state = self.listings[param][0], contents.state.get(param, {})
        try:
            [(_, number, group)] = contents.with_settings([listed])
            check_parameter(param)
            own_part = local_gradient(param.grad, param)
            grad = usable_gradient(param, own_part, contents.algorithm.takes_sparse_gradients)
            total = self.sums.get(param) or Accumulator(
                param, Precision.of(group), contents.backend
            )
            steps_taken = int(state.get("step", 0))
            total.add(param, grad, group["seed"], state.get("number", number), steps_taken)
        except ValueError as error:
            which = contents.describe(listed.number)
            raise RuntimeError(f"cannot take the gradient of {which}: {error}") from None
        self.sums[param] = total

    def step(self, contents: Contents) -> torch.Tensor | None:
        unseen = self.begin_step(contents)
        if not self.sums.keys().isdisjoint(unseen):  # DDP writes into .grad after the hook
            self.check_for_wrappers_and_scalers(contents)
        for param in unseen:
            self.take(contents, param)
            param.grad = None
        trainer, self.trainer = self.trainer, None
        survey, limit = self._survey(contents), _limit_under(trainer)
        norm = self._stepper.step(with_limit(contents, limit), survey, self.watcher)
        self.zero_grad()
        if trainer and norm is not None:
            trainer.note_norm(norm)
        return norm

    def gradient_norm(self, contents: Contents) -> torch.Tensor | None:
        if not self.sums or not self.trainer:
            return None
        limited = with_limit(contents, _limit_under(self.trainer))
        return self._stepper.gradient_norm(limited, self._survey(contents))

    def _survey(self, contents: Contents) -> Survey:
        summed = contents.with_settings([x for x in contents.listed() if x.param in self.sums])
        gradients = {member.param: self._sum_for_step(contents, member) for member in summed}
        return Survey.of(contents, None, gradients)

    def _sum_for_step(self, contents: Contents, member: Member) -> torch.Tensor | QuantizedGradient:
        precision = Precision.of(member.group)
        try:
            return self.sums[member.param].for_step(member.param, precision)
        except ValueError as error:
            raise RuntimeError(f"cannot step {contents.describe(member.number)}: {error}") from None

    def zero_grad(self) -> None:
        self.sums.clear()

    def remove(self) -> None:
        while self.sums:
            param, total = self.sums.popitem()
            grad = total.dense().to(param.device, getattr(param, "grad_dtype", None) or param.dtype)
            grad = placed_like(grad, param, param.shape)
            param.grad = grad if param.grad is None else grad + param.grad
        super().remove()


def _limit_under(trainer: Trainer | None) -> float | None:
    """An infinite limit clips nothing, and gives the norm."""
    if trainer is None:
        return None
    return trainer.limit or (math.inf if trainer.logs_norm else None)


_live: weakref.WeakSet[QuantizeGradients] = weakref.WeakSet()


@cache
def _follow_modules_zero_grad() -> None:
    """Make `Module.zero_grad` discard the sums too, as a program that drops a batch expects.

    It touches only `.grad`, which is None already, so nothing else could show that it was called.
    """
    original = torch.nn.Module.zero_grad

    @wraps(original)
    def zero_grad(module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        _discard_sums(module)

    torch.nn.Module.zero_grad = zero_grad  # type: ignore[method-assign, assignment]


@uncompiled
def _discard_sums(module: torch.nn.Module) -> None:
    for mode in _live:
        for param in module.parameters() if mode.sums else ():
            mode.sums.pop(param, None)
