"""The factored second moment that CAME has in common with transformers' Adafactor."""

from lowbit.engine.rule import State, ema, mean, rms
from lowbit.formats.base import Per, Slot
from lowbit.ir.expr import Expr, fma, maximum


def factor_slots(name: str) -> tuple[Slot, ...]:
    return (
        Slot(f"{name}_row", signed=False, per=Per.ROW, keepdim=False),
        Slot(f"{name}_col", signed=False, per=Per.COLUMN, keepdim=False),
    )


MOMENTUM = Slot("exp_avg")
WEIGHT_RMS = Slot("RMS", signed=False, per=Per.TENSOR, keepdim=False)
OF_MATRICES = factor_slots("exp_avg_sq")
OF_VECTORS = (Slot("exp_avg_sq", signed=False, squared=True),)


def average_in(state: State, slot: Slot, new: Expr, beta: Expr) -> Expr:
    state[slot.name] = ema(state[slot.name], new, beta)
    return state[slot.name]


def inverse_root(state: State, slots: tuple[Slot, ...], squares: Expr, beta: Expr) -> Expr:
    """Update the factors of the squares' average, and return 1 / sqrt of their product."""
    rows, columns = (average_in(state, x, mean(squares, x.per), beta) for x in slots)
    # The mean over a row can be 1e-30 and that of all rows huge, so their roots are divided.
    return (mean(rows, Per.COLUMN).sqrt() / rows.sqrt()) * (1.0 / columns.sqrt())


def clipped_direction(grad: Expr, state: State, is_matrix: bool) -> Expr:
    """The gradient over the root of its second moment, with an RMS of at most the threshold."""
    h = state.hyper
    squares = fma(grad, grad, h.eps1)
    if is_matrix:
        direction = grad * inverse_root(state, OF_MATRICES, squares, h.beta2)
    else:
        direction = grad / average_in(state, OF_VECTORS[0], squares, h.beta2).sqrt()
    return direction * (1.0 / maximum(1.0, rms(direction) / h.clip_threshold))
