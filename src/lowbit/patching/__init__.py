"""Put lowbit's optimizers in place of other libraries', in a program that does not know of it.

`targets` lists what stands in for what, `stand_in` makes the classes, and `imports` waits for a
library to be imported. `lowbit run` gets here through `startup/sitecustomize.py`.
"""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lowbit.engine.frameworks import unwrapped
from lowbit.optim.adam import AdamW
from lowbit.optim.base import Optimizer
from lowbit.patching import absent
from lowbit.patching.imports import ImportWatcher
from lowbit.patching.stand_in import StandIn, stand_in_for
from lowbit.patching.targets import LIBRARIES, Library, Replacement, substitute
from lowbit.state.options import DEFAULTS, FACTORED
from lowbit.text import printable

NOTHING_REPLACED = "lowbit: no optimizer was replaced, since the program built none that we have"

_active: list[Patch] = []


class Patch:
    """Call `remove()` to put the original classes back, or use it in a `with` statement.

    Args:
        libraries: the names of those to patch, or none for all.
        options: for every optimizer that is built in place of another.
        on_replacing: is called for each. Without it, the patch says at its end if there was none.
    """

    def __init__(
        self,
        libraries: tuple[str, ...],
        options: Mapping[str, Any],
        on_replacing: Callable[[], object] | None = None,
    ) -> None:
        check_patch(libraries, options)
        if _active:
            raise RuntimeError("lowbit has patched this program already; remove that patch first")
        self._options, self._on_replacing = dict(options), on_replacing
        self._originals: list[tuple[ModuleType, str, Any]] = []
        self._made_up_modules: list[str] = []
        self._said: set[str] = set()
        self._seen: set[type] = set()
        self._has_replaced = False
        chosen = [LIBRARIES[name] for name in libraries or LIBRARIES]
        self._watcher = ImportWatcher(
            {x.module: partial(self._replace_classes, x) for x in chosen},
            {absent.NAME: self._make_up} if LIBRARIES[absent.NAME] in chosen else {},
        )
        self._hook = register_optimizer_step_pre_hook(self._note_step)
        _active.append(self)
        atexit.register(self._say_if_idle)

    def remove(self) -> None:
        """Optimizers that have been built stay as they are."""
        if self not in _active:
            return
        _active.remove(self)
        self._watcher.remove()
        self._hook.remove()
        for module, name, original in self._originals:
            setattr(module, name, original)
        for name in self._made_up_modules:
            sys.modules.pop(name, None)
        atexit.unregister(self._say_if_idle)
        self._say_if_idle()

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def _make_up(self, package: ModuleType) -> None:
        modules = absent.fill(package)
        sys.modules.update(modules)
        self._made_up_modules = [package.__name__, *modules]
        self._replace_classes(LIBRARIES[absent.NAME])

    def _replace_classes(self, library: Library) -> None:
        """A class can be imported from its library's module, and from the one that defines it."""
        inside = f"{library.package or library.module}."
        modules = [x for name, x in list(sys.modules.items()) if f"{name}.".startswith(inside)]
        for name, replacement in library.replacements.items():
            original = getattr(sys.modules[library.module], name, None)
            if not isinstance(original, type):
                continue  # this version of the library lacks it
            build = partial(self._build, f"{library.module}.{name}", replacement)
            stand_in = stand_in_for(original, build)
            for module in modules:
                if vars(module).get(name) is original:
                    self._originals.append((module, name, original))
                    setattr(module, name, stand_in)

    def _build(
        self, label: str, replacement: Replacement, arguments: dict[str, Any]
    ) -> Optimizer | None:
        """Ours, or None if the original has to be built."""
        if self not in _active:  # the program has kept a stand-in
            return None
        ours = substitute(replacement, arguments, self._options)
        if isinstance(ours, str):
            self._say(f"{label} stays as it is: {ours}")
            return None
        others = (f"{key}={value!r}" for key, value in self._options.items() if key != "bits")
        settings = ", ".join([f"{ours.defaults['bits']}-bit state", *others])
        self._say(f"{label} is replaced by lowbit's {type(ours).__name__}, with {settings}")
        self._has_replaced = True
        if self._on_replacing:
            self._on_replacing()
        return ours

    @_disable_dynamo
    def _note_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """Name each optimizer that steps although no stand-in has been asked for it."""
        kind: Any = type(optimizer)
        if kind in self._seen:
            return
        self._seen.add(kind)
        is_wrapper = unwrapped(optimizer) is not optimizer
        if isinstance(optimizer, Optimizer) or is_wrapper:
            return
        if not isinstance(kind, StandIn):
            reason = "lowbit has no such optimizer, or it was imported before the patch"
        elif not StandIn.is_one(kind):
            reason = "it is a subclass, which may rely on the original's state"
        elif kind.changed_methods:
            reason = f"the program has changed its {kind.changed_methods[0]}"
        else:
            return  # `_build` has said why
        self._say(f"{kind.__module__}.{kind.__qualname__} stays as it is: {reason}")

    def _say_if_idle(self) -> None:
        if not self._has_replaced and not self._on_replacing:
            self._say(NOTHING_REPLACED.removeprefix("lowbit: "))

    def _say(self, message: str) -> None:
        """Once, and on one rank. A warning could be filtered out, or turned into an error."""
        if message not in self._said and is_first_rank():
            self._said.add(message)
            print(f"lowbit: {printable(message)}", file=sys.stderr, flush=True)


def is_first_rank() -> bool:
    """Lightning sets only the last of these variables."""
    ranks = map(os.environ.get, ("RANK", "SLURM_PROCID", "LOCAL_RANK"))
    return next(filter(None, ranks), "0") == "0"


def check_patch(libraries: tuple[str, ...], options: Mapping[str, Any]) -> None:
    """A mistake has to raise now. Later it would look like a reason to keep the originals."""
    for name in libraries:
        if name not in LIBRARIES:
            raise ValueError(f"lowbit can patch {', '.join(map(repr, LIBRARIES))}, not {name!r}")
    known = (*DEFAULTS, FACTORED)
    for key in options.keys() - set(known):
        raise TypeError(f"{key!r} is none of lowbit's options: {', '.join(known)}")
    AdamW([torch.empty(0)], **options)


def patch(*libraries: str, **options: Any) -> Patch:
    """Make other libraries' optimizer classes build lowbit's, until the result is removed.

    Call it before the program imports a class by name. It imports no library itself, and changes
    nothing else in them. A line on stderr says what is replaced, and what is left and why.

    Args:
        libraries: any of "torch", "bitsandbytes", "torchao", "transformers", "came_pytorch",
            "prodigyopt" and "schedulefree". The default is all.
        options: `lowbit.options.Options`, and `factored`. They win over the width in a class's
            name. An optimizer that cannot take them stays as it is.

    Examples:
        >>> import lowbit, torch
        >>> with lowbit.patch(bits=4):
        ...     optimizer = torch.optim.AdamW(torch.nn.Linear(8, 8).parameters(), lr=0.1)
        >>> type(optimizer) is lowbit.AdamW, optimizer.defaults["bits"]
        (True, 4)
    """
    return Patch(libraries, options)
