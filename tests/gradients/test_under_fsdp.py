"""The gradient modes on DTensors, against plain gradients. Each `_function` runs on every rank."""

import math
import warnings

import pytest
import ranks
import torch
import torch.distributed as dist
from sharded import mesh_of, whole
from table import assert_identical, error
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import lowbit
from lowbit.gradients.gradient_tensor import holder_of

pytestmark = [pytest.mark.slow, ranks.on_the_cpu]


def network():
    """Two ranks get uneven parts of the third layer, and one of them none of the last."""
    torch.manual_seed(0)
    layers = nn.Linear(256, 512), nn.Linear(512, 33), nn.Linear(33, 1)
    return nn.Sequential(nn.LayerNorm(256), *layers)


def under_fsdp(**options):
    return fully_shard(network(), **{"mesh": mesh_of()} | options)


def tensor_parallel():
    """The gradients of its norm are partial sums."""
    model = network()[:3]
    plan = {
        "0": SequenceParallel(sequence_dim=0),
        "1": ColwiseParallel(input_layouts=Shard(0)),
        "2": RowwiseParallel(output_layouts=Replicate()),
    }
    return parallelize_module(model, mesh_of(), plan)


def backward(model, seed):
    generator = torch.Generator().manual_seed(seed * 9 + dist.get_rank())
    (model(torch.randn(8, 256, generator=generator)).float() - 1).square().mean().backward()


def assert_sums_follow_torch(make, clip, syncs_once=False):
    ends, norms = [], []
    for has_sums in (True, False):
        params = list((model := make()).parameters())
        start = [x.detach().clone() for x in whole(params)]
        optimizer = (
            lowbit.SGD(params, lr=0.01, gradients="quantized")
            if has_sums
            else torch.optim.SGD(params, lr=0.01)
        )
        for step in range(2):
            for i in range(2):
                if syncs_once:
                    model.set_requires_gradient_sync(i == 1)
                backward(model, 2 * step + i)
            assert all(bool(holder_of(param.grad)) == has_sums for param in params)
            if not has_sums:  # torch 2.6 leaves a gradient unclipped while it is a partial sum
                for param in params:
                    param.grad = param.grad.redistribute(placements=param.placements)
            norm = clip(params)
            optimizer.step(), optimizer.zero_grad()
        ends.append(whole(params)), norms.append(whole(norm))
    assert max(map(error, *ends, start)) < 0.05
    torch.testing.assert_close(*norms, rtol=0.02, atol=0)
    return ends[0]


CLIPS = [
    lambda params: clip_grad_norm_(params, 1.0),
    lambda params: clip_grad_norm_(params, 1.0, foreach=True),
    lambda params: clip_grad_norm_(params, 30.0, 1),
    lambda params: clip_grad_norm_(params[:-2], 0.05, math.inf),  # an empty part has no maximum
    lambda params: clip_grad_value_(params, 0.05),
    lambda params: params[2].grad.to_local()[:7].zero_().sum(),
]


def unscale(params):
    scaler = torch.amp.GradScaler("cpu", init_scale=3.0)
    scaler.scale(torch.ones(()))
    scaler.unscale_(torch.optim.SGD(params))


def _sums():
    for clip in CLIPS:
        assert_sums_follow_torch(under_fsdp, clip)
    for options in (
        {"offload_policy": CPUOffloadPolicy(pin_memory=False)},
        {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
    ):
        for syncs_once in (False, True):
            assert_sums_follow_torch(lambda x=options: under_fsdp(**x), CLIPS[0], syncs_once)
    hybrid = mesh_of(2, 1, names=("replicas", "shards"))
    own, everyones = assert_sums_follow_torch(lambda: under_fsdp(mesh=hybrid), CLIPS[4]), [0, 0]
    dist.all_gather_object(everyones, [x.detach() for x in own])
    assert_identical(*everyones)
    assert_sums_follow_torch(tensor_parallel, CLIPS[0])
    assert_sums_follow_torch(under_fsdp, unscale)


def test_sums_accumulate_and_are_clipped_and_unscaled_under_fsdp_and_tensor_parallelism():
    ranks.run(2, _sums)


def _in_backward():
    warnings.filterwarnings("error", "step_in_backward")
    for make in (under_fsdp, tensor_parallel):
        model, plain = make(), make()
        optimizer = lowbit.SGD(model.parameters(), lr=0.01, gradients="backward")
        backward(model, 0), backward(plain, 0)
        grads = [param.grad.full_tensor() for param in plain.parameters()]
        for foreach in (False, True):
            norm = clip_grad_norm_(model.parameters(), math.inf, foreach=foreach)
            torch.testing.assert_close(whole(norm), nn.utils.get_total_norm(grads))
        grad, true_grad = model[1].weight.grad, plain[1].weight.grad
        torch.testing.assert_close(grad.to_local().norm(), true_grad.to_local().norm())
        with pytest.warns(UserWarning, match="clipping or scaling"):
            clip_grad_norm_(model.parameters(), 1e-3)
        with pytest.warns(UserWarning, match="read as zeros"):
            assert not grad.full_tensor().any()
        optimizer.step(), torch.optim.SGD(plain.parameters(), lr=0.01).step()
        torch.testing.assert_close(*(whole(list(x.parameters())) for x in (model, plain)))

    model = under_fsdp()
    first, *rest = model.parameters()
    optimizer = lowbit.SGD([{"params": first}, {"params": rest}], gradients="backward")
    del optimizer.param_groups[0]
    backward(model, 0)
    assert [bool(holder_of(x.grad)) for x in (first, *rest)] == [False] + [True] * len(rest)
    with pytest.raises(RuntimeError, match="second gradient"):
        backward(model, 1)


def test_a_sharded_spent_gradient_knows_its_norm_and_warns_of_late_uses():
    ranks.run(2, _in_backward)
