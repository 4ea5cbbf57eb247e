"""LARS (You et al., arXiv 1708.03888)."""

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from lowbit.engine.rule import Momentum, Rule, State, rms, with_decay
from lowbit.ir.expr import Expr, fma, where
from lowbit.optim.base import Optimizer, named_arguments
from lowbit.optim.hyperparameters import check_non_negative, warn_of_long_memory
from lowbit.optim.sgd import SGD, SGDRule
from lowbit.state.optimizer_view import Group
from lowbit.state.options import Options


class LARSRule(SGDRule):
    @property
    def momentum(self) -> Momentum | None:
        buffer = super().momentum
        return buffer and buffer._replace(holds_lr=True)

    def update(self, weight: Expr, grad: Expr, state: State) -> Expr:
        h, w, g = state.hyper, rms(weight), rms(grad)
        trust = h.trust_coefficient * w / fma(h.weight_decay, w, g)
        trust = where(w.equals(0.0) | g.equals(0.0), 1.0, trust)
        move = h.lr * trust * with_decay(grad, weight)
        if self.has_momentum:
            buffer = state["momentum_buffer"] = fma(h.momentum, state["momentum_buffer"], move)
            move = fma(h.momentum, buffer, move) if self.nesterov else buffer
        return weight - move


class LARS(Optimizer):
    """LARS with low-bit momentum. With L2 norms over each tensor:

        r = trust_coefficient * |w| / (|g| + weight_decay * |w|)      (1 if |w| or |g| is zero)
        d = lr * r * (g + weight_decay * w)
        b = momentum * b + d
        w = w - (d + momentum * b if nesterov else b)

    As in the paper, lr goes into the momentum. It takes `lowbit.options.Options` too.
    """

    slots = SGD.slots

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        momentum: float = 0.9,
        weight_decay: float = 0,
        trust_coefficient: float = 1e-3,
        nesterov: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, named_arguments(locals()), options)

    def check(self, group: Group) -> None:
        check_non_negative(group, "momentum", "weight_decay", "trust_coefficient")
        warn_of_long_memory(group, "momentum", group["momentum"])

    def rule(self, group: Group) -> Rule:
        moving = bool(group["momentum"] != 0)
        return LARSRule(moving, moving and bool(group["nesterov"]))

    def dense_state_has_step(self, group: Group) -> bool:
        return False
