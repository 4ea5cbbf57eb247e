"""What needs a newer torch than the oldest that we support says so."""

import pytest
import ranks
import torch
from int8 import Network, quantized
from sharded import mesh_of
from torch.distributed.fsdp import fully_shard

import lowbit


def only_before(version):
    return pytest.mark.skipif(torch.__version__ >= version, reason=f"works from torch {version}")


@only_before("2.10")
def test_offload_model_names_the_torch_that_it_needs():
    with pytest.raises(ValueError, match=r"needs torch 2\.10"):
        lowbit.offload_model(Network(), blocks=["block"])
    assert not torch.distributed.is_initialized()


@ranks.on_the_cpu
@only_before("2.13")
def test_sharding_8_bit_weights_names_the_torch_that_it_needs(one_rank):
    with pytest.raises(RuntimeError, match=r"the FSDP2 of torch 2\.13"):
        fully_shard(quantized(Network()), mesh=mesh_of())
