"""What the gradient modes share: hooks that take each gradient as backward completes it."""

from __future__ import annotations

import gc
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch._compile import _disable_dynamo
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from lowbit.optim.stepping import Listing

if TYPE_CHECKING:
    from lowbit.optim.base import Optimizer

T = TypeVar("T")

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
        listings: dict[torch.Tensor, list[Listing]] = {}
        for listing in optimizer._numbered():
            listings.setdefault(listing[2], []).append(listing)
        new = [p for p in listings if p.requires_grad and p.is_leaf and p not in self._hooks]
        if new:
            check_no_rival(optimizer)
            self._check_parameters(optimizer)
            self._checked = False
        for param in self._hooks.keys() - listings.keys():
            self._hooks.pop(param).remove()
        for param in new:
            self._hooks[param] = param.register_post_accumulate_grad_hook(self._hook)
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
            # Wrappers and scalers are often made after the optimizer, or first used later.
            if not self._checked or self._is_scaled():
                self._check_company(optimizer)
                self._checked = True
            self._take(optimizer, param)
            param.grad = None

    def _check_parameters(self, optimizer: Optimizer) -> None:  # noqa: B027
        """Raise RuntimeError if the mode cannot be right for these parameters."""

    def _check_company(self, optimizer: Optimizer) -> None:
        """Neither leaves a mark on a parameter or a gradient, so look for the objects."""
        if self._conflict(optimizer):
            gc.collect()  # it may be garbage
            if conflict := self._conflict(optimizer):
                raise RuntimeError(f"{self.name} cannot work with {conflict}")

    def _conflict(self, optimizer: Optimizer) -> str | None:
        ours = {param for _, _, param in optimizer._numbered()}
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            for wrapper in _instances(DistributedDataParallel):
                if not ours.isdisjoint(wrapper.parameters()):
                    return "DistributedDataParallel: it takes gradients before they are averaged"
        engine = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None)
        if engine and any(vars(x).get("client_optimizer") is optimizer for x in _instances(engine)):
            return "DeepSpeed: it takes gradients before they are averaged"
        self._scalers = weakref.WeakSet(_instances(torch.amp.GradScaler))
        if self._is_scaled():
            return (
                "a GradScaler, and one is in use in this process: it takes gradients before they "
                "are unscaled. Train in bf16 without one, or delete one that is left over"
            )
        return None

    def _is_scaled(self) -> bool:
        return any(s.is_enabled() and s._scale is not None for s in self._scalers)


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


def _instances(kind: type[T]) -> Iterator[T]:
    kinds: list[Any] = [kind]
    for each in kinds:
        kinds += each.__subclasses__()
    return (x for x in gc.get_referrers(*kinds) if type(x) in kinds)
