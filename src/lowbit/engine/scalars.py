"""The values of a rule's scalars in one step.

The optimizer's `scalars` gives some by name. Every other name is a `Formula` in those, which is
compiled once. A value is a float, or a tensor if reading it would mean waiting for a device.
"""

import math
import re
from decimal import Decimal
from difflib import get_close_matches
from functools import cache, partial
from numbers import Real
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
_PLAIN_NUMBERS = frozenset([float, int, bool])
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
        value = group[key]
        if type(value) in _PLAIN_NUMBERS:  # other tests take longer
            found[key] = value
        elif type(value) is not tuple and _is_one_number(value):
            found[key] = as_float(value)
        elif key in _NAMES_OF_ITEMS and hasattr(value, "__len__"):
            for name, x in zip(_NAMES_OF_ITEMS[key], value):  # noqa: B905 (a keyword is slow)
                found[name] = x if type(x) is float else as_float(0.0 if x is None else x)
    found["step"] = step
    return found


@cache
def _hyperparameter_keys(keys: tuple[Any, ...]) -> list[str]:
    """The pairs come last, so that a stray "beta1" in a group does not replace theirs."""
    others = (*DEFAULTS, *_SWITCHES, "params", VERSION_KEY)
    own = (key for key in keys if isinstance(key, str) and key not in others)
    return sorted(own, key=_NAMES_OF_ITEMS.__contains__)


def _is_one_number(value: Any) -> bool:
    """A group may hold anything under keys of the user's own."""
    if hasattr(value, "item") and not isinstance(value, type):  # a tensor, or one of NumPy's
        kind = str(getattr(value, "dtype", ""))
        return math.prod(getattr(value, "shape", ())) == 1 and bool(
            re.search("float|int|bool", kind)
        )
    return isinstance(value, Real | Decimal)


def scalars_for(
    todo: ParamsToStep, plan: Plan, group_index: int, step: int, has_new_slot: bool
) -> Scalars:
    """The scalars of one group at one step. They are worked out once, however many share them."""
    scalars = todo.known_scalars.get(key := (group_index, step, has_new_slot))
    if scalars is None:
        given = todo.view.algorithm.scalars_for_rule(todo.groups[group_index], step)
        scalars = todo.known_scalars[key] = {**given, IS_NEW: float(has_new_slot)}
    try:
        return completed(scalars, plan.needed_scalars)
    except KeyError as error:
        name, known = error.args[0], sorted(filter(str.isidentifier, scalars))
        hint = "".join(f" Did you mean {x!r}?" for x in get_close_matches(name, known, 1))
        raise TypeError(
            f"{todo.view.name}.scalars gives no {name!r}, which its rule uses; it gives {known}."
            f"{hint} Put a number of that name in the group, or add it to super().scalars()"
        ) from None


def updated(scalars: Scalars, changes: Scalars, needed: frozenset[str]) -> Scalars:
    """A copy with the changes, in which the needed formulas follow those."""
    kept = {k: x for k, x in scalars.items() if names_in(k).isdisjoint(changes)}
    return completed({**kept, **changes}, needed)


def completed(scalars: dict[str, Number], needed: frozenset[str]) -> dict[str, Number]:
    """The same dict, with the formulas that it lacked. Raises KeyError for an unknown name.

    As in a kernel, 1 / 0 is infinite and the root of -1 is NaN.
    """
    try:
        _compiled(needed)(scalars)
    except (ArithmeticError, ValueError):  # Python's floats raise there, and tensors do not
        double = partial(torch.tensor, dtype=torch.float64, device="cpu")
        tensors = {k: x if isinstance(x, Tensor) else double(x) for k, x in scalars.items()}
        _compiled(needed)(tensors)
        scalars.update({name: as_float(tensors[name]) for name in needed.difference(scalars)})
    return scalars


@cache
def _compiled(needed: frozenset[str]) -> Any:
    """A function of a dict `s`, with lines like `if "-lr" not in s: s["-lr"] = -s["lr"]`."""
    lines, scope = ["def complete(s):", "    pass"], dict(_FUNCTIONS)
    for formula in sorted(needed):
        names = "|".join(map(re.escape, names_in(formula)))
        is_name = formula in names_in(formula) or not names
        value = f"s[{formula!r}]" if is_name else re.sub(rf"\b({names})\b", r"s['\1']", formula)
        lines.append(f"    if {formula!r} not in s: s[{formula!r}] = {value}")
    exec("\n".join(lines), scope)
    return scope["complete"]


@cache
def names_in(formula: str) -> frozenset[str]:
    """The scalars that it is made of. A name such as "step size" stands for itself."""
    try:
        return frozenset(compile(formula, "<formula>", "eval").co_names).difference(_FUNCTIONS)
    except SyntaxError:
        return frozenset([formula])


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
    "_abs": abs,
    "_float": float,
    "_min": smaller,
    "_max": lambda a, b: -smaller(-a, -b),
    "_pow": _power,
    "_where": _where,
}
