"""What an algorithm is: a rule over full-precision values, which knows nothing of storage."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch

from lowbit.backends.base import Scalars
from lowbit.formats.base import Slot
from lowbit.ir.expr import Expr, block_sum, fma, scalar, where
from lowbit.state.storage import Storage

#: The scalar behind `State.is_new`.
IS_NEW = "a slot is new"


class State(dict[str, Expr]):
    """Each slot's value by name. A slot starts at zero.

    Attributes:
        eps: the scalar "eps", to add to the root of a squared slot before dividing by it.
        is_new: a condition that holds in the step in which a slot starts.
    """

    def __init__(self, storage: Storage) -> None:
        super().__init__(storage.decode())
        self.eps = storage.eps()
        self.is_new = scalar(IS_NEW) > 0.0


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


class TwoPassRule(Rule):
    """A rule that needs the whole tensor: a first pass, torch's operations, then `update`.

    Only `update` writes weight and state, so a failure before it leaves both as they were.
    """

    @abstractmethod
    def first_pass(self, weight: Expr, grad: Expr, state: State) -> Mapping[str, Expr]:
        """Values per element or per block, each of which goes into a scratch tensor."""

    @abstractmethod
    def between(self, scratch: dict[str, torch.Tensor], scalars: Scalars) -> Scalars:
        """By name, the further scalars and buffers that `update` reads.

        It gets the sum of each value per block, and the others whole, from all ranks.
        """


class NormRule(TwoPassRule):
    """A rule that needs only L2 norms of the whole tensor. It reads each as a scalar."""

    @abstractmethod
    def norms(self, weight: Expr, grad: Expr, state: State) -> Mapping[str, Expr]:
        """The values to take the norm of, by the name of its scalar."""

    def first_pass(self, weight: Expr, grad: Expr, state: State) -> Mapping[str, Expr]:
        return {name: block_sum(x * x) for name, x in self.norms(weight, grad, state).items()}

    def between(self, scratch: dict[str, torch.Tensor], scalars: Scalars) -> Scalars:
        return {name: squares.sqrt() for name, squares in scratch.items()}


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
