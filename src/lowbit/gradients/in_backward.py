"""`step_in_backward`: each parameter steps as soon as its gradient is complete."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from lowbit.backends.signals import signals_held_back
from lowbit.backends.tensors import overlapping
from lowbit.engine.engine import Engine
from lowbit.engine.params_to_step import Factor, ParamsToStep
from lowbit.engine.phases import Results
from lowbit.engine.rule import TotalsRule
from lowbit.engine.uncompiled import uncompiled
from lowbit.formats.weights import WEIGHT
from lowbit.gradients.gradient_tensor import gradient_for, holder_of
from lowbit.gradients.mode import Mode
from lowbit.gradients.spent import USE_SUMS, LateUses, SpentGradient
from lowbit.sharding.dtensors import has_ranks
from lowbit.state.optimizer_view import OptimizerView
from lowbit.state.torch_private import (
    at_end_of_backward,
    backward_id,
    can_queue_callbacks,
    is_in_backward,
)
from lowbit.state.weight import tensors_of

_LONGEST_WAITING = 1 << 14  # elements


class StepInBackward(Mode):
    """The hook steps a parameter, and leaves a `SpentGradient` in `.grad` until `step()`.

    On a CPU, short vectors such as biases wait for the end of the backward pass, and step together.
    Their gradients take next to no memory, and a step for each would be nearly all Python.
    """

    name = "step_in_backward"

    def __init__(self, engine: Engine, current_view: Callable[[], OptimizerView]) -> None:
        self._spent: dict[Tensor, SpentGradient] = {}  # since the last `step()`
        self._late_uses = LateUses()
        self._hyperparameters: list[dict[str, Any]] = []  # of each group, when this backward began
        self._waiting: list[Tensor] = []
        self._waiting_in = -1  # the id of their backward pass
        _refuse_own_limit(current_view())
        super().__init__(engine, current_view)

    def take(self, engine: Engine, view: OptimizerView, param: Tensor) -> None:
        _refuse_own_limit(view)
        if param in self._spent:
            self._refuse_second_gradient(view, param)
        if not _can_wait(param):
            self._spend(engine, view, [param])
            return
        if self._waiting_in != backward_id():
            self._waiting_in, self._waiting = backward_id(), []
            at_end_of_backward(partial(self._spend_waiting, engine, view, self._waiting))
        self._waiting.append(param)

    @uncompiled
    def _spend_waiting(self, engine: Engine, view: OptimizerView, params: list[Tensor]) -> None:
        """A nested backward pass may have stepped some of them, or the mode may have ended."""
        with self._lock, torch.no_grad():
            left = [x for x in dict.fromkeys(params) if x in self.listings and x not in self._spent]
            if left:
                self._spend(engine, view, left)

    def _spend(self, engine: Engine, view: OptimizerView, params: list[Tensor]) -> None:
        if not self._spent:
            self._hyperparameters = _hyperparameters(view)
        norms: dict[int, Tensor] = {}
        listed = [x for param in params for x in self.listings[param]]
        todo = ParamsToStep.of(view, None, listed)._replace(norms=norms)
        with signals_held_back():  # a gradient that stayed in `.grad` would be applied again
            engine.step(todo)
            for param, index, grad in zip(todo.params, todo.indices, todo.gradients, strict=True):
                self._spent[param] = spent = SpentGradient(grad, norms.get(index), self._late_uses)
                param.grad = gradient_for(param, spent)

    def step(self, engine: Engine, view: OptimizerView, factor: Factor | None) -> Results:
        """Step the parameters whose gradient no hook has seen, and clear all gradients."""
        _refuse_own_limit(view)
        self.begin_step(view)
        late = {"used" for spent in self._spent.values() if spent.is_used}
        for param, spent in self._spent.items():
            if param.grad is None or spent.is_zeroed:
                late.add("discarded")
            # A program may have put something that it made from the spent gradient in its place.
            if not (param.grad is None or holder_of(param.grad) or spent.is_used):
                self._refuse_second_gradient(view, param)
            param.grad = None
        used, self._spent, self._hyperparameters = self._hyperparameters, {}, []
        for before, now in zip(used, _hyperparameters(view), strict=False):
            if changed := [key for key in before if before[key] != now[key]]:
                raise RuntimeError(
                    f"{changed[0]!r} changed after backward, in which step_in_backward had "
                    "already stepped with the old value; set it before backward"
                )
        results = engine.step(todo := ParamsToStep.of(view, None).scaled(factor))
        for param in todo.params:
            param.grad = None
        self._late_uses.check_arrived_factors()
        for kind in sorted(late):
            self._late_uses.warn(kind)
        return results

    def release(self, param: Tensor) -> None:
        super().release(param)
        self._spent.pop(param, None)

    def _refuse_second_gradient(self, view: OptimizerView, param: Tensor) -> NoReturn:
        which = view.describe(self.listings[param][0].param_index)
        spent, is_replaced = self._spent[param], not holder_of(param.grad)
        spent.is_used, param.grad = False, gradient_for(param, spent)  # so that `step()` goes on
        if spent.is_zeroed or (is_replaced and is_in_backward()):
            raise RuntimeError(
                f"{which} has stepped in an earlier backward pass, which zero_grad() cannot undo, "
                "even if that pass ended in an exception. To go on with the weights as they are, "
                "call step() before the next backward. To discard gradients, use quantize_gradients"
            )
        raise RuntimeError(
            f"{which} has a second gradient before step(), and step_in_backward has stepped with "
            f"the first. {USE_SUMS}, to accumulate gradients. If checkpointing has made the "
            "second one, give it use_reentrant=False"
        )

    def check_parameters(self, view: OptimizerView) -> None:
        if any(isinstance(view.algorithm.rule(x), TotalsRule) for x in view.groups):
            raise RuntimeError(
                f"step_in_backward cannot work with {view.name}, which needs sums over all "
                "gradients before any weight moves. quantize_gradients can"
            )
        indices = {tensors_of(param)[WEIGHT]: index for param, index, _ in view.listed()}
        dense = (p for p in indices if p.layout is torch.strided and p.is_contiguous())
        weights = [p for p in dense if p.data_ptr()]
        if tied := overlapping(weights):
            which = view.describe(indices[weights[tied[-1]]])
            raise RuntimeError(
                f"{which} shares memory with another, which would change it while backward "
                "needs it; tie weights by using one Parameter"
            )


def _can_wait(param: Tensor) -> bool:
    """With ranks, it is the spent gradient that notices DDP, so that must be there at once."""
    is_short_vector = param.dim() <= 1 and param.numel() <= _LONGEST_WAITING
    return is_short_vector and param.is_cpu and can_queue_callbacks() and not has_ranks()


def refuse(conflict: str, other_remedy: str = "") -> NoReturn:
    """For a setting that is found before any weight has changed."""
    raise RuntimeError(f"step_in_backward cannot work with {conflict}. {USE_SUMS}{other_remedy}")


def refuse_clipping(setting: str, switched_off: str) -> NoReturn:
    conflict = f"{setting}: the norm is known only after backward"
    refuse(conflict, f". To train without clipping, set {switched_off}")


def _refuse_own_limit(view: OptimizerView) -> None:
    if view.defaults["max_grad_norm"] is not None:
        refuse_clipping("max_grad_norm", "it to None")


def _hyperparameters(view: OptimizerView) -> list[dict[str, Any]]:
    def comparable(value: Any) -> Any:
        if isinstance(value, Tensor):  # reading one on a device would wait for it
            return value.tolist() if value.is_cpu else (id(value), value._version)
        return list(map(comparable, value)) if isinstance(value, list | tuple) else value

    keys = (*view.defaults, "betas")  # Muon has those only in its groups for AdamW
    return [{key: comparable(group.get(key)) for key in keys} for group in view.groups]
