"""What the gradient modes share: hooks that take each gradient as backward completes it."""

from __future__ import annotations

import gc
import threading
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from lowbit.engine.engine import Engine
from lowbit.engine.params_to_step import Factor
from lowbit.engine.phases import Results
from lowbit.engine.uncompiled import uncompiled
from lowbit.gradients.gradient_tensor import holder_of
from lowbit.gradients.last_hook import register_last_hook
from lowbit.sharding.dtensors import wait_for_offloaded_gradient
from lowbit.state.optimizer_view import ListedParam, OptimizerView

_CUDA_GRAPH = (
    "cannot work with a backward pass in a CUDA graph: a replay runs no hooks, so no gradient "
    "would reach the optimizer. Remove the mode's handle and then capture, or run backward outside "
    "the graph"
)

#: The modes that are in force, each under its optimizer's engine.
modes: weakref.WeakKeyDictionary[Engine, Mode] = weakref.WeakKeyDictionary()
mode_of = modes.get


class Mode(ABC):
    """A gradient mode. It lasts until `remove`, until its optimizer is freed, or until a takeover.

    Args:
        engine: the optimizer's.
        current_view: the optimizer's method of that name.

    Attributes:
        option: the value of the option `gradients` that asks for it, if that does.
        listings: where the optimizer lists each parameter, which is usually in one place.
        hooks: the handle of each parameter's hook.
    """

    name: ClassVar[str]

    def __init__(self, engine: Engine, current_view: Callable[[], OptimizerView]) -> None:
        if other := mode_of(engine):
            remedy = "remove that handle first"
            if other.option:
                remedy = f"it was given gradients={other.option!r}, so leave one out"
            raise RuntimeError(f"this optimizer is in {other.name} already; {remedy}")
        # The parameters' hooks keep the mode alive, and must not keep the optimizer alive too.
        self._engine, self._current_view = weakref.ref(engine), weakref.WeakMethod(current_view)
        self.option: str | None = None
        self.hooks: dict[Tensor, RemovableHandle] = {}
        self.listings: dict[Tensor, list[ListedParam]] = {}
        self._lock = threading.RLock()  # each device's backward has a thread of its own
        self._has_new_gradients = False  # has a hook run since the last step?
        view = current_view()
        self._began_with_gradients = any(param.grad is not None for param in view.params())
        self.attach(view, takes_over=True)
        self._finalizer = weakref.finalize(engine, self._detach)
        modes[engine] = self

    @abstractmethod
    def take(self, engine: Engine, view: OptimizerView, param: Tensor) -> None:
        """Use the parameter's gradient, and put a `GradientTensor` in its place."""

    @abstractmethod
    def step(self, engine: Engine, view: OptimizerView, factor: Factor | None) -> Results:
        """What `optimizer.step()` does in this mode. The factor multiplies every gradient."""

    def release(self, param: Tensor) -> None:
        """Leave nothing of the mode's in `.grad`, since the parameter is no longer in it."""
        if holder_of(param.grad):
            param.grad = None

    def check_parameters(self, view: OptimizerView) -> None:  # noqa: B027
        """Raise RuntimeError if the mode cannot be right for these parameters."""

    def attach(self, view: OptimizerView, takes_over: bool = False) -> None:
        """Follow the optimizer's parameters, which may have been added, removed or unfrozen.

        With `takes_over`, any other mode that trains some of them ends. Otherwise one is an error.
        """
        listings: dict[Tensor, list[ListedParam]] = {}
        for listed in view.listed():
            listings.setdefault(listed.param, []).append(listed)
        new = [p for p in listings if p.requires_grad and p.is_leaf and p not in self.hooks]
        if new:
            if not takes_over:
                check_no_rival(view, self)
            self.check_parameters(view)
        for other in [mode for mode in modes.values() if mode is not self] if takes_over else ():
            shared = other.listings.keys() & listings.keys()
            if any(param.requires_grad or param in other.hooks for param in shared):
                other.remove()
        for param in self.hooks.keys() - listings.keys():
            self.hooks.pop(param).remove()
            self.release(param)
        for param in new:
            self.hooks[param] = register_last_hook(param, self._hook)
        self.listings = listings

    def begin_step(self, view: OptimizerView) -> None:
        """Call this first in each step.

        It also notices a CUDA graph that was captured before the mode began. Its replays write
        to the `.grad` tensors of that time, and once the mode has freed those, nothing arrives.
        """
        self.attach(view)
        has_gradients, self._has_new_gradients = self._has_new_gradients, False
        if self._began_with_gradients and not has_gradients and torch.cuda.is_initialized():
            self._began_with_gradients = any(param.grad is not None for param in self.listings)
            if not self._began_with_gradients:
                warnings.warn(f"step() has no gradients. {self.name} {_CUDA_GRAPH}", stacklevel=1)

    def remove(self) -> None:
        """If the option `gradients` asks for a mode, the optimizer's next step starts it again."""
        if (engine := self._engine()) and mode_of(engine) is self:
            del modes[engine]
        for param in self.hooks:
            self.release(param)
        self._finalizer()

    def _detach(self) -> None:
        for param, hook in self.hooks.items():
            hook.remove()
            Mode.release(self, param)  # what waits for an optimizer that is gone goes with it
        self.hooks, self.listings = {}, {}

    @uncompiled
    def _hook(self, param: Tensor) -> None:
        engine, current_view = self._engine(), self._current_view()
        if engine is None or current_view is None or param.grad is None:
            return
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"{self.name} {_CUDA_GRAPH}")
        with self._lock, torch.no_grad():
            view = current_view()
            if not self._has_new_gradients:  # the groups may have changed since the last step
                self.attach(view)
            if param in self.listings:
                wait_for_offloaded_gradient(param)
                self.take(engine, view, param)
                self._has_new_gradients = True


def check_no_rival(view: OptimizerView, own: Mode | None) -> None:
    """A mode other than its `own` would take this optimizer's gradients."""

    def rival() -> Mode | None:
        others = (mode for mode in list(modes.values()) if mode is not own)
        return next((x for x in others if not x.hooks.keys().isdisjoint(view.params())), None)

    if rival():
        gc.collect()  # its optimizer may be garbage
        if mode := rival():
            raise RuntimeError(
                f"another optimizer's {mode.name} takes these parameters' gradients, so this one "
                "has none to step with. Delete that optimizer or remove its handle, or take over "
                f"from it before backward, with lowbit.{mode.name}(this_optimizer)"
            )
