"""The scalars that our optimizers gave up to 0.2, which a user's subclass may read or replace."""

from functools import cache
from typing import Any

from lowbit.engine.scalars import Number, completed, names_in

_SAME = ("beta1", "beta2", "beta3", "momentum", "dampening", "alpha", "lr * weight_decay")
_FORMULAS = (
    *((f"1 - {x}", f"1 - {x}") for x in _SAME),
    ("1 - beta2", "_pow(step, beta2_decay)"),
    ("step_size", "lr / (1 + (step - 1) * lr_decay)"),
    ("relative step", "_min(lr, _pow(step, -0.5))"),
    ("added to squares", "eps1"),
    *((name, "eps2") for name in ("added to residuals", "least rms")),
)


@cache
def wants_released_scalars(kind: Any, base: type) -> bool:
    """Does the class derive from one of our algorithms, and override its rule or its scalars?"""
    algorithms = [x for x in kind.__mro__ if x is not base]
    return any(map(_is_ours, algorithms)) and not (_is_ours(kind.rule) and _is_ours(kind.scalars))


def _is_ours(definition: object) -> bool:
    return definition.__module__.startswith("lowbit.")


def released_scalars(given: dict[str, Number]) -> dict[str, Number]:
    usable = {name: formula for name, formula in _FORMULAS if names_in(formula) <= given.keys()}
    values = completed(dict(given), frozenset(usable.values()))
    return {name: values[formula] for name, formula in usable.items()}
