"""Reading and writing a parameter together with its residual."""

import torch

from lowbit.backends import kernel_for
from lowbit.backends.jobs import Job
from lowbit.backends.tensors import is_plain, plain_tensor
from lowbit.formats.weights import WEIGHT
from lowbit.ir.expr import Graph
from lowbit.ir.layout import Layout
from lowbit.sharding import dtensors
from lowbit.state import live
from lowbit.state.entry import Entry
from lowbit.state.int8.tensor import int8_part, is_int8
from lowbit.state.optimizer_view import ListedParam, OptimizerView
from lowbit.state.options import Precision
from lowbit.state.storage import full_precision
from lowbit.state.weight import MASTER, Weight, join_graph, residual_for, split_graph


def member_for(view: OptimizerView, param: torch.Tensor) -> ListedParam:
    view.refuse_inside_dense_state("reading or setting a master weight")
    for member in view.listed():
        if member.param is param:
            return member
    raise ValueError("that tensor is not one of this optimizer's parameters")


def read(view: OptimizerView, member: ListedParam) -> torch.Tensor:
    values = own_part(view, member.param, live.entry_for(view, member))
    return dtensors.placed_like(values, member.param, member.param.shape)


@torch.no_grad()
def own_part(view: OptimizerView, param: torch.Tensor, entry: Entry) -> torch.Tensor:
    """A copy of this rank's part of the weight, with the entry's residual if it has one."""
    if (int8 := int8_part(param)) is not None:
        return int8.decoded(full_precision(param.dtype))
    weight, part = Weight.recognise(param, entry.residual), dtensors.local(param)
    if not weight.residual:
        return part.detach().to(full_precision(param.dtype), copy=True)
    residual = {k: plain_tensor(x, x.dtype, param.device, False) for k, x in entry.residual.items()}
    values = torch.empty(part.shape, dtype=torch.float32, device=param.device)
    _run(join_graph(weight), {WEIGHT: part, **residual, MASTER.name: values}, view.backend)
    return values


@torch.no_grad()
def write_own_part(
    view: OptimizerView, param: torch.Tensor, entry: Entry, values: torch.Tensor
) -> None:
    """The other way, rounded to nearest. The entry's residual is overwritten where it lies."""
    weight = Weight.recognise(param, entry.residual)
    if weight.residual:
        residual = _split(view, param, weight, values)
        entry.residual[weight.residual.key].copy_(residual[weight.residual.key])
    else:
        dtensors.local(param).copy_(values)
    torch.autograd.graph.increment_version(param)


def _split(
    view: OptimizerView, param: torch.Tensor, weight: Weight, values: torch.Tensor
) -> dict[str, torch.Tensor]:
    """Write the weight, and return the residual."""
    part = dtensors.local(param)
    residual = residual_for(part.shape, param.device, weight.residual, {})
    single = plain_tensor(values, torch.float32, param.device, False)
    _run(split_graph(weight), {WEIGHT: part, **residual, MASTER.name: single}, view.backend)
    return residual


@torch.no_grad()
def write(view: OptimizerView, member: ListedParam, values: torch.Tensor) -> None:
    param, entry = member.param, live.entry_for(view, member)
    if is_int8(param):
        raise ValueError("an 8-bit weight has no master weight; use the model's load_state_dict")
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
    weight = Weight.of(param.dtype, Precision.of(member.group).master_bits)
    part, values = dtensors.local(param), dtensors.part_of(values, param)
    if weight.residual:
        residual = _split(view, param, weight, values)
        state = live.state_of(view, entry._replace(residual=residual), param)
        live.put(view, member, state)
    elif param.dtype == full_precision(param.dtype):
        part.copy_(values)
    else:
        raise ValueError(
            f"a {param.dtype} parameter needs master_bits to hold more precision; give its group "
            "master_bits=24 or 32"
        )
    torch.autograd.graph.increment_version(param)


def _run(graph: Graph, tensors: dict[str, torch.Tensor], backend: str) -> None:
    layout, device = Layout.of(tensors[WEIGHT].shape), tensors[WEIGHT].device
    kernel_for(graph, device, backend, layout.row_length).run([Job(tensors, layout)])
