"""Putting a stand-in under its original's name, without breaking what relies on that name."""

import copyreg
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from inspect import isfunction
from types import ModuleType
from typing import Any


@contextmanager
def swap(
    name: str, original: type, stand_in: type, modules: Iterable[ModuleType]
) -> Iterator[None]:
    """Inside the block, those of the modules that have the original give the stand-in."""
    homes = {x.__module__ for x in vars(original).values() if isfunction(x)}
    with ExitStack() as undoing:
        for module in (x for x in modules if vars(x).get(name) is original):
            if module.__name__ in homes:
                undoing.callback(setattr, module, "__class__", type(module))
                _swap_for_outsiders(module, name, original, stand_in)
            else:
                undoing.callback(setattr, module, name, original)
                setattr(module, name, stand_in)
        has_lost_name = getattr(sys.modules.get(original.__module__), name, None) is stand_in
        if has_lost_name and original not in copyreg.dispatch_table:
            undoing.callback(copyreg.dispatch_table.pop, original, None)
            _pickle_as(stand_in, original)
        yield


def _swap_for_outsiders(module: ModuleType, name: str, original: type, stand_in: type) -> None:
    """Change the module's attribute but not its global, which `super(CAME, self)` reads."""

    def get(module: ModuleType) -> Any:
        value = vars(module)[name]
        return stand_in if value is original else value

    def assign(module: ModuleType, value: Any) -> None:
        vars(module)[name] = original if value is stand_in else value

    module.__class__ = type("module", (type(module),), {name: property(get, assign)})


def _pickle_as(stand_in: type, original: type) -> None:
    """Let optimizers from before the patch be pickled, though their class has lost its name."""

    def reduce(optimizer: Any) -> tuple[Any, ...]:
        return (object.__new__, (stand_in,), *optimizer.__reduce_ex__(2)[2:])

    copyreg.pickle(original, reduce)
