"""Act when a module is imported, without importing it: that takes seconds, and can fail.

`startup/sitecustomize.py` loads this file by its path, in every Python that a program starts. So
it imports little, nothing of ours, and runs on Pythons that are too old for the rest.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from itertools import dropwhile
from types import ModuleType
from typing import Any


class ImportWatcher:
    """Calls a function after a named module is imported, from `start()` to `remove()`.

    Args:
        after: by a module's name, what to call once it has been imported.
        if_absent: by a package's name, what fills an empty one, where it is not installed.
    """

    def __init__(
        self,
        after: Mapping[str, Callable[[], object]],
        if_absent: Mapping[str, Callable[[ModuleType], None]],
    ) -> None:
        self._after, self._if_absent = after, if_absent

    def start(self) -> None:
        """Modules that have been imported already get their calls now."""
        sys.meta_path.insert(0, self)
        for name in self._after.keys() & sys.modules.keys():
            self._after[name]()

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._after and name not in self._if_absent:
            return None
        # An earlier finder has declined, or is asking us. Old ones have only `find_module`.
        later = list(dropwhile(lambda finder: finder is not self, sys.meta_path))[1:]
        specs = (x.find_spec(name, path, target) for x in later if hasattr(x, "find_spec"))
        spec = next(filter(None, specs), None)
        loader: Any
        if spec is None and name in self._if_absent:
            loader = _Filling(self._if_absent[name])
            return ModuleSpec(name, loader, is_package=True)
        if spec and hasattr(spec.loader, "exec_module") and name in self._after:
            loader = _Calling(spec, self._after[name])
            spec.loader = loader
        return spec


class _Filling:
    """The loader of a package that has no files."""

    def __init__(self, fill: Callable[[ModuleType], None]) -> None:
        self.exec_module = fill

    def create_module(self, spec: ModuleSpec) -> None:
        return None


class _Calling:
    """A loader that acts as the spec's own does, and makes a call after it has run the module."""

    def __init__(self, spec: ModuleSpec, after: Callable[[], object]) -> None:
        self._spec, self._after = spec, after
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._after()
