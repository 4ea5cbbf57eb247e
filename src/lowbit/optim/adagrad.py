"""Adagrad."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from lowbit.engine.rule import Rule, State, with_decay
from lowbit.engine.scalars import Number, as_float
from lowbit.formats.base import Slot
from lowbit.ir.expr import Expr, fma, where
from lowbit.optim.base import Optimizer, named_arguments
from lowbit.optim.hyperparameters import check_non_negative, is_used
from lowbit.state import forms, live
from lowbit.state.keys import RESIDUAL_KEYS
from lowbit.state.optimizer_view import Group
from lowbit.state.options import Options, Precision


@dataclass(frozen=True)
class AdagradRule(Rule):
    decays: bool
    has_start: bool

    slots = (Slot("sum", signed=False, squared=True),)

    def update(self, weight: Expr, grad: Expr, state: State) -> Expr:
        h = state.hyper
        if self.decays:
            grad = with_decay(grad, weight)
        if self.has_start:
            state["sum"] += where(state.is_new, h.initial_accumulator_value, 0.0)
        state["sum"] = fma(grad, grad, state["sum"])
        return fma(-h.step_size, grad / (state["sum"].sqrt() + state.eps), weight)


class Adagrad(Optimizer):
    """`torch.optim.Adagrad` with a low-bit sum. At step t, with g the gradient plus decay * w:

        s = s + g**2      (s starts at initial_accumulator_value)
        w = w - lr / (1 + (t - 1) * lr_decay) * g / (sqrt(s) + eps)

    It takes torch's arguments and `lowbit.options.Options`. A sparse gradient is made dense.
    """

    slots = AdagradRule.slots
    name_in_bitsandbytes = "Adagrad"
    takes_sparse_gradients = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, named_arguments(locals()), options)

    def share_memory(self) -> None:
        """Start the sums now, in memory that child processes share, as torch's Adagrad does.

        They become 32-bit, since processes that step at once would mix up codes and scales.
        """
        view = self.current_view()
        view.refuse_inside_dense_state("share_memory()")
        if any(Precision.of(x.group).encoding_for(x.param) for x in view.members()):
            warnings.warn("share_memory() gives Adagrad 32-bit state", stacklevel=2)
        for group in self.param_groups:
            group["bits"] = 32
        for member in view.members():
            param, start = member.param, member.group["initial_accumulator_value"]
            if not live.entry_for(view, member).tensors:
                sums = torch.full_like(param, start * (1 + 1j if param.is_complex() else 1))
                live.put(view, member, {"sum": sums, "step": 0})
            entry = forms.as_wanted(view, member, live.entry_for(view, member))
            live.put(view, member, live.state_of(view, entry, param))
            if member.group["master_bits"]:  # a step that adds the residual would copy the sums
                self.set_master_weight(param, self.master_weight(param))
            for key in self.state[param].keys() & {"sum", *RESIDUAL_KEYS}:
                self.state[param][key].share_memory_()

    def check(self, group: Group) -> None:
        check_non_negative(group, "lr_decay", "weight_decay", "initial_accumulator_value", "eps")

    def rule(self, group: Group) -> Rule:
        return AdagradRule(
            is_used(group["weight_decay"]), is_used(group["initial_accumulator_value"])
        )

    def scalars(self, group: Group, step: int) -> dict[str, Number]:
        step_size = as_float(group["lr"]) / (1 + (step - 1) * as_float(group["lr_decay"]))
        return super().scalars(group | {"step_size": step_size}, step)
