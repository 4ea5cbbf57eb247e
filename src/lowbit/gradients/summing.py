"""`quantize_gradients`: `.grad` holds the sum of the gradients, in one byte per element."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lowbit.engine.checks import check_dtypes, check_fit, check_parameter, usable_gradient
from lowbit.engine.engine import Engine
from lowbit.engine.noise_id import may_stand_still, mixed_noise_id, needs_mixing
from lowbit.engine.params_to_step import Factor, ParamsToStep, QuantizedGradient
from lowbit.engine.phases import Results
from lowbit.gradients.gradient_tensor import (
    FloatSum,
    GradientTensor,
    Holder,
    Source,
    gradient_for,
    holder_of,
)
from lowbit.gradients.mode import Mode
from lowbit.gradients.one_byte_sum import NoiseOrigin, OneByteSum, encoding_for_gradient
from lowbit.ir.layout import real_view
from lowbit.sharding import dtensors
from lowbit.state.optimizer_view import ListedParam, OptimizerView
from lowbit.state.options import Precision
from lowbit.state.storage import full_precision
from lowbit.state.torch_private import at_end_of_backward, backward_id
from lowbit.state.weight import Weight, tensors_of


class QuantizeGradients(Mode):
    """The hook turns a parameter's first gradient into a sum. Autograd adds later ones to that."""

    name = "quantize_gradients"

    def __init__(self, engine: Engine, current_view: Callable[[], OptimizerView]) -> None:
        self._last_backward_id = -1
        #: The parameters whose `.grad` the program had put in a larger buffer before backward.
        self._in_buffers: set[Tensor] = set()
        self._sums_started: Counter[Tensor] = Counter()  # since the last step
        super().__init__(engine, current_view)

    def take(self, engine: Engine, view: OptimizerView, param: Tensor) -> None:
        if not self._has_new_gradients:
            self._in_buffers = {x for x in self.hooks if _is_in_buffer(x.grad)}
        if _needs_sum(param.grad):
            self._start_sum(view, param, is_shared=False)
        if dtensors.has_ranks() and backward_id() not in (-1, self._last_backward_id):
            self._last_backward_id = backward_id()
            # DDP finishes in a callback that it has yet to queue, and this one must come later.
            at_end_of_backward(partial(at_end_of_backward, partial(self._sum_the_rest, view)))

    def _sum_the_rest(self, view: OptimizerView) -> None:
        """DDP gives a plain gradient to a parameter that only other ranks have used.

        It must be rounded as it is on those, or the replicas would drift apart.
        """
        for param in self.hooks:
            if _needs_sum(param.grad):
                self._start_sum(view, param, is_shared=True)

    @torch.no_grad()
    def _start_sum(self, view: OptimizerView, param: Tensor, is_shared: bool) -> None:
        [listed] = view.with_settings(self.listings[param][:1])
        try:
            check_parameter(param)
            own_part = _plain(dtensors.local_gradient(param.grad, param))
            grad = usable_gradient(param, own_part, view.algorithm.takes_sparse_gradients)
            check_dtypes(param, grad.dtype)
            encoding = encoding_for_gradient(param, Precision.of(listed.group))
        except ValueError as error:
            which = view.describe(listed.param_index)
            raise RuntimeError(f"cannot take the gradient of {which}: {error}") from None
        holder: Holder
        if encoding is None:
            dtype, dense = full_precision(grad.dtype), torch.contiguous_format
            holder = FloatSum(grad, grad.to(dtype, copy=True, memory_format=dense))
        else:
            noise = _noise_origin(view, listed, grad, self._sums_started[param])
            self._sums_started[param] += 1
            source: Source = "ranks" if is_shared else "operation"
            holder = OneByteSum(grad, encoding, dtensors.shard_of(param), view, noise, source)
        param.grad = gradient_for(param, holder)

    def step(self, engine: Engine, view: OptimizerView, factor: Factor | None) -> Results:
        self.begin_step(view)
        if dtensors.has_ranks():  # perhaps no hook has run on this rank
            self._sum_the_rest(view)
        todo = ParamsToStep.of(view, view.defaults["max_grad_norm"])
        results = engine.step(_with_sums(todo).scaled(factor))
        for param in dict.fromkeys(todo.params):
            if param.grad is not None and param in self._in_buffers:
                param.grad.zero_()
            else:
                param.grad = None
        self._in_buffers, self._sums_started = set(), Counter()
        return results

    def release(self, param: Tensor) -> None:
        if holder_of(param.grad):
            plain = dtensors.local(param.grad).clone()
            param.grad = dtensors.placed_like(plain, param, param.shape)


def _needs_sum(grad: Tensor | None) -> bool:
    """A sum would lose the graph of `create_graph=True`, and DDP needs sparse gradients."""
    if grad is None or holder_of(grad) or _is_in_buffer(grad):
        return False
    return not (grad.requires_grad or (grad.is_sparse and dtensors.has_ranks()))


def _is_in_buffer(grad: Tensor | None) -> bool:
    """Is it a view of a larger tensor, such as DDP's bucket? Its owner looks for it there."""
    return type(grad) is Tensor and grad._base is not None


def _plain(grad: Tensor) -> Tensor:
    return grad.clone() if isinstance(grad, GradientTensor) else grad


def _with_sums(todo: ParamsToStep) -> ParamsToStep:
    """The same parameters, with their sums in the form that the step's kernels read."""
    precisions = list(map(Precision.of, todo.groups))
    gradients: list[Tensor | QuantizedGradient] = []
    factors: list[Factor] = [1.0] * len(todo.params)
    for position, (param, grad) in enumerate(zip(todo.params, todo.gradients, strict=True)):
        if not isinstance(holder := holder_of(grad), OneByteSum):
            gradients.append(holder.values() if holder else _plain(grad))
            continue
        try:
            check_fit(dtensors.local(param), grad.shape, grad.device)
            check_dtypes(param, grad.dtype)
        except ValueError as error:
            which = todo.view.describe(todo.indices[position])
            raise RuntimeError(f"cannot step {which}: {error}") from None
        encoding = encoding_for_gradient(param, precisions[todo.group_indices[position]])
        gradients.append(holder.in_encoding(encoding, todo.view.offload))
        factors[position] = holder.factor
    return todo._replace(gradients=gradients, factors=factors)


def _noise_origin(
    view: OptimizerView, listed: ListedParam, grad: Tensor, count: int
) -> NoiseOrigin:
    """Before a parameter's first step this waits for the device, as that step does."""
    param, state = listed.param, view.state.get(listed.param, {})
    steps_taken = int(state.get("step", 0))
    own_id = shared_id = state.get("number", listed.param_index)
    if needs_mixing(own_id, steps_taken):
        weight = Weight.of_parameter(param, None)
        stored = {name: real_view(x) for name, x in tensors_of(param).items()}
        mixed = partial(mixed_noise_id, own_id, param, weight, stored, backend=view.backend)
        shared_id = mixed(grad=None)
        own_id = mixed(grad=grad) if may_stand_still(param, weight) else shared_id
    return NoiseOrigin(listed.group["seed"], steps_taken + 1, own_id, shared_id, count)
