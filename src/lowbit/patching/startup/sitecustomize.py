"""Python runs this as it starts, in a program under `lowbit run` and in all its child processes.

A patch in the first process alone would miss the ranks that Lightning or torchrun start. Programs
set variables before they import torch, so this imports nothing of ours until they have done so.
"""

import atexit
import importlib.util
import json
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

#: The patch is made just before the first of these is imported.
_TRIGGERS = ("torch", "bitsandbytes", "torchao", "lowbit")


class _FirstImport:
    """A finder and loader that makes the patch, and then lets the import happen as usual."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _TRIGGERS:
            return None
        others = (x.find_spec(name, path, target) for x in sys.meta_path if x is not self)
        spec = next(filter(None, others), None)
        if spec is None and name == "bitsandbytes":  # the patch may provide it
            spec = ModuleSpec(name, None)
        if spec:
            spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        """An import gives whatever is in `sys.modules` when its loader has finished."""
        del sys.modules[placeholder.__name__]
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            _patch(self._settings)
        importlib.import_module(placeholder.__name__)


def _patch(settings: dict[str, Any]) -> None:
    if not importlib.util.find_spec("lowbit"):
        print(f"lowbit: {sys.executable} lacks lowbit, and replaces nothing", file=sys.stderr)
        return
    from lowbit.patching import Patch

    def leave_mark() -> None:
        open(settings["mark"], "a").close()

    Patch(tuple(settings["libraries"]), settings["options"], on_replacing=leave_mark)


def _report(settings: dict[str, Any]) -> None:
    """The first process speaks for all, since a launcher builds no optimizer itself."""
    if os.getpid() != settings["pid"]:
        return
    try:
        os.remove(settings["mark"])
    except FileNotFoundError:
        if settings["if_idle"]:
            print(settings["if_idle"], file=sys.stderr)


def _run_hidden_sitecustomize() -> None:
    """This file hides any other of its name."""
    here = os.path.dirname(os.path.abspath(__file__))
    spec = PathFinder.find_spec(__name__, [x for x in sys.path if os.path.abspath(x) != here])
    if spec and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if "LOWBIT_RUN" in os.environ:
        _settings = json.loads(os.environ["LOWBIT_RUN"])
        sys.meta_path.insert(0, _FirstImport(_settings))
        atexit.register(_report, _settings)
    _run_hidden_sitecustomize()
