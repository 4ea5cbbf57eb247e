"""A `bitsandbytes` for programs that want only its optimizers, where it is not installed."""

from types import ModuleType
from typing import Any, NoReturn

from lowbit.compat import bitsandbytes

NAME = "bitsandbytes"
_VERSION = "0.50.0"  # whose arguments `compat` has. Trainer checks it.
#: Once PEFT has found the package, it asks of each layer whether it is one of these.
_LAYERS = ("Linear8bitLt", "Linear4bit", "Int8Params", "Params4bit")


def fill(package: ModuleType) -> dict[str, ModuleType]:
    """Returns its submodules, by their full names."""
    modules = {}
    for name in bitsandbytes.__all__:
        ours, module = getattr(bitsandbytes, name), ModuleType(f"{NAME}.{name}")
        vars(module).update({key: getattr(ours, key) for key in ours.__all__}, __getattr__=_lacking)
        vars(package)[name] = modules[module.__name__] = module
    vars(package).update(__version__=_VERSION, __getattr__=_lacking)
    vars(package.nn).update({name: _never_built(name) for name in _LAYERS})
    return modules


def _never_built(name: str) -> type:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise ImportError(_why_not(name))

    return type(name, (), {"__new__": refuse})


def _lacking(name: str) -> NoReturn:
    raise AttributeError(_why_not(name))


def _why_not(name: str) -> str:
    return (
        f"bitsandbytes is not installed, and lowbit stands in only for its optimizers. Install it "
        f"to use {name!r}, or let the program see that it is missing: lowbit run --only torch"
    )
