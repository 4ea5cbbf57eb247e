"""Find code of other libraries that needs `.grad` after backward, when a gradient mode frees it.

No library is imported or patched here. Each search for a conflict returns the end of the sentence
"this mode cannot work with ...", which names the way out, or None if it finds nothing.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any, TypeVar

import torch
from torch.nn.parallel import DistributedDataParallel

from lowbit.engine.modes.trainers import HuggingFace, Lightning, Trainer
from lowbit.state.contents import Contents

T = TypeVar("T")


def with_data_parallelism(contents: Contents) -> str | None:
    """Look for a DDP or DeepSpeed wrapper. This searches all objects, so it is slow."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        for wrapper in instances(DistributedDataParallel):
            if _has_any_of(contents, wrapper.parameters()):
                return (
                    "DistributedDataParallel: it takes gradients before they are averaged. Use "
                    "FSDP2, or train without the mode"
                )
    engine = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None)
    clients = (vars(x).get("client_optimizer") for x in instances(engine)) if engine else ()
    if any(client is contents.algorithm for client in clients):
        return (
            "DeepSpeed: it takes gradients before they are averaged. Use FSDP2, or train without "
            "the mode"
        )
    return None


def running_trainer(contents: Contents) -> Trainer | None:
    """The trainer that is training these parameters now, if there is one."""
    found = (find(owner, contents) for find, owner in _running(_TRAINERS))
    return next(filter(None, found), None)


def with_running_schedules(contents: Contents) -> str | None:
    """Look at each pipeline schedule that is running now."""
    found = (check(owner, contents) for check, owner in _running(_SCHEDULES))
    return next(filter(None, found), None)


def _running(table: Mapping[tuple[str, str], T]) -> Iterator[tuple[T, Any]]:
    """For each of these methods that is running, its entry and its object.

    It searches the stacks of all threads, because on a GPU autograd calls hooks on a thread of
    its own, while the trainer waits on another.
    """
    if any(module in sys.modules for module, _ in table):
        for frame in _frames_of_all_threads():
            if entry := table.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name)):
                yield entry, frame.f_locals["self"]


def instances(kind: type[T]) -> Iterator[T]:
    """All live objects of that class or a subclass."""
    kinds: list[Any] = [kind]
    for each in kinds:
        kinds += each.__subclasses__()
    return (x for x in gc.get_referrers(*kinds) if type(x) in kinds)


def _with_pipelining(schedule: Any, contents: Contents) -> str | None:
    # Old versions of torch have no `scale_grads`, and never scale.
    if not getattr(schedule, "scale_grads", False) or schedule._n_microbatches == 1:
        return None
    stages = getattr(schedule, "_stages", None) or [schedule._stage]
    if _has_any_of(contents, (param for stage in stages for param in stage.submod.parameters())):
        return (
            "a pipeline schedule that scales gradients: it divides only .grad by the number of "
            "micro-batches, and this mode has taken the gradients by then. Give the schedule "
            "scale_grads=False, and divide the loss by that number instead"
        )
    return None


#: By module and name, the methods that are on the stack while a loop runs backward.
_TRAINERS: dict[tuple[str, str], Callable[[Any, Contents], Trainer | None]] = {
    ("transformers.trainer", "train"): HuggingFace.of,
    ("transformers.trainer", "training_step"): HuggingFace.of,  # a subclass may replace train
    # Unlike `fit`, this is on the stack in the processes that Lightning spawns too.
    ("lightning.pytorch.trainer.trainer", "_fit_impl"): Lightning.of,
    ("pytorch_lightning.trainer.trainer", "_fit_impl"): Lightning.of,
}
_SCHEDULES = {("torch.distributed.pipelining.schedules", "step"): _with_pipelining}


def _has_any_of(contents: Contents, params: Iterable[torch.Tensor]) -> bool:
    return not set(contents.params()).isdisjoint(params)


def _frames_of_all_threads() -> Iterator[FrameType]:
    frame: FrameType | None
    for frame in _innermost_frames():
        while frame:
            yield frame
            frame = frame.f_back


def _innermost_frames() -> Iterable[FrameType]:
    # Some releases of CPython deadlock if a garbage collection starts inside this call.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames().values()
    finally:
        if was_enabled:
            gc.enable()
