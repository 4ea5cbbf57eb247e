"""Reading and writing a parameter together with its residual."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from lowbit.backends import kernel_for
from lowbit.backends.base import Job
from lowbit.checkpoint.entry import Entry, is_plain
from lowbit.expr import Graph
from lowbit.layout import Layout
from lowbit.optim.hyperparameters import Group
from lowbit.optim.plan import check_parameter
from lowbit.options import Precision
from lowbit.recode import plain_tensor
from lowbit.storage import full_precision
from lowbit.weight import Weight, join_graph, residual_for, split_graph

if TYPE_CHECKING:
    from lowbit.optim.base import Optimizer


@torch.no_grad()
def read(optimizer: Optimizer, param: torch.Tensor) -> torch.Tensor:
    entry, _ = _find(optimizer, param)
    weight = Weight.recognise(param.dtype, entry.residual)
    if not weight.residual:
        return param.detach().to(full_precision(param.dtype), copy=True)
    residual = plain_tensor(
        entry.residual[weight.residual.key], weight.residual.dtype, param.device, False
    )
    values = torch.empty(param.shape, dtype=torch.float32, device=param.device)
    _run(optimizer, join_graph(weight), param, residual, values)
    return values


@torch.no_grad()
def write(optimizer: Optimizer, param: torch.Tensor, values: torch.Tensor) -> None:
    entry, group = _find(optimizer, param)
    if not isinstance(values, torch.Tensor) or not is_plain(values):
        raise TypeError(f"a master weight is a plain tensor, not a {type(values).__name__}")
    if values.shape != param.shape or (values.is_complex() and not param.is_complex()):
        raise ValueError(
            f"the values are {values.dtype} of shape {tuple(values.shape)}, "
            f"and the parameter is {param.dtype} of shape {tuple(param.shape)}"
        )
    weight = Weight.of(param.dtype, Precision.of(group).master_bits)
    if not weight.residual:
        if param.dtype != full_precision(param.dtype):
            raise ValueError(f"a {param.dtype} parameter needs master_bits to hold more precision")
        param.copy_(values)
        return
    residual = residual_for(param, weight.residual, {})
    single = plain_tensor(values, torch.float32, param.device, False)
    _run(optimizer, split_graph(weight), param, *residual.values(), single)
    optimizer.state[param] = entry._replace(residual=residual).to_state(param)


def _find(optimizer: Optimizer, param: torch.Tensor) -> tuple[Entry, Group]:
    for number, i, listed in optimizer._numbered():
        if listed is param:
            check_parameter(param)
            group = optimizer.param_groups[i]
            return optimizer._entry_for(param, number, group), group
    raise ValueError("that tensor is not one of this optimizer's parameters")


def _run(optimizer: Optimizer, graph: Graph, *tensors: torch.Tensor) -> None:
    layout, backend = Layout.of(tensors[0].shape), optimizer.defaults["backend"]
    kernel = kernel_for(graph, tensors[0].device, backend, layout.row_length)
    kernel.run([Job(tensors, layout, {}, 0)])
