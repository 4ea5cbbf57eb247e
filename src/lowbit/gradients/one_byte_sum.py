"""One parameter's sum of gradients, in one byte per element."""

from collections import Counter
from dataclasses import replace
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from lowbit.backends import kernel_for
from lowbit.backends.base import Kernel
from lowbit.backends.jobs import Inputs, Job, Scalars
from lowbit.engine.params_to_step import Factor, QuantizedGradient
from lowbit.engine.plan import staged_kernel
from lowbit.engine.sums import BlockSums
from lowbit.engine.tracing import (
    DEFAULT_BLOCK_SIZE,
    GRADIENT,
    dense_gradient,
    gradient_storage,
    squares_graph,
)
from lowbit.formats import BLOCK_SIZES
from lowbit.gradients.gradient_tensor import Holder, Source
from lowbit.ir.expr import Buffer, Expr, Graph, load, scalar
from lowbit.ir.layout import real_view
from lowbit.ir.noise import key_for
from lowbit.sharding.dtensors import is_dtensor, shard_of
from lowbit.sharding.shard import Shard
from lowbit.sharding.sharded_jobs import with_global_indices
from lowbit.state.offload import is_offloaded, on_state_device, state_device
from lowbit.state.optimizer_view import OptimizerView
from lowbit.state.options import Precision
from lowbit.state.recode import recode
from lowbit.state.storage import Encoding, Storage, full_precision

_ADDED = "added"
_specs_of = lru_cache(maxsize=1024)(Storage.specs)
_sums_with = lru_cache(maxsize=1024)(lambda kernel, layout: BlockSums(kernel, [layout], True))


class NoiseOrigin(NamedTuple):
    """What a sum's rounding noise follows from, beside the count of its writes."""

    seed: int
    step: int
    noise_id: int
    #: For values that replicas have in common. Unlike the other, it is the same on all of them.
    shared_noise_id: int
    earlier_sums: int  # in this step, which the program has replaced by assigning to `.grad`


class OneByteSum(Holder):
    """This rank's part of the sum, as codes and a factor. Every write is rounded without bias.

    Replicas that are given the same values must round them alike, whatever each has done before.
    So a write of all the values starts the noise afresh, from a count that they have in common.

    Attributes:
        factor: multiplies what the codes say, so a product with a number rounds nothing.
    """

    def __init__(
        self,
        gradient: Tensor,
        encoding: Encoding,
        shard: Shard,
        view: OptimizerView,
        noise: NoiseOrigin,
        source: Source,
    ) -> None:
        """It starts as that gradient."""
        super().__init__(gradient)
        self._storage = gradient_storage(full_precision(gradient.dtype), encoding)
        self._shard, self._noise = shard, noise
        self._backend, self._offload = view.backend, view.offload
        self._layout = shard.layout(gradient.is_complex())
        self._noise_id, self._writes = noise.noise_id, 0
        self._fresh_starts: Counter[Source] = Counter()
        self.factor: Factor = 1.0
        room = _room_for(self._storage, shard, state_device(self.device, view.offload))
        self.tensors = self._placed(room, True) if is_offloaded(self.device, view.offload) else room
        self.assign(gradient, source)

    def values(self) -> Tensor:
        values = dense_gradient(
            self._storage, self.tensors, self._shard, self.device, self._backend
        )
        return values.mul_(self.factor)

    def assign(self, values: Tensor, source: Source) -> None:
        if source != "operation":
            self._fresh_starts[source] += 1
            self._noise_id = self._noise.shared_noise_id
            self._writes = (2 * self._fresh_starts[source] + (source == "copy")) << 32
        self._write(_assigning_graph(self._storage, values.dtype), values, {})

    def add(self, values: Tensor, alpha: float) -> None:
        scalars = {"factor": self.factor, "alpha": alpha}
        self._write(_adding_graph(self._storage, values.dtype), values, scalars)

    def _write(self, graph: Graph, values: Tensor, scalars: Scalars) -> None:
        tensors = {name: real_view(x) for name, x in (self.tensors | {_ADDED: values}).items()}
        write = (self._noise.earlier_sums << 64) + self._writes + 1
        key = key_for(self._noise.seed, self._noise_id, self._noise.step, write)
        job = Job(tensors, self._layout, scalars, key)
        self._kernel_for(graph).run(
            with_global_indices(graph, job, self._shard, self.like.is_complex())
        )
        self.factor, self._writes = 1.0, self._writes + 1

    def scale(self, factor: Factor) -> None:
        self.factor = self.factor * factor  # a new tensor, since the caller's may change

    def zero(self) -> None:
        torch._foreach_zero_(list(self.tensors.values()))
        self.factor = 1.0

    def norm(self) -> Tensor:
        graph, layout = squares_graph(self._storage.simplest()), self._layout
        if not layout.size:
            return torch.zeros((), device=self.device)
        kernel = self._kernel_for(graph)
        squares = _sums_with(kernel, layout).per_tensor(Inputs.of([Job(self.tensors, layout)]))
        norm: Tensor = (squares.view(()).sqrt() * self.factor).abs()
        return norm

    def in_encoding(self, encoding: Encoding | None, offload: bool) -> Tensor | QuantizedGradient:
        """The sum without its factor, for a step with those options."""
        tensors = self.tensors
        if encoding != self._storage.encoding:
            wanted = replace(self._storage, encoding=encoding)
            tensors = recode(
                tensors, self._storage, wanted, self._shard, self.device, self._backend
            )
        if encoding is None:
            return tensors[GRADIENT]
        is_in_place = tensors is self.tensors and offload == self._offload
        return QuantizedGradient(
            encoding, tensors if is_in_place else self._placed(tensors, offload)
        )

    def _placed(self, tensors: dict[str, Tensor], offload: bool) -> dict[str, Tensor]:
        """The codes are kept where the state is."""
        return {name: on_state_device(x, self.device, offload) for name, x in tensors.items()}

    def _kernel_for(self, graph: Graph) -> Kernel:
        layout = self._layout
        kernel = kernel_for(graph, self.device, self._backend, layout.row_length, layout.rows)
        is_on_host = is_offloaded(self.device, self._offload)
        return staged_kernel(kernel, frozenset(self.tensors)) if is_on_host else kernel


def encoding_for_gradient(param: Tensor, precision: Precision) -> Encoding | None:
    """A kernel has one block size, so the gradient takes that of the state."""
    state = precision.encoding_for(param)
    size = state.block_size if state else DEFAULT_BLOCK_SIZE
    # A packed shard runs segment by segment, so there no block may cross a segment's end.
    if is_dtensor(param) and shard_of(param).has_block_over_gap(
        BLOCK_SIZES[size], param.is_complex()
    ):
        return None
    return None if precision.why_never_quantized(param) else Encoding("auto", 8, size)


@torch.inference_mode(False)  # a sum must stay writable outside it
def _room_for(storage: Storage, shard: Shard, device: torch.device) -> dict[str, Tensor]:
    specs = _specs_of(storage, shard)
    return {key: torch.empty(shape, dtype=dtype, device=device) for key, dtype, shape in specs}


@cache
def _adding_graph(storage: Storage, dtype: torch.dtype) -> Graph:
    """Add values of that dtype to the sum."""
    [total], added = storage.simplest().decode().values(), Buffer(_ADDED, dtype.to_real())
    return _storing(total * scalar("factor") + load(added) * scalar("alpha"), storage, added)


@cache
def _assigning_graph(storage: Storage, dtype: torch.dtype) -> Graph:
    """Replace the sum with values of that dtype. It does not read the old codes."""
    added = Buffer(_ADDED, dtype.to_real())
    return _storing(load(added), storage, added)


def _storing(total: Expr, storage: Storage, added: Buffer) -> Graph:
    storage = storage.simplest()
    stores = storage.encode({GRADIENT: total}, None, "stochastic")
    return Graph(stores, storage.block_size, (*storage.buffers, added), storage.samples())
