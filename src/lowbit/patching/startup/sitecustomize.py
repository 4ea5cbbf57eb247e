"""Python runs this as it starts, in a program under `lowbit run` and in all its child processes.

A patch in the first process alone would miss the ranks that Lightning or torchrun start. Programs
set variables before they import torch, so this imports lowbit only once they have done so. A child
may be any Python from 3.7 on.
"""

from __future__ import annotations

import atexit
import importlib.util
import json
import os
import sys
from functools import partial
from importlib.machinery import PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))


class _WaitingPatch:
    """Makes the patch as soon as torch and lowbit have been imported, whichever comes first."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._patch: Any = None
        after = {name: partial(self._catch_up, name) for name in settings["modules"]}
        provided = () if _why_no_patch() else settings["provided"]
        self._watcher = _imports_module().ImportWatcher(
            {**after, "torch": self._import_lowbit, "lowbit": self._start},
            dict.fromkeys(provided, self._make_up),
        )
        self._watcher.start()

    def _import_lowbit(self) -> None:
        """If it is lowbit that has imported torch, this does nothing, and `_start` comes later."""
        reason = _why_no_patch()
        if reason:
            self._watcher.remove()
            print(f"lowbit: {sys.executable} {reason}, and replaces nothing", file=sys.stderr)
        else:
            importlib.import_module("lowbit")

    def _start(self) -> None:
        from lowbit.patching import Patch

        self._watcher.remove()
        libraries, options = tuple(self._settings["libraries"]), self._settings["options"]
        self._patch = Patch(libraries, options, on_replacing=self._leave_mark)

    def _catch_up(self, module: str) -> None:
        """A library that has imported torch had not defined its classes when the patch began."""
        if self._patch:
            self._patch.note_import(module)

    def _make_up(self, package: ModuleType) -> None:
        importlib.import_module("lowbit")
        self._patch.make_up(package)

    def _leave_mark(self) -> None:
        open(self._settings["mark"], "a").close()


def _why_no_patch() -> str | None:
    if sys.version_info < (3, 10):  # noqa: UP036
        return "is older than Python 3.10"
    return None if importlib.util.find_spec("lowbit") else "lacks lowbit"


def _imports_module() -> ModuleType:
    """`lowbit.patching.imports`, without the package around it, which would import torch."""
    module = ModuleType("lowbit_imports")
    path = os.path.join(os.path.dirname(_HERE), "imports.py")
    SourceFileLoader(module.__name__, path).exec_module(module)
    return module


def report(settings: dict[str, Any]) -> None:
    """The first process speaks for all, since a launcher builds no optimizer itself.

    On Windows that is `lowbit run`, which waits for the program.
    """
    if os.getpid() != settings["pid"]:
        return
    try:
        os.remove(settings["mark"])
    except FileNotFoundError:
        if settings["if_idle"] and not hasattr(sys, "last_value"):  # an error says more
            print(settings["if_idle"], file=sys.stderr)


def _run_hidden_sitecustomize() -> None:
    """This file hides any other of its name."""
    spec = PathFinder.find_spec(__name__, [x for x in sys.path if os.path.abspath(x) != _HERE])
    if spec and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if "LOWBIT_RUN" in os.environ:
        _settings = json.loads(os.environ["LOWBIT_RUN"])
        _WaitingPatch(_settings)
        atexit.register(report, _settings)
    _run_hidden_sitecustomize()
