"""`quantize_gradients`: each gradient is added to a sum of one byte per element."""

from collections.abc import Callable

import torch

from lowbit.engine.checks import check_parameter, usable_gradient
from lowbit.engine.engine import Engine
from lowbit.engine.modes.accumulator import Accumulator
from lowbit.engine.modes.base import Mode
from lowbit.engine.stepper import Stepper
from lowbit.engine.survey import QuantizedGradient, Survey
from lowbit.state.contents import Contents, Member
from lowbit.state.dtensors import local_gradient, placed_like
from lowbit.state.options import Precision


class QuantizeGradients(Mode):
    """
    Attributes:
        sums: of each parameter that has had a gradient since the last step.
    """

    name = "quantize_gradients"

    def __init__(self, engine: Engine, current: Callable[[], Contents]) -> None:
        self.sums: dict[torch.Tensor, Accumulator] = {}
        self._stepper = Stepper()
        super().__init__(engine, current)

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
        summed = contents.with_settings([x for x in contents.listed() if x.param in self.sums])
        gradients = {member.param: self._sum_for_step(contents, member) for member in summed}
        norm = self._stepper.step(contents, Survey.of(contents, None, gradients), self.watcher)
        self.zero_grad()
        return norm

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
            grad = total.dense().to(getattr(param, "grad_dtype", None) or param.dtype)
            grad = placed_like(grad, param, param.shape)
            param.grad = grad if param.grad is None else grad + param.grad
        super().remove()
