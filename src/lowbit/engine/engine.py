"""All that an optimizer keeps between steps, beside its groups and its state."""

from collections.abc import Mapping
from typing import Any, Protocol

import torch

from lowbit.engine.grad_scaler import Verdict
from lowbit.engine.program import Watcher
from lowbit.engine.stepper import Stepper
from lowbit.engine.survey import Survey
from lowbit.engine.watches import EpsWatch, ReplayWatch
from lowbit.state.contents import Contents


class GradientMode(Protocol):
    """What an optimizer needs of a gradient mode: see `modes.base.Mode`."""

    @property
    def name(self) -> str: ...
    def step(self, contents: Contents) -> torch.Tensor | None: ...
    def zero_grad(self) -> None: ...
    def attach(self, contents: Contents, takes_over: bool = False) -> None: ...
    def remove(self) -> None: ...


class Engine:
    """None of this is saved, and a copy of the optimizer starts with a new one.

    Attributes:
        mode: the gradient mode that the optimizer is in.
        gradients_option: the value of the option `gradients` that started it, if one did.
        watcher: a `Monitor`'s, which sees every update.
        dense_params: the parameters inside `dense_state`.
    """

    def __init__(self) -> None:
        self.mode: GradientMode | None = None
        self.gradients_option: str | None = None
        self.watcher: Watcher | None = None
        self.dense_params: set[torch.Tensor] = set()
        self._stepper = Stepper()
        self._eps_watch, self._replay_watch = EpsWatch(), ReplayWatch()

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, ()

    @property
    def can_skip_on_device(self) -> bool:
        return self._stepper.can_skip_on_device and not self.mode and not self.watcher

    def settle(self, state: Mapping[Any, Any]) -> None:
        """Call this before the state is used: see `grad_scaler.UnsettledStep`."""
        self._stepper.settle(state)

    def step(self, contents: Contents, verdict: Verdict | None) -> torch.Tensor | None:
        """Returns the gradients' norm, if they were clipped."""
        if self.mode:
            contents.algorithm.complete_groups()
            self._eps_watch.check(contents)
            return self.mode.step(contents)
        if verdict:
            return verdict.unscaled_step(contents, self._step_from_grad)
        return self._step_from_grad(contents, None)

    def _step_from_grad(self, contents: Contents, skip: torch.Tensor | None) -> torch.Tensor | None:
        survey = Survey.of(contents)
        self._eps_watch.check(contents)
        return self._stepper.step(contents, survey, self.watcher, skip)

    def note_loaded_state(self, contents: Contents) -> None:
        """Call this after a state dict has been loaded."""
        self._eps_watch.restart(contents)
        self._replay_watch.check(contents)

    def note_unpickled_state(self, contents: Contents) -> None:
        self._eps_watch.restart(contents)
