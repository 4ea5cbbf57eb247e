"""A class that passes for another library's optimizer class, and builds one of ours."""

from __future__ import annotations

import inspect
from abc import ABCMeta
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from lowbit.optim.base import Optimizer

#: From the arguments that were given, by name, to our optimizer or else None.
Build: TypeAlias = Callable[[dict[str, Any]], Optimizer | None]

_built_for: WeakKeyDictionary[Optimizer, type] = WeakKeyDictionary()


class StandIn(ABCMeta):
    """The class of stand-ins. Each is a subclass of its original, with the same name.

    So a program's own subclasses behave as they would without the patch, and so does an instance
    that we have declined to replace. With `ABCMeta`, such a subclass can be abstract too.
    """

    @staticmethod
    def is_one(kind: type) -> bool:
        """A subclass of a stand-in is not one."""
        return isinstance(kind, StandIn) and "lowbit_build" in vars(kind)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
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
        _built_for[ours] = cls.__mro__[1]
        return ours

    def __instancecheck__(cls, instance: Any) -> bool:
        """Ours counts as an instance of the class that the program has asked for."""
        built_for = _built_for.get(instance) if isinstance(instance, Optimizer) else None
        return issubclass(type(instance), cls) or bool(built_for and issubclass(built_for, cls))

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
