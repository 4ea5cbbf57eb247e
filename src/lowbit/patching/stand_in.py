"""A class that passes for another library's optimizer class, and builds one of ours."""

from __future__ import annotations

import copyreg
import inspect
import pkgutil
from abc import ABCMeta
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from lowbit.optim.base import Optimizer
from lowbit.state.options import DEFAULTS, FACTORED

#: From the arguments that were given, by name, to our optimizer or else None.
Build: TypeAlias = Callable[[dict[str, Any]], Optimizer | None]

#: Our `defaults` may hold these where an original's do not. The switches are then off.
_OWN_OPTIONS = (*DEFAULTS, FACTORED)
_OWN_HYPERPARAMETERS = ("decoupled_weight_decay", "betas")
_SWITCHES = ("maximize", "capturable", "differentiable", "foreach", "fused")

# It derives from `ABCMeta`, so a stand-in's subclass can have abstract bases and protocols.
if TYPE_CHECKING:
    _ProtocolMeta = ABCMeta
else:
    _ProtocolMeta = type(Protocol)


class StandIn(_ProtocolMeta):
    """The class of stand-ins. Each is a subclass of its original, with the same name.

    So a program's own subclasses behave as they would without the patch, and so does an instance
    that we have declined to replace.
    """

    @staticmethod
    def is_one(kind: type) -> bool:
        """A subclass of a stand-in is not one."""
        return isinstance(kind, StandIn) and "lowbit_build" in vars(kind)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if kwargs.keys() >= DEFAULTS.keys():  # as in `SGD(params, **old.defaults)`
            kwargs = _without_our_defaults(kwargs, cls)
        if not StandIn.is_one(cls) or cls.changed_methods:
            return super().__call__(*args, **kwargs)
        signature = cls.__signature__
        bound = signature.bind(*args, **kwargs)
        bound.arguments["params"] = _readable_twice(bound.arguments["params"])
        arguments = dict(bound.arguments)
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                arguments |= arguments.pop(name, {})
        if (ours := vars(cls)["lowbit_build"](arguments)) is None:
            return super().__call__(*bound.args, **bound.kwargs)
        ours.stands_for = tuple(map(_name_of, cls.__mro__))
        return ours

    def __instancecheck__(cls, instance: Any) -> bool:
        """Ours counts as an instance of the class that the program has asked for."""
        is_ours = StandIn.is_one(cls) and isinstance(instance, Optimizer)
        return issubclass(type(instance), cls) or (is_ours and _name_of(cls) in instance.stands_for)

    def __subclasscheck__(cls, subclass: type) -> bool:
        if StandIn.is_one(cls):
            return issubclass(subclass, cls.__mro__[1])
        return super().__subclasscheck__(subclass)

    @property
    def changed_methods(cls) -> list[str]:
        """Those that the program has replaced on a stand-in. Ours would never call them."""
        functions = {name: x for name, x in vars(cls).items() if inspect.isfunction(x)}
        original = cls.__mro__[1]
        return [
            x for x, f in functions.items() if _bare(f) is not _bare(getattr(original, x, None))
        ]

    @property
    def __signature__(cls) -> inspect.Signature:
        """Programs read it to see which arguments to pass, and would get that of `__call__`."""
        signature = inspect.signature(inspect.getattr_static(cls, "__init__"))
        return signature.replace(parameters=list(signature.parameters.values())[1:])


def stand_in_for(original: type, build: Build) -> type:
    copied = {key: getattr(original, key) for key in ("__module__", "__qualname__", "__doc__")}
    return StandIn(original.__name__, (original,), {**copied, "lowbit_build": build})


def _name_of(kind: type) -> str:
    """A stand-in has the same as its original."""
    return f"{kind.__module__}:{kind.__qualname__}"


def _reduce_class(kind: type) -> str | tuple[Any, ...]:
    """A stand-in that has outlived its patch is pickled as the class that has its name now."""
    if StandIn.is_one(kind) and pkgutil.resolve_name(_name_of(kind)) is not kind:
        return pkgutil.resolve_name, (_name_of(kind),)
    return kind.__qualname__


copyreg.pickle(StandIn, _reduce_class)


def _without_our_defaults(kwargs: dict[str, Any], kind: StandIn) -> dict[str, Any]:
    """Leave what the original's `defaults` would have held. The patch adds its options again."""
    parameters = dict(kind.__signature__.parameters)
    for base in kind.__mro__[1:]:  # `**kwargs` may go on to a base
        if any(x.kind is x.VAR_KEYWORD for x in parameters.values()) and isinstance(base, StandIn):
            parameters |= base.__signature__.parameters

    def is_ours(key: str) -> bool:
        is_idle = key in _OWN_HYPERPARAMETERS or (key in _SWITCHES and not kwargs[key])
        return key in _OWN_OPTIONS or (is_idle and key not in parameters)

    return {key: value for key, value in kwargs.items() if not is_ours(key)}


def _bare(function: Any) -> Any:
    """Without the wrappers that torch itself adds, for step hooks and for `torch.compile`."""
    while hasattr(function, "__wrapped__"):
        if not getattr(function, "__globals__", {}).get("__name__", "").startswith("torch."):
            break
        function = function.__wrapped__
    return function


def _readable_twice(params: Any) -> Any:
    """Parameters often come from generators, and we may have to hand them on after a look."""
    params = list(params) if isinstance(params, Iterator) else params
    for group in params if isinstance(params, list | tuple) else ():
        if isinstance(group, dict) and isinstance(group.get("params"), Iterator):
            group["params"] = list(group["params"])
    return params
