"""A sharded optimizer beside its twin in one process, given the same gradients."""

import copy

import torch
from table import assert_identical, params_of
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._pytree import tree_map_only

#: On 3 ranks: uneven, with a short last block, empty on one rank, a convolution, small, a vector.
SHAPES = [(37, 300), (2, 4096), (40, 16, 3, 3), (5, 7), (130,)]


def mesh_of(*sizes, names=None):
    return init_device_mesh(
        "cpu", sizes or (torch.distributed.get_world_size(),), mesh_dim_names=names
    )


class Tensors(nn.Module):
    def __init__(self, shapes=SHAPES, dtype=torch.float32):
        super().__init__()
        self.tensors = nn.ParameterList(torch.randn(s, dtype=dtype) * 0.01 for s in shapes)

    def forward(self):
        return sum(tensor.square().sum() for tensor in self.tensors)


def under_fsdp(model, mesh=None, **options):
    return fully_shard(copy.deepcopy(model), mesh=mesh or mesh_of(), **options)


def spread(tensor, mesh, placements):
    """Every rank has the same tensor. torch 2.6 cannot be told so, and sends the first rank's."""
    options = {} if torch.__version__ < "2.7" else {"src_data_rank": None}
    return distribute_tensor(tensor.detach().clone(), mesh, placements, **options)


def step_alike(*optimizers, steps=3):
    """Every rank draws the same whole gradients, and keeps its part."""
    for _ in range(steps):
        for same in zip(*map(params_of, optimizers), strict=True):
            grad = torch.randn(same[0].shape, dtype=same[0].dtype) + 0.3
            for param in same:
                sharded = isinstance(param, DTensor)
                param.grad = (
                    spread(grad, param.device_mesh, param.placements) if sharded else grad.clone()
                )
        for optimizer in optimizers:
            optimizer.step()


def whole(value):
    return tree_map_only(DTensor, DTensor.full_tensor, value)


def assert_same_run(sharded, single):
    assert_identical(whole(params_of(sharded)), params_of(single))
    assert_identical(whole(sharded.state_dict()["state"]), single.state_dict()["state"])
