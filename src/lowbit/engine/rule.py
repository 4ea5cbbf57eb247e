"""What an algorithm is: a rule over full-precision values, which knows nothing of storage."""

from __future__ import annotations

import inspect
import keyword
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any, ClassVar, NamedTuple

import torch

from lowbit.backends.jobs import Scalars
from lowbit.formats.base import Per, Slot
from lowbit.ir.expr import (
    Buffer,
    Expr,
    Formula,
    const,
    fma,
    load,
    reduction_of_matrix,
    scalar,
    where,
)
from lowbit.state.storage import Storage

#: The scalar behind `State.is_new`.
IS_NEW = "a slot is new"
#: The name of the values that a `MatrixRule` transforms.
MATRIX = "matrix"


class Hyperparameters:
    """The numbers that the optimizer's `scalars` gives, as attributes: `h.lr`, `h.step`.

    Arithmetic on these alone is left out of the kernel, and done on the host in float64.
    """

    def __getattr__(self, name: str) -> Expr:
        if name.startswith("_") or not name.isidentifier() or keyword.iskeyword(name):
            raise AttributeError(f"{name!r} cannot be a hyperparameter's name; use scalar()")
        return scalar(Formula(name))


class State(dict[str, Expr]):
    """The value of each slot, by name. A slot starts at zero.

    Attributes:
        hyper: the hyperparameters, such as `hyper.lr`, `hyper.beta1` and `hyper.step`.
        eps: the scalar "eps", to add to the root of a squared slot before dividing by it.
        is_new: a condition that holds in the step in which a slot starts.
        old_weight: the weight before this step, for `Rule.compensate`.
    """

    hyper = Hyperparameters()

    def __init__(self, storage: Storage, old_weight: Expr) -> None:
        super().__init__(storage.decode())
        self.eps = storage.eps()
        self.is_new = scalar(IS_NEW) > 0.0
        self.old_weight = old_weight


class Momentum(NamedTuple):
    """A slot that moves the weight in proportion to itself: see `feedback`.

    In each step it is multiplied by its decay, and moves the weight by -lr * gain * slot / divisor.

    Attributes:
        slot: its name.
        decay: the name of that scalar.
        gain: as above, without the factors that the last two attributes add.
        usual_size: of gain * slot / divisor. None if it is of the order of the gradient.
        holds_lr: lr is a factor of what goes into the slot, and not of what comes out.
        is_nesterov: the decay is a factor of what comes out.
        corrects_bias: what comes out at step t is divided by 1 - decay**t.
    """

    slot: str
    decay: str
    gain: Expr = const(1.0)
    usual_size: Expr | None = None
    holds_lr: bool = False
    is_nesterov: bool = False
    corrects_bias: bool = False


class Rule(ABC):
    """An update, one element at a time. It is traced once, and runs as a fused kernel.

    Rules of one class with equal attributes share their kernels. So attributes are the switches
    that change the arithmetic; numbers come in at run time, through `state.hyper`.
    """

    _python_slots: ClassVar[tuple[str, ...]] = ()  # attributes that `vars` does not list

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        own = [name for name, x in vars(cls).items() if inspect.ismemberdescriptor(x)]
        cls._python_slots = (*cls._python_slots, *own)
        if is_dataclass(cls) and "__eq__" not in vars(cls):
            # The one that it inherits would compare only its parent's fields.
            cls.__eq__ = Rule.__eq__

    @property
    def trains_with_2_bits(self) -> bool:
        return False

    @property
    @abstractmethod
    def slots(self) -> tuple[Slot, ...]:
        """The slots that it uses. A class attribute will do."""

    @abstractmethod
    def update(self, weight: Expr, grad: Expr, state: State) -> Expr:
        """Return the new weight, and put each slot's new value in `state`."""

    def compensate(self, weight: Expr, lost: Mapping[str, Expr], state: State) -> Expr:
        """Move the new weight now, as what was rounded away would have over later steps.

        `lost` has that part of each slot that is `over` another, divided by that one's root +
        eps. It is given only where codes are coarse. Other slots get none: with no divisor to
        bound it, the move raises the next gradient and so the next move, and can diverge.
        """
        return weight

    @property
    def momentum(self) -> Momentum | None:
        """The slot that can take an 8-bit weight's rounding error, if there is one.

        A momentum that also goes into a sign, a norm, a variance or a limit cannot.
        """
        return None

    def momentum_divisor(self, state: State) -> Expr:
        """What the `momentum` is divided by, after the update."""
        return const(1.0)

    def for_parameter(self, param: torch.Tensor, is_quantized: bool) -> Rule:
        """The rule that this parameter gets. It may depend on its shape and dtype, and no more."""
        return self

    def _attributes(self) -> dict[str, Any]:
        return vars(self) | {name: getattr(self, name, None) for name in self._python_slots}

    def __eq__(self, other: Any) -> bool:
        return type(self) is type(other) and self._attributes() == other._attributes()

    def __hash__(self) -> int:
        return hash((type(self), *self._attributes().values()))


class TotalsRule(Rule):
    """A rule that needs sums over all the optimizer's parameters before any of them can step.

    The optimizer's `scalars_from_totals` hands them on to `update`.
    """

    @abstractmethod
    def totals(self, weight: Expr, grad: Expr, state: State) -> Mapping[str, Expr]:
        """The values to add up, by the name of their total."""


class MatrixRule(Rule):
    """A rule that transforms a matrix as a whole. A 3-D parameter is a stack of matrices.

    Where a matrix is sharded, one rank transforms it for all.
    """

    matrix_dtype: ClassVar[torch.dtype]

    @abstractmethod
    def matrix(self, weight: Expr, grad: Expr, state: State) -> Expr:
        """The elements of the matrix to transform."""

    @abstractmethod
    def transform(self, matrix: torch.Tensor, scalars: Scalars) -> torch.Tensor:
        """A matrix of the same shape and dtype. It may overwrite the one that it is given."""

    @abstractmethod
    def scalars_for_shape(self, rows: int, columns: int, scalars: Scalars) -> Scalars:
        """Further hyperparameters for `update`."""

    @property
    def transformed(self) -> Expr:
        """The result of `transform`, for `update` to use."""
        return load(Buffer(MATRIX, self.matrix_dtype))


class Mean(NamedTuple):
    """The detail of a node that `mean` or `rms` has made."""

    per: Per
    is_root: bool


def mean(x: Expr, per: Per = Per.TENSOR) -> Expr:
    """The mean of each row, of each column or of the whole tensor, over all its shards.

    Rows and columns are the last two dimensions, and a vector is one row. The mean per column of
    a value per row is one value for each matrix.
    """
    return _reduced(x, Mean(per, is_root=False))


def rms(x: Expr, per: Per = Per.TENSOR) -> Expr:
    """The root of the `mean` of the squares."""
    return _reduced(x * x, Mean(per, is_root=True))


def _reduced(x: Expr, detail: Mean) -> Expr:
    if not isinstance(x, Expr) or x.kind != "float":
        raise TypeError("a mean is of a float expression; for a condition, use where(x, 1.0, 0.0)")
    if detail.per not in (Per.ROW, Per.COLUMN, Per.TENSOR):
        raise TypeError(f"a mean is per Per.ROW, Per.COLUMN or Per.TENSOR, not {detail.per!r}")
    return reduction_of_matrix(x, detail)


def with_decay(grad: Expr, weight: Expr) -> Expr:
    """grad + weight_decay * weight. With no decay, an infinite weight (a mask) adds no NaN."""
    decay = State.hyper.weight_decay
    return where(decay.equals(0.0), grad, fma(weight, decay, grad))


def ema(average: Expr, new: Expr, beta: Expr) -> Expr:
    """The next value of an exponential moving average: beta * average + (1 - beta) * new."""
    return fma(1 - beta, new, beta * average)


def ema_of_squares(average: Expr, new: Expr, beta: Expr) -> Expr:
    """The `ema` of new**2. It scales before it squares, as torch does, and so overflows later."""
    return fma((1 - beta) * new, new, beta * average)


def lerp(start: Expr, end: Expr, share: Expr) -> Expr:
    """start + share * (end - start), from the nearer end, so it rounds as `torch.lerp` does."""
    if isinstance(getattr(share, "detail", None), Formula):  # torch takes 1 from a rounded share
        share = scalar(str(share.detail))
    early = share < 0.5
    return fma(where(early, share, share - 1.0), end - start, where(early, start, end))


def sign(x: Expr) -> Expr:
    """-1, 0 or 1. NaN stays NaN."""
    return where(x > 0.0, 1.0, where(x < 0.0, -1.0, x))
