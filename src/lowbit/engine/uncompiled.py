"""Keeping `torch.compile` out of a function, without importing the compiler."""

from collections.abc import Callable
from functools import cached_property, update_wrapper
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def uncompiled(function: Function) -> Function:
    """`torch.compiler.disable`, put off until the function is called or looked up as a method.

    That decorator imports the compiler, which takes seconds. It also reads variables such as
    TORCH_COMPILE_DISABLE, which a program may not have set yet.
    """
    return cast(Function, _DisabledAtFirstUse(function))


class _DisabledAtFirstUse:
    def __init__(self, function: Callable[..., Any]) -> None:
        update_wrapper(self, function, updated=())
        self._function = function

    @cached_property
    def _disabled(self) -> Any:
        disabled = torch.compiler.disable(self._function)
        # Wrappers of `step` copy its attributes. With the compiler's marks, they would pass for
        # disabled functions themselves, which `torch.compile` unwraps.
        vars(disabled).clear()
        return update_wrapper(disabled, self._function)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """A method has no frame of ours around it, which the compiler would trace and guard."""
        return self._disabled.__get__(instance, owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._disabled(*args, **kwargs)
