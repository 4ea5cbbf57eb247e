"""CAME (Luo et al., arXiv 2307.02047)."""

from dataclasses import dataclass

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from lowbit.engine.rule import Rule, State, rms
from lowbit.engine.scalars import Number
from lowbit.formats.base import Slot
from lowbit.ir.expr import Expr, fma
from lowbit.optim import transformers_adafactor as adafactor
from lowbit.optim.base import Optimizer, named_arguments
from lowbit.optim.hyperparameters import (
    check_betas,
    check_non_negative,
    check_non_negative_pair,
    check_positive,
    check_real,
    warn_of_long_memory,
)
from lowbit.optim.transformers_adafactor import MOMENTUM, OF_MATRICES, OF_VECTORS, WEIGHT_RMS
from lowbit.state.optimizer_view import Group
from lowbit.state.options import Options
from lowbit.state.storage import EPS

_INSTABILITY = adafactor.factor_slots("exp_avg_res")


@dataclass(frozen=True)
class CAMERule(Rule):
    is_for_matrices: bool = True

    @property
    def slots(self) -> tuple[Slot, ...]:
        second = (*OF_MATRICES, *_INSTABILITY) if self.is_for_matrices else OF_VECTORS
        return (MOMENTUM, *second, WEIGHT_RMS)

    def for_parameter(self, param: Tensor, is_quantized: bool) -> Rule:
        return CAMERule(param.dim() > 1)

    def update(self, weight: Expr, grad: Expr, state: State) -> Expr:
        h = state.hyper
        state[WEIGHT_RMS.name] = rms(weight)  # the reference keeps it, and programs log it
        direction = adafactor.clipped_direction(grad, state, self.is_for_matrices)
        move = momentum = adafactor.average_in(state, MOMENTUM, direction, h.beta1)
        if self.is_for_matrices:
            residual = direction - momentum
            squares = fma(residual, residual, h.eps2)
            move = momentum * adafactor.inverse_root(state, _INSTABILITY, squares, h.beta3)
        return fma(-h.lr, move, weight * (1 - h.lr * h.weight_decay))


class CAME(Optimizer):
    """`came_pytorch.CAME` with a low-bit momentum. With F for a factored moving average:

        u = g / sqrt(F(g**2 + eps[0])), scaled to an RMS of at most clip_threshold
        m = beta1 * m + (1 - beta1) * u
        w = w - lr * (m / sqrt(F((u - m)**2 + eps[1])) + weight_decay * w)

    A vector's average is not factored, and its step is m alone. `lr` must be given. It takes
    `lowbit.options.Options` too.
    """

    slots = (MOMENTUM, *OF_MATRICES, *_INSTABILITY, *OF_VECTORS, WEIGHT_RMS)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        eps: tuple[float, float] = (1e-30, 1e-16),
        clip_threshold: float = 1.0,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        weight_decay: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, named_arguments(locals()), options)

    def check(self, group: Group) -> None:
        check_betas(group, 3)
        check_non_negative_pair(group, "eps")
        check_positive(group, "clip_threshold")
        check_non_negative(group, "weight_decay")
        warn_of_long_memory(group, "betas[0]", group["betas"][0])

    def check_parameter_suits(self, param: Tensor, group: Group) -> None:
        check_real(param, "CAME")

    def rule(self, group: Group) -> Rule:
        return CAMERule()

    def scalars(self, group: Group, step: int) -> dict[str, Number]:
        return super().scalars(group, step) | {EPS: 0.0}
