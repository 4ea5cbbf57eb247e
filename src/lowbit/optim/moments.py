"""Adam's two moments, which LAMB, AdEMAMix and Muon's other groups keep too."""

import warnings

from lowbit.engine.rule import State
from lowbit.formats.base import Slot
from lowbit.formats.ratio import Ratio
from lowbit.ir.expr import Expr, fma, scalar
from lowbit.optim.hyperparameters import (
    Number,
    at_most,
    check_betas,
    check_sizes,
    number_of,
    warn_of_long_memory,
)
from lowbit.state.optimizer_view import Group
from lowbit.state.options import Precision
from lowbit.state.storage import EPS

MOMENTS = (Slot("exp_avg", over="exp_avg_sq"), Slot("exp_avg_sq", signed=False, squared=True))
# Compensation turns rounding errors into noise on the weight, of this many times their size.
_MOST_LATER_STEPS = 10.0


def update_moments(grad: Expr, state: State) -> tuple[Expr, Expr]:
    m = fma(scalar("1 - beta1"), grad, scalar("beta1") * state["exp_avg"])
    state["exp_avg"] = m
    return m, update_second_moment(grad, state)


def update_second_moment(grad: Expr, state: State) -> Expr:
    v = fma(scalar("1 - beta2") * grad, grad, scalar("beta2") * state["exp_avg_sq"])
    state["exp_avg_sq"] = v
    return v


def moment_scalars(group: Group, step: int) -> dict[str, Number]:
    """Adam's direction is correction * m / (sqrt(v) + eps).

    v's bias correction is moved out of the division, which the state then shares. A part of
    that ratio moves the weight by `later_steps` times itself, in units of lr, after this step.
    """
    lr, eps, decay = map(number_of, (group["lr"], group["eps"], group["weight_decay"]))
    beta1, beta2 = map(number_of, group["betas"][:2])
    root_bias = (1 - beta2**step) ** 0.5
    return {
        "lr": lr,
        "beta1": beta1,
        "beta2": beta2,
        "1 - beta1": 1 - beta1,
        "1 - beta2": 1 - beta2,
        "weight_decay": decay,
        "1 - lr * weight_decay": 1 - lr * decay,
        "root_bias": root_bias,
        "correction": root_bias / (1 - beta1**step),
        "later_steps": root_bias * later_steps(group, beta1),
        EPS: eps * root_bias,
    }


def later_steps(group: Group, beta1: Number) -> Number:
    """Two bits always round a block towards zero, so all that they lose must be made up."""
    steps = beta1 / (1 - beta1)
    return steps if group["bits"] == 2 else at_most(steps, _MOST_LATER_STEPS)


def check_moments(group: Group, betas: int = 2) -> None:
    check_betas(group, betas)
    check_sizes(group, "eps", "weight_decay")
    beta1, beta2 = map(float, group["betas"][:2])
    warn_of_long_memory(group, "betas[0]", beta1)
    # Where gradients stop, m / sqrt(v) is multiplied by beta1 / sqrt(beta2) at each step
    # until v reaches eps. From here on that comes to more than about 16 times.
    encoding = Precision.of(group).encoding
    if beta1**2.5 > beta2 and encoding and isinstance(encoding.format_for(MOMENTS[0]), Ratio):
        warnings.warn(
            f"with betas=({beta1:g}, {beta2:g}), m / sqrt(v) grows without bound where "
            f"gradients stop, and scheme={encoding.scheme!r} then loses that block's other "
            "momenta; use scheme='dynamic' or bits=32",
            stacklevel=3,
        )
