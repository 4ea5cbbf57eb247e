"""Act when a module is imported, without importing it: that takes seconds, and can fail."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatcher(MetaPathFinder):
    """It starts at once.

    Args:
        after: by a module's name, what to call once it has been imported.
        if_absent: by a package's name, what fills an empty one, where it is not installed.
    """

    def __init__(
        self,
        after: Mapping[str, Callable[[], None]],
        if_absent: Mapping[str, Callable[[ModuleType], None]],
    ) -> None:
        self._after, self._if_absent = after, if_absent
        for name in after.keys() & sys.modules.keys():
            after[name]()
        sys.meta_path.insert(0, self)

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._after and name not in self._if_absent:
            return None
        others = (x.find_spec(name, path, target) for x in sys.meta_path if x is not self)
        spec = next(filter(None, others), None)
        if spec is None and name in self._if_absent:
            return ModuleSpec(name, _Filling(self._if_absent[name]), is_package=True)
        if spec and spec.loader and name in self._after:
            spec.loader = _Calling(spec, self._after[name])
        return spec


class _Filling(Loader):
    def __init__(self, fill: Callable[[ModuleType], None]) -> None:
        self._fill = fill

    def exec_module(self, module: ModuleType) -> None:
        self._fill(module)


class _Calling(Loader):
    """Loads as the spec's own loader does, and then makes a call."""

    def __init__(self, spec: ModuleSpec, after: Callable[[], None]) -> None:
        self._spec, self._after = spec, after
        self._loader: Any = spec.loader

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._after()
