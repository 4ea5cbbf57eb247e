"""Hearing of the calls of another library's method, for as long as a patch lasts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any


@contextmanager
def wrapping(kind: type, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, a call of the method goes to `wrapper(method, *arguments)`."""
    original, is_active = getattr(kind, name), True

    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if is_active else original(*args, **kwargs)

    setattr(kind, name, method)
    try:
        yield
    finally:
        is_active = False
        if getattr(kind, name) is method:  # torch's compiler, for one, wraps ours in turn
            setattr(kind, name, original)


@contextmanager
def watching_attribute(kind: type, name: str, on_setting: Callable[[Any], None]) -> Iterator[None]:
    """Inside the block, `on_setting(value)` is called before an instance gets it."""

    def get(instance: Any) -> Any:
        if name not in vars(instance):
            raise AttributeError(f"{type(instance).__name__!r} object has no attribute {name!r}")
        return vars(instance)[name]

    def assign(instance: Any, value: Any) -> None:
        on_setting(value)
        vars(instance)[name] = value

    setattr(kind, name, property(get, assign, lambda instance: vars(instance).pop(name)))
    try:
        yield
    finally:
        delattr(kind, name)
