"""The gradient modes under torch.distributed.pipelining. Each `_function` runs on every rank."""

import copy

import pytest
import ranks
import torch
import torch.distributed as dist
from sharded import mesh_of, whole
from table import error
from torch import nn
from torch.distributed import pipelining
from torch.distributed.fsdp import fully_shard

import lowbit

pytestmark = [pytest.mark.slow, ranks.on_the_cpu]

MICRO_BATCHES = 4
#: Before 2.7, a schedule never divides the gradients by that number.
CAN_SCALE = torch.__version__ >= "2.7"
#: It adds the weights' gradients to `.grad` itself, and runs no hooks.
ZERO_BUBBLE = pipelining.ScheduleInterleavedZeroBubble
SCHEDULES = [pipelining.ScheduleGPipe]
if torch.__version__ >= "2.11":  # an old torch waits for only the last transfer, and gloo hangs
    SCHEDULES += [pipelining.ScheduleInterleaved1F1B, ZERO_BUBBLE]


class Pipeline:
    """Two ranks share a stack of layers, beside a twin that takes one plain step of torch's SGD."""

    def __init__(self, kind, sharded=False):
        count = 2 if kind is pipelining.ScheduleGPipe else 4
        layers = nn.Sequential(*(nn.Linear(64, 64) for _ in range(count)))
        self.inputs, self.target = torch.randn(2, 2 * MICRO_BATCHES, 64)
        twin, own = copy.deepcopy(layers), range(dist.get_rank(), count, 2)
        nn.functional.mse_loss(twin(self.inputs), self.target).backward()
        torch.optim.SGD(twin.parameters(), lr=1.0).step()
        self.truth = [p for i in own for p in twin[i].parameters()]
        self.start = [p.detach().clone() for i in own for p in layers[i].parameters()]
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
        options = {"scale_grads": scale_grads} if CAN_SCALE else {}
        schedule = self.kind(stages, MICRO_BATCHES, loss, **options)
        schedule.step(self.inputs) if dist.get_rank() == 0 else schedule.step(target=self.target)
        self.optimizer.step()

    def assert_near_truth(self, bound):
        assert max(map(error, whole(self.params), self.truth, self.start)) < bound


def _schedules(sharded):
    for kind in SCHEDULES:
        for scale_grads in (False, True) if CAN_SCALE else (False,):
            pipeline = Pipeline(kind, sharded)
            lowbit.quantize_gradients(pipeline.optimizer)
            pipeline.step(scale_grads)
            pipeline.assert_near_truth(0.05)
        if sharded:  # FSDP2 hands over each gradient once, at the end
            pipeline = Pipeline(kind, sharded)
            lowbit.step_in_backward(pipeline.optimizer)
            pipeline.step(scale_grads=False)
            pipeline.assert_near_truth(1e-5)
            if CAN_SCALE:
                with pytest.warns(UserWarning, match="scaling a gradient has no effect"):
                    pipeline.step(scale_grads=True)


@pytest.mark.parametrize("sharded", [False, True])
def test_each_schedule_steps_as_one_process_or_warns_that_it_scaled_too_late(sharded):
    ranks.run(2, _schedules, sharded)
