"""`step_in_backward`: each parameter steps as soon as its gradient is complete."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from lowbit.backends.tensors import overlapping
from lowbit.engine.engine import Engine
from lowbit.engine.modes.base import Mode, with_limit
from lowbit.engine.modes.trainers import Trainer
from lowbit.engine.rule import TotalsRule
from lowbit.engine.stepper import Stepper
from lowbit.engine.survey import Survey
from lowbit.formats.weights import WEIGHT
from lowbit.state.contents import Contents
from lowbit.state.weight import tensors_of


class StepInBackward(Mode):
    name = "step_in_backward"
    how_to_clip = (
        "The weights have stepped already. Remove the call, or to clip, give the lowbit optimizer "
        "gradients='quantized' and max_grad_norm"
    )

    def __init__(self, engine: Engine, current: Callable[[], Contents]) -> None:
        #: Each parameter has a program of its own, by its number. None is for those left over.
        self._steppers: dict[int | None, Stepper] = defaultdict(Stepper)
        self._stepped: set[torch.Tensor] = set()
        self._settings: list[dict[str, Any]] = []  # of each group, when this backward began
        self._norms: list[torch.Tensor] = []  # of the gradients, for a trainer that logs theirs
        _refuse_clipping(current())
        super().__init__(engine, current)

    def take(self, contents: Contents, param: torch.Tensor) -> None:
        _refuse_clipping(contents)
        self._refuse_second_gradient(contents, param)
        if not self._stepped:
            self.attach(contents)
            self._settings = _settings(contents)
        if listed := self.listings.get(param):
            stepper = self._steppers[listed[0].number]
            # An infinite limit clips nothing, and gives the norm.
            limit = math.inf if self.trainer and self.trainer.logs_norm else None
            survey = Survey.of(contents, listed)
            norm = stepper.step(with_limit(contents, limit), survey, self.watcher)
            self._norms += [] if norm is None else [norm]
        self._stepped.add(param)

    def step(self, contents: Contents) -> None:
        _refuse_clipping(contents)
        unseen = self.begin_step(contents)
        for param in unseen:
            self._refuse_second_gradient(contents, param)
        used, self._stepped, self._settings = self._settings, set(), []
        self.trainer, self._norms = None, []
        for before, now in zip(used, _settings(contents), strict=False):
            if changed := [key for key in before if before[key] != now[key]]:
                raise RuntimeError(
                    f"{changed[0]!r} changed after backward, in which step_in_backward had "
                    "already stepped with the old value; set it before backward"
                )
        self._steppers[None].step(contents, Survey.of(contents), self.watcher)
        for param in unseen:
            param.grad = None

    def zero_grad(self) -> None:
        """A step that has been taken cannot be called off."""

    def gradient_norm(self, contents: Contents) -> torch.Tensor | None:
        norms = [norm.to(self._norms[0]) for norm in self._norms]
        return torch.stack(norms).square().sum().sqrt() if norms else None

    def conflict_with(self, trainer: Trainer) -> str | None:
        if trainer.limit is None:
            return None
        return (
            f"{trainer.setting}={trainer.limit}: the norm is known only after backward. To clip, "
            f"use quantize_gradients or gradients='quantized'. To train without clipping, set "
            f"{trainer.switched_off}"
        )

    def _refuse_second_gradient(self, contents: Contents, param: torch.Tensor) -> None:
        if param in self._stepped:
            self.check_for_wrappers_and_scalers(contents)
            raise RuntimeError(
                f"{contents.describe(self.listings[param][0].number)} has a second gradient "
                "before step(), and step_in_backward has stepped with the first. To accumulate "
                "gradients use quantize_gradients, and checkpoint with use_reentrant=False"
            )

    def check_parameters(self, contents: Contents) -> None:
        if any(isinstance(contents.algorithm.rule(x), TotalsRule) for x in contents.groups):
            raise RuntimeError(
                f"step_in_backward cannot work with {contents.name}, which needs sums over all "
                "gradients before any weight moves. quantize_gradients can"
            )
        numbers = {tensors_of(param)[WEIGHT]: number for param, number, _ in contents.listed()}
        dense = (p for p in numbers if p.layout is torch.strided and p.is_contiguous())
        weights = [p for p in dense if p.data_ptr()]
        if tied := overlapping(weights):
            which = contents.describe(numbers[weights[tied[-1]]])
            raise RuntimeError(
                f"{which} shares memory with another, which would change it while backward "
                "needs it; tie weights by using one Parameter"
            )


def _refuse_clipping(contents: Contents) -> None:
    if contents.defaults["max_grad_norm"] is not None:
        raise RuntimeError(
            "step_in_backward cannot work with max_grad_norm: the norm is known only after "
            "backward. quantize_gradients can"
        )


def _settings(contents: Contents) -> list[dict[str, Any]]:
    def comparable(value: Any) -> Any:
        if isinstance(value, torch.Tensor):  # reading one on a device would wait for it
            return value.tolist() if value.is_cpu else (id(value), value._version)
        return list(map(comparable, value)) if isinstance(value, list | tuple) else value

    keys = (*contents.defaults, "betas")  # Muon has those only in its groups for AdamW
    return [{key: comparable(group.get(key)) for key in keys} for group in contents.groups]
