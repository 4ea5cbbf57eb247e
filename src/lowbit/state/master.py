"""Reading and writing a parameter together with its residual."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from lowbit.backends import kernel_for
from lowbit.backends.base import Job
from lowbit.backends.tensors import is_plain, plain_tensor
from lowbit.ir.expr import Graph
from lowbit.ir.layout import Layout
from lowbit.state import dtensors, live
from lowbit.state.entry import Entry
from lowbit.state.options import Precision
from lowbit.state.storage import full_precision
from lowbit.state.weight import Weight, join_graph, residual_for, split_graph

if TYPE_CHECKING:
    from lowbit.optim.base import Optimizer
    from lowbit.optim.hyperparameters import Group


@torch.no_grad()
def read(optimizer: Optimizer, param: torch.Tensor) -> torch.Tensor:
    entry, _ = _find(optimizer, param)
    weight, part = Weight.recognise(param.dtype, entry.residual), dtensors.local(param)
    if not weight.residual:
        return param.detach().to(full_precision(param.dtype), copy=True)
    [stored] = entry.residual.values()
    residual = plain_tensor(stored, stored.dtype, param.device, False)
    values = torch.empty(part.shape, dtype=torch.float32, device=param.device)
    _run(optimizer, join_graph(weight), part, residual, values)
    return dtensors.placed_like(values, param, param.shape)


@torch.no_grad()
def write(optimizer: Optimizer, param: torch.Tensor, values: torch.Tensor) -> None:
    entry, group = _find(optimizer, param)
    plain = isinstance(values, torch.Tensor) and is_plain(values)
    if not plain and not dtensors.is_placed_like(values, param):
        raise TypeError(
            "a master weight is a plain tensor, or is sharded as its parameter is, "
            f"not a {type(values).__name__}"
        )
    if values.shape != param.shape or (values.is_complex() and not param.is_complex()):
        raise ValueError(
            f"the values are {values.dtype} of shape {tuple(values.shape)}, "
            f"and the parameter is {param.dtype} of shape {tuple(param.shape)}"
        )
    weight, part = Weight.of(param.dtype, Precision.of(group).master_bits), dtensors.local(param)
    values = dtensors.part_of(values, param)
    if weight.residual:
        residual = residual_for(part.shape, param.device, weight.residual, {})
        single = plain_tensor(values, torch.float32, param.device, False)
        _run(optimizer, split_graph(weight), part, *residual.values(), single)
        state = live.state_of(optimizer, entry._replace(residual=residual), param)
        live.put(optimizer, param, group, state)
    elif param.dtype == full_precision(param.dtype):
        part.copy_(values)
    else:
        raise ValueError(f"a {param.dtype} parameter needs master_bits to hold more precision")
    torch.autograd.graph.increment_version(param)


def _find(optimizer: Optimizer, param: torch.Tensor) -> tuple[Entry, Group]:
    optimizer._refuse_inside_dense_state("reading or setting a master weight")
    optimizer._complete_groups()
    for number, i, listed in optimizer._numbered():
        if listed is param:
            group = optimizer.param_groups[i]
            return live.entry_for(optimizer, param, number, group), group
    raise ValueError("that tensor is not one of this optimizer's parameters")


def _run(optimizer: Optimizer, graph: Graph, *tensors: torch.Tensor) -> None:
    layout, backend = Layout.of(tensors[0].shape), optimizer.defaults["backend"]
    kernel = kernel_for(graph, tensors[0].device, backend, layout.row_length)
    kernel.run([Job(tensors, layout, {}, 0)])
