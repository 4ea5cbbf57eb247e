"""Adam and AdamW."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from lowbit.backends.base import Scalars
from lowbit.expr import Expr, fma, maximum, scalar, where
from lowbit.formats.base import Slot
from lowbit.formats.ratio import Ratio
from lowbit.optim.base import Group, Optimizer, check_range, number_of, warn_of_long_memory
from lowbit.options import Options, Precision
from lowbit.step import Rule, State, with_decay
from lowbit.storage import EPS

if TYPE_CHECKING:
    from typing_extensions import Unpack

_SLOTS = (
    Slot("exp_avg", over="exp_avg_sq"),
    Slot("exp_avg_sq", signed=False, squared=True),
    Slot("max_exp_avg_sq", signed=False, squared=True, accumulates=False),
)
# Compensation turns rounding errors into noise on the weight, of this many times their size.
_MOST_LATER_STEPS = 10.0


@dataclass(frozen=True)
class AdamRule(Rule):
    decoupled: bool
    amsgrad: bool
    maximize: bool

    @property
    def slots(self) -> tuple[Slot, ...]:
        return _SLOTS if self.amsgrad else _SLOTS[:2]

    def update(self, weight: Expr, grad: Expr, state: State) -> Expr:
        if self.maximize:
            grad = -grad
        if self.decoupled:
            weight = weight * scalar("1 - lr * weight_decay")
        else:
            grad = with_decay(grad, weight)
        m = fma(scalar("1 - beta1"), grad, scalar("beta1") * state["exp_avg"])
        v = fma(scalar("1 - beta2") * grad, grad, scalar("beta2") * state["exp_avg_sq"])
        state["exp_avg"], state["exp_avg_sq"] = m, v
        if self.amsgrad:
            v = state["max_exp_avg_sq"] = maximum(state["max_exp_avg_sq"], v)
        return fma(-scalar("step_size"), m / (v.sqrt() + state.eps), weight)

    def compensate(self, weight: Expr, lost: Mapping[str, Expr], state: State) -> Expr:
        ratio = lost["exp_avg"]
        if self.amsgrad:
            own, peak = (state[slot.name].sqrt() + state.eps for slot in _SLOTS[1:])
            ratio = ratio * where(own < peak, own / peak, 1.0)
        return fma(-scalar("later_steps"), ratio, weight)


class Adam(Optimizer):
    """`torch.optim.Adam` with low-bit state. At step t, with g the gradient plus decay * w:

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        w = w - lr * (m / (1 - beta1**t)) / (sqrt(v / (1 - beta2**t)) + eps)

    It takes torch's arguments, and `bits`, `scheme`, `block_size`, `rounding`, `min_size`,
    `seed` and `backend`: see `lowbit.options.Options`. `foreach` and `fused` have no effect.
    """

    _slots = _SLOTS
    _signature_keys = ("lr", "betas", "eps", "weight_decay", "amsgrad")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        hyperparameters = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, hyperparameters, options)

    def _check_hyperparameters(self, group: Group) -> None:
        betas = group["betas"]
        if not hasattr(betas, "__len__") or len(betas) != 2:
            raise ValueError(f"betas must be a pair of numbers, not {betas!r}")
        for i, beta in enumerate(betas):
            check_range(f"betas[{i}]", beta, below=1)
        warn_of_long_memory(group, "betas[0]", betas[0])
        check_range("eps", group["eps"])
        check_range("weight_decay", group["weight_decay"])
        # Where gradients stop, m / sqrt(v) is multiplied by beta1 / sqrt(beta2) at each step
        # until v reaches eps. From here on that comes to more than about 16 times.
        beta1, beta2 = map(float, betas)
        encoding = Precision.of(group).encoding
        if beta1**2.5 > beta2 and encoding and isinstance(encoding.format_for(_SLOTS[0]), Ratio):
            warnings.warn(
                f"with betas=({beta1:g}, {beta2:g}), m / sqrt(v) grows without bound where "
                f"gradients stop, and scheme={encoding.scheme!r} then loses that block's other "
                "momenta; use scheme='dynamic' or bits=32",
                stacklevel=2,
            )

    def _rule(self, group: Group) -> Rule:
        switches = ("decoupled_weight_decay", "amsgrad", "maximize")
        return AdamRule(*(bool(group[key]) for key in switches))

    def _scalars(self, group: Group, step: int, fresh: bool) -> Scalars:
        lr, eps, decay = (number_of(group[key]) for key in ("lr", "eps", "weight_decay"))
        beta1, beta2 = map(number_of, group["betas"])
        root_bias = (1 - beta2**step) ** 0.5
        return {
            "beta1": beta1,
            "beta2": beta2,
            "1 - beta1": 1 - beta1,
            "1 - beta2": 1 - beta2,
            "weight_decay": decay,
            "1 - lr * weight_decay": 1 - lr * decay,
            # v's bias correction is moved out of the division, which the state then shares.
            "step_size": lr * root_bias / (1 - beta1**step),
            "later_steps": lr * root_bias * _at_most(beta1 / (1 - beta1), _MOST_LATER_STEPS),
            EPS: eps * root_bias,
        }


def _at_most(value: float | Tensor, limit: float) -> float | Tensor:
    return value.clamp(max=limit) if isinstance(value, Tensor) else min(value, limit)


class AdamW(Adam):
    """`torch.optim.AdamW` with low-bit state: `Adam`, with the decay applied to the weight.

    >>> import lowbit, torch
    >>> model = torch.nn.Linear(512, 512, bias=False)
    >>> optimizer = lowbit.AdamW(model.parameters(), lr=3e-4)
    >>> model(torch.randn(4, 512)).square().mean().backward()
    >>> optimizer.step()
    >>> tensors = filter(torch.is_tensor, optimizer.state[model.weight].values())
    >>> round(sum(tensor.nbytes for tensor in tensors) / model.weight.numel(), 2)
    2.05
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = True,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
            **options,
        )

    def _check_hyperparameters(self, group: Group) -> None:
        super()._check_hyperparameters(group)
        if not group["decoupled_weight_decay"] and group["weight_decay"] != 0:
            raise ValueError("decoupled_weight_decay=False belongs to Adam, and this is AdamW")
        group["decoupled_weight_decay"] = True  # with no decay, Adam's checkpoint is as good
