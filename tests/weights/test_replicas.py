"""8-bit weights under DDP and FSDP2. Each `_function` runs on every rank."""

import copy

import pytest
import ranks
import torch
import torch.distributed as dist
from int8 import Network, fit, plain_copy, quantized
from table import assert_identical
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import lowbit

pytestmark = [pytest.mark.slow, ranks.on_the_cpu]


def of_each_rank(model):
    dist.all_gather_object(found := [None] * dist.get_world_size(), model.state_dict())
    return found


def _replicas():
    for dtype in (torch.float32, torch.bfloat16):
        torch.manual_seed(dist.get_rank())
        # DDP sends a tensor that is alone in its bucket in another way.
        for model in (nn.Linear(64, 64, bias=False), Network()):
            first, _ = copy.deepcopy(of_each_rank(quantized(model.to(dtype))))
            wrapped = DistributedDataParallel(model)
            assert_identical(model.state_dict(), first)
        for make in (lowbit.AdamW, torch.optim.AdamW):
            before = copy.deepcopy(model.state_dict())
            fit(wrapped, make(model.parameters()), range(dist.get_rank(), 8, 2))
            assert_identical(*of_each_rank(model))
            assert not torch.equal(model.state_dict()["head.weight"], before["head.weight"])
    with pytest.raises(RuntimeError, match=r"DDP.* convert copy\.deepcopy\(model\)"):
        lowbit.dequantize_weights(model)
    assert type(plain_copy(model.float()).head.weight) is nn.Parameter
    with pytest.raises(RuntimeError, match=r"give it weight\.clone"):
        dist.all_reduce(model.head.weight.data)
    with pytest.raises(ValueError, match="before wrapping the model in DDP"):
        lowbit.quantize_weights(DistributedDataParallel(Network()))


def _only_when_asked():
    torch.manual_seed(rank := dist.get_rank())
    first, second = copy.deepcopy(of_each_rank(model := quantized(Network())))
    if torch.__version__ >= "2.7":
        wrapped = DistributedDataParallel(model, init_sync=False)
    else:  # it has no such option, so each rank takes its own weights back
        wrapped = DistributedDataParallel(model)
        model.load_state_dict([first, second][rank])
    assert_identical(of_each_rank(model), [first, second])
    dist.broadcast(model.block[0].weight.data, 1)
    assert_identical(model.state_dict()["block.0.weight"], second["block.0.weight"])
    with wrapped.join():  # it ends by sending the weights of the rank that had the most batches
        fit(wrapped, lowbit.AdamW(model.parameters()), range(1 + rank))
        last = copy.deepcopy(model.state_dict())
    assert_identical(*of_each_rank(model))
    assert torch.equal(model.state_dict()["head.weight"], last["head.weight"]) == (rank == 1)


def _both():
    _replicas()
    _only_when_asked()


def test_replicas_get_the_same_bytes_whenever_ddp_sends_weights_and_stay_identical():
    ranks.run(2, _both)


def _sharding():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (2,))
    with pytest.raises(RuntimeError, match="tensor parallelism cannot shard 8-bit weights"):
        distribute_tensor(quantized(Network()).table.weight, mesh, [Shard(0)])
    with pytest.raises(ValueError, match="convert it before fully_shard"):
        lowbit.quantize_weights(sharded := fully_shard(Network(), mesh=mesh))
    assert not any("int8" in name for name in lowbit.memory_report(sharded).recipes)


def test_tensor_parallelism_and_a_sharded_model_are_refused_by_name():
    ranks.run(2, _sharding)
