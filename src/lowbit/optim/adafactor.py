"""Adafactor (Shazeer and Stern, arXiv 1804.04235), as torch has it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from lowbit.engine.rule import Rule, State, lerp, mean, rms
from lowbit.engine.scalars import Number, as_float, smaller
from lowbit.formats.base import Per, Slot
from lowbit.ir.expr import Expr, fma, maximum
from lowbit.optim.base import Optimizer, named_arguments
from lowbit.optim.hyperparameters import check_count, check_non_negative, check_range, check_real
from lowbit.state.optimizer_view import Group
from lowbit.state.options import Options
from lowbit.state.storage import EPS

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
        h = state.hyper
        eps, share = self.own_eps or h.eps, 1 - h.beta2
        if self.is_for_matrices:
            for slot in _OF_MATRICES:
                state[slot.name] = lerp(state[slot.name], mean(grad * grad, slot.per), share)
            overall = maximum(eps, mean(state["row_var"], Per.COLUMN))
            root = (state["row_var"] / overall).sqrt() * state["col_var"].sqrt()
        else:
            state["variance"] = lerp(state["variance"], grad * grad, share)
            root = state["variance"].sqrt()
        direction = grad / maximum(eps, root)
        size = maximum(h.eps2, rms(weight)) * h.relative_step
        size = size / maximum(1.0, rms(direction) / h.d)
        return fma(-size, direction, weight * (1 - h.lr * h.weight_decay))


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
        super().__init__(params, named_arguments(locals()), options)

    def check(self, group: Group) -> None:
        check_count(group, "eps", 2)
        check_range("eps[0]", 0 if group["eps"][0] is None else group["eps"][0])
        check_range("eps[1]", group["eps"][1])
        check_non_negative(group, "weight_decay", "d")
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

    def scalars(self, group: Group, step: int) -> dict[str, Number]:
        beta2 = 1 - step ** as_float(group["beta2_decay"])
        now = {"beta2": beta2, "relative_step": smaller(as_float(group["lr"]), step**-0.5)}
        return super().scalars(group | now, step) | {EPS: float(group["eps"][0] or 0)}
