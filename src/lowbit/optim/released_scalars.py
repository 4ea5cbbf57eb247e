"""The scalars that our optimizers gave up to 0.2, which a user's subclass may read or replace."""

from collections.abc import Mapping
from typing import Any

from lowbit.engine.scalars import Number, completed, names_in

_SAME = ("beta1", "beta2", "beta3", "momentum", "dampening", "alpha", "lr * weight_decay")
_NEW_NAMES = {
    **{name: name.replace(" ", "_") for name in ("relative step", "step size", "new d")},
    **{"added to squares": "eps1", "added to residuals": "eps2", "least rms": "eps2"},
    **{"is active": "is_active", "least_norm": "eps"},
}
_FORMULAS = {
    **{f"1 - {x}": f"1 - {x}" for x in _SAME},
    **_NEW_NAMES,
    "gain of numerator": "is_active * d / d0 * step_size",
    "gain of s": "is_active * d / d0 * _where(safeguard_warmup, d, step_size)",
}


class _AsGiven(float):
    """A value that the subclass has left as it was."""


def wants_released_scalars(kind: Any, base: type) -> bool:
    """Does the class derive from one of our algorithms, and override its rule or its scalars?"""
    algorithms = [x for x in kind.__mro__ if x is not base]
    return any(map(_is_ours, algorithms)) and not (_is_ours(kind.rule) and _is_ours(kind.scalars))


def _is_ours(definition: object) -> bool:
    return definition.__module__.startswith("lowbit.")


def released_scalars(given: dict[str, Number]) -> dict[str, Number]:
    usable = {
        name: formula for name, formula in _FORMULAS.items() if names_in(formula) <= set(given)
    }
    values = completed(dict(given), frozenset(usable.values()))
    found = {name: values[formula] for name, formula in usable.items()}
    return {name: _AsGiven(x) if isinstance(x, int | float) else x for name, x in found.items()}


def renamed(scalars: Mapping[str, Number]) -> dict[str, Number]:
    """With what has been replaced under a released name put under today's too."""
    replaced = (name for name in _NEW_NAMES.keys() & scalars if type(scalars[name]) is not _AsGiven)
    return {**scalars, **{_NEW_NAMES[name]: scalars[name] for name in replaced}}
