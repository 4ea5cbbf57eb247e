"""What the gradient modes share: hooks that take each gradient as backward completes it."""

from __future__ import annotations

import gc
import math
import threading
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import torch
from torch.utils.hooks import RemovableHandle

from lowbit.engine.engine import Engine
from lowbit.engine.modes import clipping_calls, conflicts
from lowbit.engine.modes.hooks import register_last_hook
from lowbit.engine.modes.trainers import Trainer
from lowbit.engine.program import Watcher
from lowbit.engine.uncompiled import uncompiled
from lowbit.state.contents import Contents, Member
from lowbit.state.dtensors import wait_for_offloaded_gradient

_CUDA_GRAPH = (
    "a backward pass in a CUDA graph: a replay runs no hooks, so no gradient would reach the "
    "optimizer. Remove the mode's handle and then capture, or run backward outside the graph"
)

_live: weakref.WeakSet[Mode] = weakref.WeakSet()


class Mode(ABC):
    """It lasts until `remove`, until its optimizer is freed, or until another mode takes over.

    Args:
        engine: the optimizer's.
        current: the optimizer's method that gives its contents.

    Attributes:
        listings: where the optimizer lists each parameter, which is usually in one place.
        hooks: the handle of each parameter's hook.
        trainer: the one that ran the last backward pass, until the step.
    """

    name: ClassVar[str]
    how_to_clip: ClassVar[str]

    def __init__(self, engine: Engine, current: Callable[[], Contents]) -> None:
        if engine.mode:
            remedy = "remove that handle first"
            if engine.gradients_option:
                remedy = f"it was given gradients={engine.gradients_option!r}, so leave one out"
            raise RuntimeError(f"this optimizer is in {engine.mode.name} already; {remedy}")
        # The parameters' hooks keep the mode alive, and must not keep the optimizer alive too.
        self._engine, self._current = weakref.ref(engine), weakref.WeakMethod(current)
        self.hooks: dict[torch.Tensor, RemovableHandle] = {}
        self.listings: dict[torch.Tensor, list[Member]] = {}
        self.trainer: Trainer | None = None
        self._lock = threading.RLock()  # each device's backward has a thread of its own
        self._has_searched_objects = False
        self._checked_backward_id = -1
        self._has_new_gradients = False  # has a hook taken one since the last step?
        contents = current()
        self._began_with_gradients = any(param.grad is not None for param in contents.params())
        self._scalers: weakref.WeakSet[torch.amp.GradScaler] = weakref.WeakSet()
        self.check_for_wrappers_and_scalers(contents)
        self.attach(contents, takes_over=True)
        self._finalizer = weakref.finalize(engine, self._detach)
        engine.mode = self
        _live.add(self)
        clipping_calls.listen(_warn_of_lost_clipping)

    @abstractmethod
    def take(self, contents: Contents, param: torch.Tensor) -> None:
        """Use the parameter's gradient, which is then freed."""

    @abstractmethod
    def step(self, contents: Contents) -> torch.Tensor | None:
        """What `optimizer.step()` does in this mode. Returns the norm, if it has clipped."""

    @abstractmethod
    def zero_grad(self) -> None:
        """What `optimizer.zero_grad()` does, beside clearing `.grad`."""

    @abstractmethod
    def gradient_norm(self, contents: Contents) -> torch.Tensor | None:
        """That of the gradients that it has taken since the last step, for a trainer's log."""

    def conflict_with(self, trainer: Trainer) -> str | None:
        """What this mode cannot do for it, as the searches in `conflicts` word it."""
        return None

    def check_parameters(self, contents: Contents) -> None:  # noqa: B027
        """Raise RuntimeError if the mode cannot be right for these parameters."""

    @property
    def watcher(self) -> Watcher | None:
        engine = self._engine()
        return engine.watcher if engine else None

    def attach(self, contents: Contents, takes_over: bool = False) -> None:
        """Follow the optimizer's parameters, which may have been added, swapped or unfrozen.

        With `takes_over`, any other mode that trains some of them ends. Otherwise one is an error.
        """
        listings: dict[torch.Tensor, list[Member]] = {}
        for member in contents.listed():
            listings.setdefault(member.param, []).append(member)
        new = [p for p in listings if p.requires_grad and p.is_leaf and p not in self.hooks]
        if new:
            if not takes_over:
                check_no_rival(contents, self)
            self.check_parameters(contents)
            self._meet_running_loops(contents)
            self._has_searched_objects = False
        for other in [mode for mode in _live if mode is not self] if takes_over else ():
            shared = other.listings.keys() & listings.keys()
            if any(param.requires_grad or param in other.hooks for param in shared):
                other.remove()
        for param in self.hooks.keys() - listings.keys():
            self.hooks.pop(param).remove()
        for param in new:
            self.hooks[param] = register_last_hook(param, self._hook)
        self.listings = listings

    def begin_step(self, contents: Contents) -> list[torch.Tensor]:
        """Call this first in each step. It returns the parameters whose gradient no hook has seen.

        It also notices a CUDA graph that was captured before the mode began. Its replays write
        to the `.grad` tensors of that time, and once the mode has freed those, nothing arrives.
        """
        self.attach(contents)
        unseen = [param for param in self.listings if param.grad is not None]
        has_gradients, self._has_new_gradients = self._has_new_gradients or bool(unseen), False
        if self._began_with_gradients and not has_gradients:
            if any(conflicts.instances(torch.cuda.CUDAGraph)):
                self._refuse(_CUDA_GRAPH)
            self._began_with_gradients = False  # the search is slow, and once is enough
        return unseen

    def remove(self) -> None:
        """If the option `gradients` asks for a mode, the optimizer's next step starts it again."""
        if (engine := self._engine()) and engine.mode is self:
            engine.mode = engine.gradients_option = None
        self._finalizer()

    def _detach(self) -> None:
        for hook in self.hooks.values():
            hook.remove()
        self.hooks, self.listings = {}, {}
        self.zero_grad()
        _live.discard(self)

    @uncompiled
    def _hook(self, param: torch.Tensor) -> None:
        if (current := self._current()) is None or param.grad is None:
            return
        with self._lock, torch.no_grad():
            contents = current()
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                self._refuse(_CUDA_GRAPH)
            # Wrappers and scalers are often made after the optimizer, or first used later.
            if not self._has_searched_objects or self._is_scaled():
                self.check_for_wrappers_and_scalers(contents)
                self._has_searched_objects = True
            # This is -1 outside autograd, where pipelining has FSDP2 call the hooks.
            backward_id = torch._C._current_graph_task_id()
            if backward_id != self._checked_backward_id or backward_id == -1:
                self._meet_running_loops(contents)
                self._checked_backward_id = backward_id
            wait_for_offloaded_gradient(param)
            self.take(contents, param)
            param.grad = None
            self._has_new_gradients = True

    def holds_unclipped_gradients(self, params: list[torch.Tensor]) -> bool:
        """Whether it has taken gradients of these parameters that its step will not clip."""
        if (current := self._current()) is None or not self._has_new_gradients:
            return False
        if self.hooks.keys().isdisjoint(params) or (self.trainer and self.trainer.limit):
            return False
        return current().defaults["max_grad_norm"] in (None, math.inf)

    def _meet_running_loops(self, contents: Contents) -> None:
        self._refuse(conflicts.with_running_schedules(contents))
        self.trainer = trainer = conflicts.running_trainer(contents)
        if trainer:
            self._refuse(trainer.conflict(contents) or self.conflict_with(trainer))
            trainer.provide_norm(self._norm_for_trainer)

    def _norm_for_trainer(self) -> torch.Tensor | None:
        if (current := self._current()) is None:
            return None
        with self._lock, torch.no_grad():
            return self.gradient_norm(current())

    def check_for_wrappers_and_scalers(self, contents: Contents) -> None:
        """Neither leaves a mark on a parameter or a gradient, so look for the objects."""
        if self._conflict(contents):
            gc.collect()  # it may be garbage
            self._refuse(self._conflict(contents))

    def _conflict(self, contents: Contents) -> str | None:
        if conflict := conflicts.with_data_parallelism(contents):
            return conflict
        self._scalers = weakref.WeakSet(conflicts.instances(torch.amp.GradScaler))
        if self._is_scaled():
            return (
                "a GradScaler, and one is in use in this process: it takes gradients before they "
                "are unscaled. Train in bf16 without one, or delete one that is left over"
            )
        return None

    def _is_scaled(self) -> bool:
        return any(s.is_enabled() and s._scale is not None for s in self._scalers)

    def _refuse(self, conflict: str | None) -> None:
        if conflict:
            raise RuntimeError(f"{self.name} cannot work with {conflict}")


def with_limit(contents: Contents, limit: float | None) -> Contents:
    """As if the optimizer had that `max_grad_norm`, unless it has one of its own."""
    if limit is None or contents.defaults["max_grad_norm"] is not None:
        return contents
    return contents._replace(defaults=contents.defaults | {"max_grad_norm": limit})


def _warn_of_lost_clipping(params: list[torch.Tensor], limit: float, stacklevel: int) -> None:
    for mode in _live:
        if mode.holds_unclipped_gradients(params) and limit < math.inf:
            warnings.warn(
                f"this call clips nothing, because {mode.name} has taken the gradients out of "
                f".grad. {mode.how_to_clip}",
                stacklevel=stacklevel,
            )


def check_no_rival(contents: Contents, own: object) -> None:
    """A mode other than its `own` would take this optimizer's gradients, and leave it none."""

    def rival() -> Mode | None:
        others = (mode for mode in _live if mode is not own)
        return next((x for x in others if not x.hooks.keys().isdisjoint(contents.params())), None)

    if _live and rival():
        gc.collect()
        if mode := rival():
            raise RuntimeError(
                f"another optimizer's {mode.name} takes these parameters' gradients, so this one "
                "has none to step with. Delete that optimizer or remove its handle, or take over "
                f"from it before backward, with lowbit.{mode.name}(this_optimizer)"
            )
