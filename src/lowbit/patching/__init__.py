"""Put lowbit's optimizers in place of other libraries', in a program that does not know of it.

`targets` lists what stands in for what, `stand_in` makes the classes, `swaps` puts them in place,
and `imports` waits for a library to be imported. `lowbit run` gets here through
`startup/sitecustomize.py`.
"""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lowbit.engine.uncompiled import uncompiled
from lowbit.frameworks.transformers import TRAINERS_MODULE, callback_in_every_trainer
from lowbit.frameworks.wrappers import unwrapped
from lowbit.optim.adam import AdamW
from lowbit.optim.base import Optimizer
from lowbit.patching import absent
from lowbit.patching.imports import ImportWatcher
from lowbit.patching.stand_in import StandIn, stand_in_for
from lowbit.patching.swaps import swap
from lowbit.patching.targets import (
    LIBRARIES,
    Replacement,
    modules_of,
    provided_packages,
    substitute,
)
from lowbit.state.options import DEFAULTS, FACTORED
from lowbit.text import printable

NOTHING_REPLACED = "lowbit: no optimizer was replaced, since the program built none that we have"

_active: list[Patch] = []


class Patch:
    """Call `remove()` to put the original classes back, or use it in a `with` statement.

    Its other methods are for this package's hooks.

    Args:
        libraries: the names of those to patch, or none for all.
        options: for every optimizer that is built in place of another. `check_patch` checks both.
        on_replacing: is called for each. Without it, the patch says at its end if there was none.
    """

    def __init__(
        self,
        libraries: tuple[str, ...],
        options: Mapping[str, Any],
        on_replacing: Callable[[], object] | None = None,
    ) -> None:
        if _active:
            raise RuntimeError("lowbit has patched this program already; remove that patch first")
        self._options, self._on_replacing = dict(options), on_replacing
        self._libraries = modules_of(libraries)
        self._undoing = ExitStack()
        self._said: set[str] = set()
        self._seen: set[type] = set()
        self._has_replaced = False
        after = {x: partial(self.note_import, x) for x in watched_modules(libraries)}
        absent_ones = dict.fromkeys(provided_packages(libraries), self.make_up)
        watcher = ImportWatcher(after, absent_ones)
        with self._undoing as undoing:  # if this fails, nothing stays patched
            _active.append(self)
            undoing.callback(_active.remove, self)
            undoing.callback(watcher.remove)
            watcher.start()
            undoing.enter_context(register_optimizer_step_pre_hook(_note_step))
            self._undoing = undoing.pop_all()
        atexit.register(self._say_if_idle)

    def remove(self) -> None:
        """Optimizers that have been built stay as they are."""
        if self not in _active:
            return
        self._undoing.close()
        atexit.unregister(self._say_if_idle)
        self._say_if_idle()

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    def make_up(self, package: ModuleType) -> None:
        """Fill the empty package that takes the place of an absent bitsandbytes."""
        modules = absent.fill(package)
        sys.modules.update(modules)
        for name in (package.__name__, *modules):
            self._undoing.callback(sys.modules.pop, name, None)
        self.note_import(LIBRARIES[absent.NAME].module)

    def note_import(self, module: str) -> None:
        """Patch what a watched module has defined by now. It may be called again for the rest."""
        if self not in _active:  # the module was found under the patch, and loaded lazily
            return
        if module in self._libraries:
            self._replace_classes(module)
        elif self._options.get("gradients"):
            self._undoing.enter_context(callback_in_every_trainer())

    def _replace_classes(self, module: str) -> None:
        """Other modules of its library may have them too."""
        library = self._libraries[module]
        inside = f"{library.package or module}."
        for name, replacement in library.replacements.items():
            original = getattr(sys.modules.get(module), name, None)
            if not isinstance(original, type) or isinstance(original, StandIn):
                continue  # this version of the library lacks it, or it has been replaced
            stand_in = stand_in_for(original, partial(self._build, f"{module}.{name}", replacement))
            modules = [x for key, x in list(sys.modules.items()) if f"{key}.".startswith(inside)]
            self._undoing.enter_context(swap(name, original, stand_in, filter(None, modules)))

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

    def name_if_left(self, optimizer: torch.optim.Optimizer) -> None:
        """Name an optimizer that steps although no stand-in has been asked for it."""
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


def watched_modules(libraries: tuple[str, ...]) -> list[str]:
    """Those whose import a patch of these libraries acts on."""
    return [*modules_of(libraries), TRAINERS_MODULE]


@uncompiled
def _note_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for active in _active:
        active.name_if_left(optimizer)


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
    _CheckedOptions([torch.empty(0)], **options)


class _CheckedOptions(AdamW):
    """An AdamW without the two methods by which building one imports torch's compiler.

    That reads variables, such as TORCH_COMPILE_DISABLE, which the program may not have set yet.
    """

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        pass

    def step(self, closure: Any = None) -> Any:
        pass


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
    check_patch(libraries, options)
    return Patch(libraries, options)
