"""Adafactor (Shazeer and Stern, arXiv 1804.04235), as torch has it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lowbit.backends.jobs import Scalars
from lowbit.engine.rule import Rule, State, lerp, mean, rms
from lowbit.formats.base import Per, Slot
from lowbit.ir.expr import Expr, fma, maximum, scalar
from lowbit.optim.base import Optimizer
from lowbit.optim.hyperparameters import (
    at_most,
    check_count,
    check_range,
    check_real,
    check_sizes,
    numbers_of,
)
from lowbit.state.optimizer_view import Group
from lowbit.state.options import Options
from lowbit.state.storage import EPS

if TYPE_CHECKING:
    from typing_extensions import Unpack

_OF_MATRICES = (
    Slot("row_var", signed=False, per=Per.ROW),
    Slot("col_var", signed=False, per=Per.COLUMN),
)
_OF_VECTORS = (Slot("variance", signed=False, squared=True),)


@dataclass(frozen=True)
class AdafactorRule(Rule):
    is_for_matrices: bool = True
    #: Stands in for an `eps[0]` of None. It is 0 where the group gives one.
    own_eps: float = 0.0

    @property
    def slots(self) -> tuple[Slot, ...]:
        return _OF_MATRICES if self.is_for_matrices else _OF_VECTORS

    def for_parameter(self, param: Tensor, is_quantized: bool) -> Rule:
        """torch would give bf16 weights an eps of 0.008, which is far above most gradients."""
        is_double = self.own_eps and param.dtype == torch.float64
        return AdafactorRule(
            param.dim() > 1, torch.finfo(param.dtype).eps if is_double else self.own_eps
        )

    def update(self, weight: Expr, grad: Expr, state: State) -> Expr:
        eps, share = self.own_eps or scalar(EPS), scalar("1 - beta2")
        if self.is_for_matrices:
            for slot in _OF_MATRICES:
                state[slot.name] = lerp(state[slot.name], mean(grad * grad, slot.per), share)
            overall = maximum(eps, mean(state["row_var"], Per.COLUMN))
            root = (state["row_var"] / overall).sqrt() * state["col_var"].sqrt()
        else:
            state["variance"] = lerp(state["variance"], grad * grad, share)
            root = state["variance"].sqrt()
        direction = grad / maximum(eps, root)
        size = maximum(scalar("least rms"), rms(weight)) * scalar("relative step")
        size = size / maximum(1.0, rms(direction) / scalar("d"))
        return fma(-size, direction, weight * scalar("1 - lr * weight_decay"))


class Adafactor(Optimizer):
    """`torch.optim.Adafactor` as a fused kernel. At step t, with means over rows and columns:

        r = lerp(r, row means of g**2, t**beta2_decay), and likewise c
        u = g / max(sqrt(r * c / mean(r)), eps[0])
        w = w - min(lr, 1 / sqrt(t)) * max(eps[1], rms(w)) * u / max(1, rms(u) / d)

    A vector keeps a second moment for each element, which is the only state that `bits` shrinks.
    It takes `lowbit.options.Options` too. For the arguments that fine-tuning scripts use, see
    `lowbit.compat.transformers.Adafactor`.
    """

    slots = (*_OF_MATRICES, *_OF_VECTORS)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        hyperparameters = {
            "lr": lr,
            "beta2_decay": beta2_decay,
            "eps": eps,
            "d": d,
            "weight_decay": weight_decay,
            "foreach": foreach,
            "maximize": maximize,
        }
        super().__init__(params, hyperparameters, options)

    def check(self, group: Group) -> None:
        check_count(group, "eps", 2)
        check_range("eps[0]", 0 if group["eps"][0] is None else group["eps"][0])
        check_range("eps[1]", group["eps"][1])
        check_sizes(group, "weight_decay", "d")
        check_range("beta2_decay", group["beta2_decay"], signed=True)
        if group["beta2_decay"] > 0:
            raise ValueError(f"beta2_decay must be at most 0, not {group['beta2_decay']!r}")
        if group["d"] < 1:
            raise ValueError(f"d must be at least 1, not {group['d']!r}")

    def check_parameter_suits(self, param: Tensor, group: Group) -> None:
        check_real(param, "Adafactor")

    def rule(self, group: Group) -> Rule:
        has_none = group["eps"][0] is None
        return AdafactorRule(own_eps=torch.finfo(torch.float32).eps if has_none else 0.0)

    def scalars(self, group: Group, step: int) -> Scalars:
        lr, decay, d, power = numbers_of(group, "lr", "weight_decay", "d", "beta2_decay").values()
        return {
            "1 - beta2": step**power,
            "relative step": at_most(lr, step**-0.5),
            "1 - lr * weight_decay": 1 - lr * decay,
            "least rms": float(group["eps"][1]),
            "d": d,
            EPS: float(group["eps"][0] or 0),
        }
