"""The values of a rule's scalars in one step.

The optimizer's `scalars` gives some by name. Every other name is a `Formula` in those, which is
compiled once. A value is a float, or a tensor if reading it would mean waiting for a device.
"""

import math
from collections.abc import Collection
from difflib import get_close_matches
from functools import cache
from types import CodeType
from typing import Any, TypeAlias

import torch
from torch import Tensor

from lowbit.backends.jobs import Scalars
from lowbit.checkpoint import VERSION_KEY
from lowbit.engine.params_to_step import ParamsToStep
from lowbit.engine.plan import Plan
from lowbit.engine.rule import IS_NEW
from lowbit.state.optimizer_view import Group
from lowbit.state.options import DEFAULTS

Number: TypeAlias = float | Tensor

_SWITCHES = ("maximize", "foreach", "fused", "capturable", "differentiable")
_NAMES_OF_ITEMS = {"betas": ("beta1", "beta2", "beta3"), "eps": ("eps1", "eps2")}


def as_float(value: Number) -> Number:
    """A hyperparameter as a float, unless reading it would mean waiting for a device."""
    if not isinstance(value, Tensor):
        return float(value)
    if value.is_cpu:
        return float(value.item())
    return value.detach().to(torch.promote_types(value.dtype, torch.float32))


def hyperparameters_of(group: Group, step: int) -> dict[str, Number]:
    """The group's numbers, those in its "betas" or in a pair of "eps", and the "step"."""
    found: dict[str, Number] = {}
    for key in _hyperparameter_keys(tuple(group)):
        if (kind := type(value := group[key])) is float:  # other tests take longer
            found[key] = value
        elif kind is bool or kind is int:
            found[key] = float(value)
        elif kind is not tuple and _is_one_number(value):
            found[key] = as_float(value)
        elif key in _NAMES_OF_ITEMS and hasattr(value, "__len__"):
            for name, x in zip(_NAMES_OF_ITEMS[key], value, strict=False):
                found[name] = x if type(x) is float else as_float(0.0 if x is None else x)
    found["step"] = step
    return found


@cache
def _hyperparameter_keys(keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if key not in (*DEFAULTS, *_SWITCHES, "params", VERSION_KEY)]


def _is_one_number(value: Any) -> bool:
    return hasattr(value, "__float__") and math.prod(getattr(value, "shape", ())) == 1


def scalars_for(
    todo: ParamsToStep, plan: Plan, group_index: int, step: int, has_new_slot: bool
) -> Scalars:
    """The scalars of one group at one step. They are worked out once, however many share them."""
    scalars = todo.known_scalars.get(key := (group_index, step, has_new_slot))
    if scalars is None:
        given = todo.view.algorithm.scalars(todo.groups[group_index], step)
        scalars = todo.known_scalars[key] = {**given, IS_NEW: float(has_new_slot)}
    if formulas := plan.needed_scalars.difference(scalars):
        try:
            scalars.update(evaluated(formulas, scalars))
        except (NameError, SyntaxError):
            raise _error_for_missing(todo.view.name, formulas, scalars) from None
    return scalars


def updated(scalars: Scalars, changes: Scalars, needed: Collection[str]) -> Scalars:
    """A copy with the changes, in which the needed formulas follow those."""
    found = {k: x for k, x in scalars.items() if names_in(k).isdisjoint(changes)} | {**changes}
    return found | evaluated(frozenset(needed).difference(found), found)


def evaluated(formulas: frozenset[str], given: Scalars) -> dict[str, Number]:
    """The value of each formula. As in a kernel, 1 / 0 is infinite and the root of -1 is NaN."""
    try:
        found: dict[str, Number] = eval(_compiled(formulas), _FUNCTIONS, given)
    except (ArithmeticError, ValueError):  # Python's floats raise there, and tensors do not
        tensors = {
            k: x if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float64, device="cpu")
            for k, x in given.items()
            if any(k in names_in(formula) for formula in formulas)
        }
        found = {k: as_float(x) for k, x in eval(_compiled(formulas), _FUNCTIONS, tensors).items()}
    return found


@cache
def _compiled(formulas: frozenset[str]) -> CodeType:
    return compile("{" + ", ".join(f"{x!r}: {x}" for x in formulas) + "}", "<formulas>", "eval")


@cache
def names_in(formula: str) -> frozenset[str]:
    """The scalars that it is made of. A name such as "step size" stands for itself."""
    try:
        return frozenset(compile(formula, "<formula>", "eval").co_names).difference(_FUNCTIONS)
    except SyntaxError:
        return frozenset([formula])


def _error_for_missing(optimizer: str, formulas: frozenset[str], given: Scalars) -> TypeError:
    name = min(name for formula in formulas for name in names_in(formula) if name not in given)
    known = sorted(filter(str.isidentifier, given))
    hint = "".join(f" Did you mean {x!r}?" for x in get_close_matches(name, known, 1))
    return TypeError(
        f"{optimizer}.scalars gives no {name!r}, which its rule uses; it gives {known}.{hint} Put "
        "a number of that name in the group, or add it to what super().scalars() returns"
    )


def smaller(a: Any, b: Any) -> Number:
    if type(a) is type(b) is float or not (isinstance(a, Tensor) or isinstance(b, Tensor)):
        return float(a if a < b else b)
    tensor, other = (a, b) if isinstance(a, Tensor) else (b, a)
    return torch.clamp(tensor, max=other)


def _power(a: Any, b: Any) -> Any:
    return a**b if isinstance(a, Tensor) or isinstance(b, Tensor) else math.pow(a, b)


def _where(condition: Any, a: Number, b: Number) -> Number:
    if isinstance(condition, Tensor) and not condition.is_cpu:
        return torch.where(condition, a, b)
    return a if condition else b


#: All that a formula can call: see `lowbit.ir.expr`.
_FUNCTIONS: dict[str, Any] = {
    "__builtins__": {},
    "_abs": abs,
    "_float": float,
    "_min": smaller,
    "_max": lambda a, b: -smaller(-a, -b),
    "_pow": _power,
    "_where": _where,
}
