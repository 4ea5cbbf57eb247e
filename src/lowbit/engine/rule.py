"""What an algorithm is: a rule over full-precision values, which knows nothing of storage."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import torch

from lowbit.backends.jobs import Scalars
from lowbit.formats.base import Per, Slot
from lowbit.ir.expr import Buffer, Expr, Level, fma, load, scalar, where
from lowbit.state.storage import Storage

#: The scalar behind `State.is_new`.
IS_NEW = "a slot is new"
#: The name of the values that a `MatrixRule` transforms.
MATRIX = "matrix"


class State(dict[str, Expr]):
    """The value of each slot per element, by name. A slot starts at zero.

    Attributes:
        eps: the scalar "eps", to add to the root of a squared slot before dividing by it.
        is_new: a condition that holds in the step in which a slot starts.
    """

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage.decode())
        self.eps = storage.eps()
        self.is_new = scalar(IS_NEW) > 0.0
        self._dtype = storage.dtype

    def computed(self, name: str, per: Per, dtype: torch.dtype | None = None) -> Expr:
        """What a `TwoPassRule` has returned from `between` under that name."""
        level = Level.TENSOR if per is Per.TENSOR else Level.ELEMENT
        return load(Buffer(name, dtype or self._dtype, level))


class Rule(ABC):
    """An update, one element at a time. It is traced once, and runs as a fused kernel.

    Rules of one class with equal attributes share their kernels. So attributes are the switches
    that change the arithmetic; numbers come in at run time, through `scalar`.
    """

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

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((type(self), *vars(self).values()))


class Sum(NamedTuple):
    """The sum of an expression over each row, each column or the whole tensor.

    With `Per.ELEMENT` nothing is added up, and the rule gets the values as they are.
    """

    of: Expr
    per: Per


class TwoPassRule(Rule):
    """A rule that needs more than one element: a first pass, torch's operations, then `update`.

    Weight and state change only with `update`, so a failure before it leaves both as they were.
    """

    @abstractmethod
    def first_pass(self, weight: Expr, grad: Expr, state: State) -> Mapping[str, Sum]:
        """The sums that it needs, by name."""

    @abstractmethod
    def between(self, values: dict[str, torch.Tensor], scalars: Scalars) -> Scalars:
        """By name, what `update` reads with `State.computed`, and any further scalars.

        It gets the sums and the old values of its slots per row, column or tensor, in the shapes
        of `Per.shape_for`, and returns those slots' new values too. All are whole, on all ranks.

        If it has only sums per tensor and no such slot, one call serves many parameters. Each
        value is then a vector with an entry for each of them, and so may a scalar be.
        """


class NormRule(TwoPassRule):
    """A rule that needs only L2 norms of the whole tensor. It reads them with `State.computed`."""

    @abstractmethod
    def norms(self, weight: Expr, grad: Expr, state: State) -> Mapping[str, Expr]:
        """The values to take the norm of, by the name of that norm."""

    def first_pass(self, weight: Expr, grad: Expr, state: State) -> Mapping[str, Sum]:
        return {name: Sum(x * x, Per.TENSOR) for name, x in self.norms(weight, grad, state).items()}

    def between(self, values: dict[str, torch.Tensor], scalars: Scalars) -> Scalars:
        return {name: squares.sqrt() for name, squares in values.items()}


class MatrixRule(TwoPassRule):
    """A rule that transforms a matrix as a whole. A 3-D parameter is a stack of matrices.

    `update` reads the result with `State.computed(MATRIX, Per.ELEMENT, matrix_dtype)`. Where a
    matrix is sharded, one rank transforms it for all.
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
        """Further scalars for `update`."""

    def first_pass(self, weight: Expr, grad: Expr, state: State) -> Mapping[str, Sum]:
        return {MATRIX: Sum(self.matrix(weight, grad, state), Per.ELEMENT)}

    def between(self, values: dict[str, torch.Tensor], scalars: Scalars) -> Scalars:
        """Its matrix, or its whole matrices of a stack, are in `matrix_dtype`."""
        matrices = values.pop(MATRIX)
        if matrices.dim() == 2:
            return {MATRIX: self.transform(matrices, scalars)}
        for matrix in matrices:
            matrix.copy_(self.transform(matrix, scalars))
        return {MATRIX: matrices}


def with_decay(grad: Expr, weight: Expr) -> Expr:
    """grad + weight_decay * weight. With no decay, an infinite weight (a mask) adds no NaN."""
    decay = scalar("weight_decay")
    return where(decay.equals(0.0), grad, fma(weight, decay, grad))


def lerp(start: Expr, end: Expr, share: Expr) -> Expr:
    """start + share * (end - start), from the nearer end, so it rounds as `torch.lerp` does."""
    early = share < 0.5
    return fma(where(early, share, share - 1.0), end - start, where(early, start, end))


def sign(x: Expr) -> Expr:
    """-1, 0 or 1. NaN stays NaN."""
    return where(x > 0.0, 1.0, where(x < 0.0, -1.0, x))
