"""One parameter's sum of gradients, in one byte per element."""

from dataclasses import replace

import torch

from lowbit.backends import kernel_for
from lowbit.backends.jobs import Job
from lowbit.engine.checks import check_dtypes, check_fit
from lowbit.engine.noise_number import may_stand_still, mixed_number, needs_mixing
from lowbit.engine.sharded_jobs import with_global_indices
from lowbit.engine.survey import QuantizedGradient
from lowbit.engine.tracing import (
    ADDED,
    DEFAULT_BLOCK_SIZE,
    GRADIENT,
    accumulate_graph,
    dense_gradient,
    gradient_storage,
)
from lowbit.formats import BLOCK_SIZES
from lowbit.ir.layout import real_view
from lowbit.ir.noise import key_for
from lowbit.state.dtensors import is_dtensor, local, shard_of
from lowbit.state.options import Precision
from lowbit.state.recode import recode
from lowbit.state.storage import Encoding, full_precision
from lowbit.state.weight import Weight, tensors_of


class Accumulator:
    """This rank's part of the sum. A tensor too small to be worth quantizing gets fp32."""

    def __init__(self, param: torch.Tensor, precision: Precision, backend: str) -> None:
        self._storage = gradient_storage(
            full_precision(param.dtype), encoding_for_gradient(param, precision)
        )
        self._shard, self._device, self._backend = shard_of(param), param.device, backend
        self.tensors = self._storage.zeros(self._shard, param.device)
        self._count = 0
        self._number = 0  # in the rounding noise, from the first gradient on

    def add(
        self, param: torch.Tensor, grad: torch.Tensor, seed: int, number: int, steps_taken: int
    ) -> None:
        """Add a usable gradient. Raises ValueError if the parameter has changed meanwhile."""
        self._check(param)
        check_dtypes(param, grad.dtype)
        layout = self._shard.layout(param.is_complex())
        graph = accumulate_graph(self._storage.simplest(), grad.dtype.to_real())
        tensors = {name: real_view(x) for name, x in (self.tensors | {ADDED: grad}).items()}
        kernel = kernel_for(graph, self._device, self._backend, layout.row_length, layout.rows)
        if not self._count:
            self._number = number
            if graph.draws_noise and needs_mixing(number, steps_taken):
                weight = Weight.of_parameter(param, None)
                stored = {name: real_view(x) for name, x in tensors_of(param).items()}
                signed = grad if may_stand_still(param, weight) else None
                self._number = mixed_number(number, param, weight, stored, signed, self._backend)
        key = key_for(seed, self._number, steps_taken + 1, self._count + 1)
        kernel.run(with_global_indices(graph, Job(tensors, layout, {}, key), param))
        self._count += 1

    def for_step(
        self, param: torch.Tensor, precision: Precision
    ) -> torch.Tensor | QuantizedGradient:
        """The sum, in the form that a step with that precision reads."""
        self._check(param)
        wanted = replace(self._storage, encoding=encoding_for_gradient(param, precision))
        if wanted != self._storage:
            where = self._shard, self._device, self._backend
            self.tensors = recode(self.tensors, self._storage, wanted, *where)
            self._storage = wanted
        if wanted.encoding is None:
            return self.tensors[GRADIENT]
        return QuantizedGradient(wanted.encoding, self.tensors)

    def dense(self) -> torch.Tensor:
        return dense_gradient(self._storage, self.tensors, self._shard, self._backend)

    def _check(self, param: torch.Tensor) -> None:
        check_fit(local(param), self._shard.shape, self._device)
        check_dtypes(param, self._storage.dtype)


def encoding_for_gradient(param: torch.Tensor, precision: Precision) -> Encoding | None:
    """A kernel has one block size, so the gradient takes that of the state."""
    state = precision.encoding_for(param)
    size = state.block_size if state else DEFAULT_BLOCK_SIZE
    # A packed shard runs segment by segment, so there no block may cross a segment's end.
    if is_dtensor(param) and shard_of(param).has_block_over_gap(
        BLOCK_SIZES[size], param.is_complex()
    ):
        return None
    return None if precision.why_never_quantized(param) else Encoding("auto", 8, size)
