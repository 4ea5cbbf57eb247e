"""The gradient modes under torch.distributed.pipelining. Each `_function` runs on every rank."""

import copy

import pytest
import ranks
import torch
import torch.distributed as dist
from sharded import mesh_of, whole
from torch import nn
from torch.distributed import pipelining
from torch.distributed.fsdp import fully_shard

import lowbit

pytestmark = ranks.on_the_cpu

MICRO_BATCHES = 4


class Pipeline:
    """Two ranks share a stack of layers, beside a twin that takes one plain step of torch's SGD."""

    def __init__(self, kind, sharded=False):
        count = 4 if kind is pipelining.ScheduleInterleaved1F1B else 2
        layers = nn.Sequential(*(nn.Linear(8, 8) for _ in range(count)))
        self.inputs, self.target = torch.randn(2, 2 * MICRO_BATCHES, 8)
        twin, own = copy.deepcopy(layers), range(dist.get_rank(), count, 2)
        nn.functional.mse_loss(twin(self.inputs), self.target).backward()
        torch.optim.SGD(twin.parameters(), lr=1.0).step()
        self.truth = [p for i in own for p in twin[i].parameters()]
        if sharded:
            mesh = mesh_of(2, 1, names=("stages", "shards"))["shards"]
            for i in own:
                fully_shard(layers[i], mesh=mesh)
        self.params = [p for i in own for p in layers[i].parameters()]
        self.optimizer, self.kind = lowbit.SGD(self.params, lr=1.0), kind
        self.stages = [
            pipelining.PipelineStage(layers[i], i, count, torch.device("cpu")) for i in own
        ]

    def step(self, scale_grads):
        def loss(output, target):
            return nn.functional.mse_loss(output, target) / (1 if scale_grads else MICRO_BATCHES)

        stages = self.stages if len(self.stages) > 1 else self.stages[0]
        schedule = self.kind(stages, MICRO_BATCHES, loss, scale_grads=scale_grads)
        schedule.step(self.inputs) if dist.get_rank() == 0 else schedule.step(target=self.target)
        self.optimizer.step()


SCHEDULES = [pipelining.ScheduleGPipe, pipelining.ScheduleInterleaved1F1B]


def _with_a_divided_loss(kind, mode, sharded):
    pipeline = Pipeline(kind, sharded)
    mode(pipeline.optimizer)
    pipeline.step(scale_grads=False)
    torch.testing.assert_close(whole(pipeline.params), pipeline.truth)


@pytest.mark.parametrize("kind", SCHEDULES)
@pytest.mark.parametrize(
    ("mode", "sharded"),
    [
        (lowbit.quantize_gradients, False),
        (lowbit.quantize_gradients, True),
        (lowbit.step_in_backward, True),  # FSDP2 hands over each gradient once, at the end
    ],
)
def test_a_schedule_that_does_not_scale_steps_as_one_process(kind, mode, sharded):
    ranks.run(2, _with_a_divided_loss, kind, mode, sharded)


def _with_scaling(kind, mode, sharded):
    layers = [nn.Linear(8, 8) for _ in range(2 if kind is SCHEDULES[1] else 1)]
    for layer in layers if sharded else ():
        fully_shard(layer, mesh=mesh_of())
    params = [param for layer in layers for param in layer.parameters()]
    start, optimizer = [p.detach().clone() for p in whole(params)], lowbit.SGD(params)
    mode(optimizer)
    cpu = torch.device("cpu")
    stages = [pipelining.PipelineStage(x, i, len(layers), cpu) for i, x in enumerate(layers)]
    schedule = kind(stages if len(stages) > 1 else stages[0], MICRO_BATCHES, nn.MSELoss())
    with pytest.raises(RuntimeError) as refusal:
        schedule.step(torch.randn(8, 8), target=torch.randn(8, 8))
    # The schedule wraps an error from backward in one of its own.
    assert "scale_grads=False" in f"{refusal.value} {refusal.value.__cause__}"
    for layer in layers if sharded else ():
        layer.reshard()
    torch.testing.assert_close(whole(params), start, rtol=0, atol=0)


@pytest.mark.parametrize("kind", SCHEDULES)
@pytest.mark.parametrize("mode", [lowbit.quantize_gradients, lowbit.step_in_backward])
@pytest.mark.parametrize("sharded", [False, True])
def test_a_schedule_that_scales_gradients_raises_before_any_change(kind, mode, sharded):
    """One rank holds all stages, because a second would wait for the one that has raised."""
    ranks.run(1, _with_scaling, kind, mode, sharded)
