"""Find code of other libraries that needs `.grad` after backward, when a gradient mode frees it.

No library is imported or patched here. Each search returns the end of the sentence "this mode
cannot work with ...", which names the way out, or None if it finds nothing.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, TypeVar

import torch
from torch.nn.parallel import DistributedDataParallel

from lowbit.state.contents import Contents

T = TypeVar("T")


def with_data_parallelism(contents: Contents) -> str | None:
    """Look for a DDP or DeepSpeed wrapper. This searches all objects, so it is slow."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        for wrapper in instances(DistributedDataParallel):
            if _has_any_of(contents, wrapper.parameters()):
                return "DistributedDataParallel: it takes gradients before they are averaged"
    engine = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None)
    clients = (vars(x).get("client_optimizer") for x in instances(engine)) if engine else ()
    if any(client is contents.algorithm for client in clients):
        return "DeepSpeed: it takes gradients before they are averaged"
    return None


def with_running_loops(contents: Contents) -> str | None:
    """Look at each trainer or pipeline schedule that is running now. This suits every backward.

    It searches the stacks of all threads, because on a GPU autograd calls hooks on a thread of
    its own, while the trainer waits on another.
    """
    if sys.modules.keys().isdisjoint(_LOOP_MODULES):
        return None
    for frame in _frames_of_all_threads():
        if frame.f_code.co_name in _LOOP_METHODS:
            check = _LOOPS.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name))
            if check and (conflict := check(frame.f_locals["self"], contents)):
                return conflict
    return None


def instances(kind: type[T]) -> Iterator[T]:
    """All live objects of that class or a subclass."""
    kinds: list[Any] = [kind]
    for each in kinds:
        kinds += each.__subclasses__()
    return (x for x in gc.get_referrers(*kinds) if type(x) in kinds)


def _with_transformers(trainer: Any, contents: Contents) -> str | None:
    limit, params = trainer.args.max_grad_norm, _parameters_of([trainer.optimizer])
    if _misses_clipping(limit, contents) and _has_any_of(contents, params):
        return _lost_clipping(
            "Trainer's max_grad_norm", limit, "TrainingArguments(max_grad_norm=0)"
        )
    if trainer.args.gradient_accumulation_steps > 1 and any(
        hasattr(param, "_replicated_grad_hook_registered") for param in contents.params()
    ):
        return (
            "Trainer's gradient accumulation on parameters that were added after sharding: Trainer "
            "averages those over ranks only in the last micro-batch, and the earlier gradients "
            "are gone by then. Set gradient_accumulation_steps=1, or shard these parameters too"
        )
    return None


def _with_lightning(trainer: Any, contents: Contents) -> str | None:
    limit, params = trainer.gradient_clip_val, [*_parameters_of(trainer.optimizers)]
    if limit and trainer.gradient_clip_algorithm == "value" and _has_any_of(contents, params):
        return (
            "Lightning's clipping by value: it would find no gradients. Set "
            "gradient_clip_val=None; quantize_gradients can clip by norm, with max_grad_norm"
        )
    if _misses_clipping(limit, contents) and _has_any_of(contents, params):
        return _lost_clipping("Lightning's gradient_clip_val", limit, "gradient_clip_val=None")
    return None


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
_LOOPS: dict[tuple[str, str], Callable[[Any, Contents], str | None]] = {
    ("transformers.trainer", "train"): _with_transformers,
    ("transformers.trainer", "training_step"): _with_transformers,  # a subclass may replace train
    # Unlike `fit`, this is on the stack in the processes that Lightning spawns too.
    ("lightning.pytorch.trainer.trainer", "_fit_impl"): _with_lightning,
    ("pytorch_lightning.trainer.trainer", "_fit_impl"): _with_lightning,
    ("torch.distributed.pipelining.schedules", "step"): _with_pipelining,
}
_LOOP_MODULES = frozenset(module for module, _ in _LOOPS)
_LOOP_METHODS = frozenset(method for _, method in _LOOPS)


def _misses_clipping(limit: float | None, contents: Contents) -> bool:
    """Does a trainer with that limit clip, while the optimizer does not?"""
    clips = limit is not None and 0 < limit < float("inf")
    return clips and contents.defaults["max_grad_norm"] is None


def _lost_clipping(setting: str, limit: float, switched_off: str) -> str:
    return (
        f"{setting}={limit}: the trainer would find no gradients, and clip nothing. To clip, "
        f"give the lowbit optimizer max_grad_norm={limit} and use quantize_gradients. To train "
        f"without clipping, set {switched_off}"
    )


def _parameters_of(optimizers: Iterable[Any]) -> Iterator[torch.Tensor]:
    """A trainer's optimizer may be wrapped in any way, and is None until training has begun."""
    groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
    return (param for group in groups for param in group["params"])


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
