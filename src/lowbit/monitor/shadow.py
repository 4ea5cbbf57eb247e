"""Step a sample of each tensor with fp32 state, beside the real step.

The sample gets the real step's weights, gradients and scalars, norms included, and runs the
same rule. So only the state's format and the weight's rounding can set the two apart. All the
samples on a device lie in one `_Pool`, and a step's sums take a few operations for all of them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from lowbit.backends import kernel_for
from lowbit.backends.jobs import Inputs, Job
from lowbit.backends.tensors import floats_on
from lowbit.engine.rule import MatrixRule
from lowbit.engine.sums import BlockSums
from lowbit.engine.tracing import GRADIENT, gradient_storage, squares_graph, trace_of
from lowbit.engine.work import Update
from lowbit.formats.weights import WEIGHT
from lowbit.ir.layout import Layout, real_view
from lowbit.monitor.sampling import read_input, read_slots, read_weight
from lowbit.sharding.dtensors import local
from lowbit.state.optimizer_view import OptimizerView
from lowbit.state.options import Precision
from lowbit.state.storage import Storage
from lowbit.state.weight import Weight

# An element of the sample takes 32 bytes and its slots, which this keeps under 1% of fp32 state.
_ELEMENTS_PER_SAMPLE_AND_SLOT = 1536
_FEWEST, _MOST = 16, 2048  # of one tensor


class Reading(NamedTuple):
    """One parameter's sums over its sample and its steps. "True" is the fp32 step's."""

    param: Tensor
    precision: Precision
    is_quantized: bool
    is_rounded: bool  # the weight, to half precision
    is_followed: bool  # False if the true step needs more than the sample can give
    steps: int
    squared_errors: float
    squared_true_updates: float
    lost_updates: float
    true_updates: float
    nonfinite_steps: float
    largest_step: float
    largest_true_step: float
    squared_drift: float
    squared_true_movement: float


@dataclass(eq=False)
class _Sample:
    pool: "_Pool"
    positions: Tensor
    values: Sequence[Tensor]  # its part of each of the pool's `values`
    shape: torch.Size
    slots: dict[str, Tensor] = field(default_factory=dict)
    counter: Tensor | None = None  # of the real state that `slots` began from
    kind: tuple[Precision, bool, bool, bool] | None = None  # see Reading
    steps: int = 0
    lr: float | Tensor = 0.0  # zero unless it has stepped since the last `end_step`
    extremes: Sequence[Tensor] = ()  # not all finite, if its gradient was not


class _Pool:
    def __init__(self, counts: dict[Tensor, int], device: torch.device) -> None:
        sizes, total = list(counts.values()), sum(counts.values())
        self.owners = torch.arange(len(sizes), dtype=torch.int32, device="cpu")
        self.owners = self.owners.repeat_interleave(torch.tensor(sizes, device="cpu")).to(device)
        #: The weight before, then after the real step (first the gradient), and after the true one.
        self.values = torch.zeros(3, total, dtype=torch.float32, device=device)
        self.movements = self.values.new_zeros(2, total)  # the error's, and the true one
        self.sums, self.largest = (self.values.new_zeros(n, len(sizes)) for n in (5, 2))
        generator = torch.Generator("cpu").manual_seed(0)
        self.samples = {}
        for (param, count), values in zip(counts.items(), self.values.split(sizes, 1), strict=True):
            size = real_view(local(param)).numel()
            positions = torch.randint(size, (count,), generator=generator, device="cpu").sort()[0]
            self.samples[param] = _Sample(
                self, positions.to(device), values.unbind(), local(param).shape
            )

    def end_step(self) -> None:
        samples = self.samples.values()
        if not any(sample.extremes for sample in samples):
            return
        before, real, true = self.values
        real, true = real.sub_(before), true.sub_(before)
        broken = ~(real + true).isfinite()
        self.values.masked_fill_(broken, 0)
        error = torch.sub(real, true, out=before)
        self.movements[0] += error
        self.movements[1] += true
        moving = true != 0
        terms = (error.square(), true.square(), moving & (real == 0), moving)
        for sums, term in zip(self.sums, terms, strict=False):
            sums.index_add_(0, self.owners, term.float())
        zero = error.new_zeros(())
        extremes = torch.stack([x for s in samples for x in s.extremes or (zero, zero)])
        self.sums[4] += ~extremes.view(-1, 2).isfinite().all(1)
        rates = floats_on(error.device, [sample.lr for sample in samples], torch.float32)
        largest = torch.zeros_like(self.largest)
        largest.scatter_reduce_(1, self.owners.long().expand(2, -1), self.values[1:].abs_(), "amax")
        torch.maximum(self.largest, torch.where(rates > 0, largest / rates, 0), out=self.largest)
        self.values.zero_()
        for sample in samples:
            sample.lr, sample.extremes = 0.0, ()

    def figures(self) -> list[list[float]]:
        """Each sample's, in the order of `Reading`."""
        totals = torch.zeros_like(self.largest).index_add_(1, self.owners, self.movements.square())
        return torch.cat([self.sums, self.largest, totals]).T.tolist()


class Shadow:
    """A `Watcher`. Double-precision parameters, which lose nothing, are left out."""

    def __init__(self) -> None:
        self._samples: dict[Tensor, _Sample] = {}
        self._backend = "auto"

    @property
    def _pools(self) -> set[_Pool]:
        return {sample.pool for sample in self._samples.values()}

    @torch.inference_mode(False)
    @torch.no_grad()
    def before(self, view: OptimizerView, updates: Sequence[Update]) -> None:
        plan, device = updates[0].plan, updates[0].param.device
        self._backend = backend = view.backend
        weight, gradient, state = plan.operands[:3]
        # Clipping and a rule's passes have added these.
        computed = [x for x in plan.trace.update.buffers if x not in plan.operands.buffers]
        is_followed = not isinstance(plan.rule, MatrixRule)
        jobs, precisions = [], {}
        for update in filter(_can_lose, updates):
            sample, job = self._sample_for(view, update.param), update.job
            at, (before, grad, true) = sample.positions, sample.values
            # The real state is new, loaded or converted, or the rule now uses other slots.
            names = [slot.name for slot in state.slots]
            if sample.counter is not update.counter or list(sample.slots) != names:
                sample.slots, sample.counter = read_slots(state, job, at, backend), update.counter
            read_weight(weight, job, at, before, backend)
            true.copy_(before)
            grad.copy_(read_slots(gradient, job, at, backend)[GRADIENT])
            tensors = {WEIGHT: true, GRADIENT: grad, **sample.slots}
            for buffer in computed:
                tensors[buffer.name] = read_input(buffer, job, at)
            jobs.append(Job(tensors, Layout((), true.shape), job.scalars))

            group = update.group
            if id(group) not in precisions:
                precisions[id(group)] = Precision.of(group)
            sample.kind = (
                precisions[id(group)],
                bool(state.encoding),
                weight.is_rounded,
                is_followed,
            )
            sample.steps, sample.lr = sample.steps + 1, group["lr"]
            if sample.lr is None:  # Adafactor can choose its own
                sample.lr = 0.0
            if isinstance(sample.lr, Tensor):  # a scheduler may write to it before `end_step`
                sample.lr = sample.lr.clone()
            sample.extremes = self._extremes(gradient, job)
        if jobs:
            plain = plan.operands._replace(
                weight=Weight(torch.float32),
                gradient=gradient_storage(torch.float32),
                state=Storage(state.slots, None),
                spreads=True,
            )
            graph = trace_of(plan.rule, plain, "nearest").update
            kernel_for(graph, device, backend, _MOST).run(jobs)

    @torch.inference_mode(False)
    @torch.no_grad()
    def after(self, updates: Sequence[Update]) -> None:
        for update in filter(_can_lose, updates):
            sample, weight = self._samples[update.param], update.plan.operands.weight
            read_weight(weight, update.job, sample.positions, sample.values[1], self._backend)

    @torch.inference_mode(False)
    @torch.no_grad()
    def end_step(self) -> None:
        for pool in self._pools:
            pool.end_step()

    def readings(self) -> Iterator[Reading]:
        for pool in self._pools:
            for (param, sample), figures in zip(pool.samples.items(), pool.figures(), strict=True):
                if sample.steps and sample.kind and self._samples[param] is sample:
                    yield Reading._make((param, *sample.kind, sample.steps, *figures))

    def reset(self) -> None:
        for pool in self._pools:
            torch._foreach_zero_([pool.movements, pool.sums, pool.largest])
        for sample in self._samples.values():
            sample.steps = 0

    @property
    def nbytes(self) -> int:
        held = [(x.positions, *x.slots.values()) for x in self._samples.values()]
        held += [(x.owners, x.values, x.movements, x.sums, x.largest) for x in self._pools]
        return sum(tensor.nbytes for tensors in held for tensor in tensors)

    def _sample_for(self, view: OptimizerView, param: Tensor) -> _Sample:
        """A parameter that is new, moved or reshaped starts a pool, with all others like it."""
        if not self._knows(param):
            counts = {}
            for other, _, group in view.listed():
                size = real_view(local(other)).numel()
                alike = other.requires_grad and other.device == param.device and size
                if other is param or (alike and not self._knows(other)):
                    slots = max(len(view.algorithm.rule(group).slots), 1)
                    count = size * slots // _ELEMENTS_PER_SAMPLE_AND_SLOT
                    counts[other] = min(max(count, _FEWEST), _MOST)
            self._samples |= _Pool(counts, param.device).samples
        return self._samples[param]

    def _knows(self, param: Tensor) -> bool:
        sample = self._samples.get(param)
        where = local(param).shape, param.device
        return sample is not None and (sample.shape, sample.positions.device) == where

    def _extremes(self, gradient: Storage, job: Job) -> Sequence[Tensor]:
        """Of the whole gradient: a sample would miss a single NaN."""
        if gradient.encoding is None:
            return job.tensors[GRADIENT].aminmax()
        device, layout = job.tensors[WEIGHT].device, job.layout
        kernel = kernel_for(squares_graph(gradient), device, self._backend, layout.row_length)
        on_device = {x.name: job.tensors[x.name].to(device) for x in gradient.buffers}  # `offload`
        job = job._replace(tensors=on_device)
        squares = BlockSums(kernel, [layout], share_launch=False).per_tensor(Inputs.of([job]))
        return [squares.sum().sqrt().float()] * 2


def _can_lose(update: Update) -> bool:
    return bool(update.job.layout.size) and update.plan.operands.weight.dtype != torch.float64
