"""What the gradient modes share: hooks that take each gradient as backward completes it."""

from __future__ import annotations

import gc
import threading
import weakref
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar

import torch
from torch._compile import _disable_dynamo
from torch.utils.hooks import RemovableHandle

from lowbit.engine.modes import conflicts
from lowbit.engine.modes.hooks import register_last_hook
from lowbit.engine.stepping import Listing
from lowbit.state.dtensors import wait_for_offloaded_gradient

if TYPE_CHECKING:
    from lowbit.optim.base import Optimizer

_CUDA_GRAPH = (
    "a backward pass in a CUDA graph: a replay runs no hooks, so no gradient would reach the "
    "optimizer. Remove the mode's handle and then capture, or run backward outside the graph"
)

_live: weakref.WeakSet[Mode] = weakref.WeakSet()


class Mode(ABC):
    """It lasts until `remove`, or until its optimizer is freed."""

    name: ClassVar[str]

    def __init__(self, optimizer: Optimizer) -> None:
        if optimizer._mode:
            raise RuntimeError(
                f"this optimizer is in {optimizer._mode.name} already; remove that handle first"
            )
        self._optimizer = weakref.ref(optimizer)
        self._hooks: dict[torch.Tensor, RemovableHandle] = {}
        self._listings: dict[torch.Tensor, list[Listing]] = {}
        self._lock = threading.RLock()  # each device's backward has a thread of its own
        self._checked = False
        self._checked_backward_id = -1
        self._has_new_gradients = False  # has a hook taken one since the last step?
        self._began_with_gradients = any(p.grad is not None for _, _, p in optimizer._numbered())
        self._scalers: weakref.WeakSet[torch.amp.GradScaler] = weakref.WeakSet()
        self._check_company(optimizer)
        self.attach(optimizer)
        self._finalizer = weakref.finalize(optimizer, self._detach)
        optimizer._mode = self
        _live.add(self)

    @abstractmethod
    def _take(self, optimizer: Optimizer, param: torch.Tensor) -> None:
        """Use the parameter's gradient, which is then freed."""

    @abstractmethod
    def step(self, optimizer: Optimizer) -> None:
        """What `optimizer.step()` does in this mode."""

    @abstractmethod
    def zero_grad(self) -> None:
        """What `optimizer.zero_grad()` does, beside clearing `.grad`."""

    def attach(self, optimizer: Optimizer) -> None:
        """Follow the optimizer's parameters, which may have been added, swapped or unfrozen."""
        optimizer._complete_groups()
        listings: dict[torch.Tensor, list[Listing]] = {}
        for listing in optimizer._numbered():
            listings.setdefault(listing[2], []).append(listing)
        new = [p for p in listings if p.requires_grad and p.is_leaf and p not in self._hooks]
        if new:
            check_no_rival(optimizer)
            self._check_parameters(optimizer)
            self._refuse(conflicts.with_running_loops(optimizer))
            self._checked = False
        for param in self._hooks.keys() - listings.keys():
            self._hooks.pop(param).remove()
        for param in new:
            self._hooks[param] = register_last_hook(param, self._hook)
        self._listings = listings

    def remove(self) -> None:
        if (optimizer := self._optimizer()) and optimizer._mode is self:
            optimizer._mode = None
        self._finalizer()

    def _detach(self) -> None:
        for hook in self._hooks.values():
            hook.remove()
        self._hooks, self._listings = {}, {}
        self.zero_grad()
        _live.discard(self)

    @_disable_dynamo
    def _hook(self, param: torch.Tensor) -> None:
        if (optimizer := self._optimizer()) is None or param.grad is None:
            return
        with self._lock, torch.no_grad():
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                self._refuse(_CUDA_GRAPH)
            # Wrappers and scalers are often made after the optimizer, or first used later.
            if not self._checked or self._is_scaled():
                self._check_company(optimizer)
                self._checked = True
            # This is -1 outside autograd, where pipelining has FSDP2 call the hooks.
            backward_id = torch._C._current_graph_task_id()
            if backward_id != self._checked_backward_id or backward_id == -1:
                self._refuse(conflicts.with_running_loops(optimizer))
                self._checked_backward_id = backward_id
            wait_for_offloaded_gradient(param)
            self._take(optimizer, param)
            param.grad = None
            self._has_new_gradients = True

    def _check_parameters(self, optimizer: Optimizer) -> None:  # noqa: B027
        """Raise RuntimeError if the mode cannot be right for these parameters."""

    def _check_company(self, optimizer: Optimizer) -> None:
        """Neither leaves a mark on a parameter or a gradient, so look for the objects."""
        if self._conflict(optimizer):
            gc.collect()  # it may be garbage
            self._refuse(self._conflict(optimizer))

    def _conflict(self, optimizer: Optimizer) -> str | None:
        if conflict := conflicts.with_data_parallelism(optimizer):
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

    def _check_for_earlier_graph(self, has_unseen_gradients: bool) -> None:
        """Call this at each step, to notice a CUDA graph that was captured before the mode began.

        Its replays write to the `.grad` tensors of that time. Once the mode has freed those,
        no gradient arrives at all.
        """
        has_gradients = self._has_new_gradients or has_unseen_gradients
        self._has_new_gradients = False
        if self._began_with_gradients and not has_gradients:
            if any(conflicts.instances(torch.cuda.CUDAGraph)):
                self._refuse(_CUDA_GRAPH)
            self._began_with_gradients = False  # the search is slow, and once is enough

    def _refuse(self, conflict: str | None) -> None:
        if conflict:
            raise RuntimeError(f"{self.name} cannot work with {conflict}")


def check_no_rival(optimizer: Optimizer) -> None:
    """Another optimizer's mode would take this one's gradients, and leave it nothing to do."""

    def rival() -> Mode | None:
        others = (mode for mode in _live if mode is not optimizer._mode)
        return next(
            (m for m in others if any(x[2] in m._hooks for x in optimizer._numbered())), None
        )

    if _live and rival():
        gc.collect()
        if mode := rival():
            raise RuntimeError(
                f"another optimizer's {mode.name} takes these parameters' gradients; "
                "remove its handle first"
            )
