"""Put lowbit's optimizers in place of other libraries', in a program that does not know of it.

`targets` lists what stands in for what, `stand_in` makes the classes, `swaps` puts them in place,
and `imports` waits for a library to be imported. `recipe` converts the model. `lowbit run` gets
here through `startup/sitecustomize.py`.
"""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakSet

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lowbit.engine.uncompiled import uncompiled
from lowbit.frameworks.wrappers import unwrapped
from lowbit.integrations.transformers import QUANTIZE_WEIGHTS, check_takes_int8
from lowbit.optim.adam import AdamW
from lowbit.optim.base import Optimizer
from lowbit.patching import absent
from lowbit.patching.imports import ImportWatcher
from lowbit.patching.recipe import CLASSES, Recipe
from lowbit.patching.stand_in import StandIn, stand_in_for
from lowbit.patching.swaps import swap
from lowbit.patching.targets import (
    LIBRARIES,
    Replacement,
    modules_of,
    provided_packages,
    trial_of,
)
from lowbit.state.int8 import floats
from lowbit.state.options import DEFAULTS, FACTORED, choice
from lowbit.state.torch_private import tree_leaves
from lowbit.text import printable

NOTHING_REPLACED = "lowbit: no optimizer was replaced, since the program built none that we have"
_HELD_STATE_DICT = (
    "the program holds a state_dict() from before this step, and with 8-bit weights that is a "
    "copy. That does no harm, as long as it calls state_dict() again for each save"
)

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
        self._stepped: WeakSet[torch.optim.Optimizer] = WeakSet()
        self._libraries = modules_of(libraries)
        self._undoing = ExitStack()
        self._said: set[str] = set()
        self._has_replaced = False
        after = {x: partial(self.note_import, x) for x in watched_modules(libraries)}
        absent_ones = dict.fromkeys(provided_packages(libraries), self.make_up)
        watcher = ImportWatcher(after, absent_ones)
        with ExitStack() as on_failure:  # nothing then stays patched
            undoing = on_failure.enter_context(self._undoing)
            _active.append(self)
            undoing.callback(_active.remove, self)
            self._recipe = Recipe(options, undoing)
            undoing.callback(watcher.remove)
            watcher.start()
            undoing.enter_context(register_optimizer_step_pre_hook(_note_step))
            on_failure.pop_all()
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
        else:
            self._recipe.follow(module)

    def _replace_classes(self, module: str) -> None:
        """Other modules of its library may have them too."""
        library = self._libraries[module]
        inside = f"{library.package or module}."
        # A lazy module imports others when it is asked for a class, so those are listed afterwards.
        originals = {x: getattr(sys.modules.get(module), x, None) for x in library.replacements}
        modules = [x for key, x in list(sys.modules.items()) if f"{key}.".startswith(inside)]
        for name, replacement in library.replacements.items():
            original = originals[name]
            if not isinstance(original, type) or isinstance(original, StandIn):
                continue  # this version of the library lacks it, or it has been replaced
            stand_in = stand_in_for(original, partial(self._build, f"{module}.{name}", replacement))
            self._undoing.enter_context(swap(name, original, stand_in, filter(None, modules)))

    def _build(
        self, label: str, replacement: Replacement, arguments: dict[str, Any]
    ) -> Optimizer | None:
        """Ours, or None if the original has to be built."""
        if self not in _active:  # the program has kept a stand-in
            return None
        arguments = arguments | _for_optimizers(self._options)
        trial = trial_of(replacement, arguments)
        if isinstance(trial, str):
            self._leave(_params_in(arguments["params"]), label, trial)
            return None
        self._recipe.convert_model_of(trial)
        ours = replacement(**arguments)
        others = (f"{key}={value!r}" for key, value in self._options.items() if key != "bits")
        settings = ", ".join([f"{ours.defaults['bits']}-bit state", *others])
        self._say(f"{label} is replaced by lowbit's {type(ours).__name__}, with {settings}")
        self._has_replaced = True
        if self._on_replacing:
            self._on_replacing()
        return ours

    def note_step(self, optimizer: torch.optim.Optimizer) -> None:
        """At its first step, say what one of ours holds, or why another has been left."""
        if self._options.get(QUANTIZE_WEIGHTS) and floats.are_handed_out():
            self._say(_HELD_STATE_DICT, start="\n")
        if optimizer in self._stepped or unwrapped(optimizer) is not optimizer:
            return
        if isinstance(optimizer, Optimizer):
            self._recipe.before_first_step(optimizer)
            self._say(self._recipe.summary(optimizer), start="\n")  # after any progress bar
        else:
            self._name_if_left(optimizer)
        self._stepped.add(optimizer)

    def _name_if_left(self, optimizer: torch.optim.Optimizer) -> None:
        kind: Any = type(optimizer)
        if not isinstance(kind, StandIn):
            reason = "lowbit has no such optimizer, or it was imported before the patch"
        elif not StandIn.is_one(kind):
            reason = "it is a subclass, which may rely on the original's state"
        elif kind.changed_methods:
            reason = f"the program has changed its {kind.changed_methods[0]}"
        else:
            return  # `_build` has said why
        label = f"{kind.__module__}.{kind.__qualname__}"
        self._leave(_params_in(optimizer.param_groups), label, reason)

    def _leave(self, params: Iterable[torch.Tensor], label: str, reason: str) -> None:
        self._recipe.check_can_stay(params, label, reason)
        self._say(f"{label} stays as it is: {reason}")

    def _say_if_idle(self) -> None:
        if not self._has_replaced and not self._on_replacing:
            self._say(NOTHING_REPLACED.removeprefix("lowbit: "))

    def _say(self, message: str, start: str = "") -> None:
        """Once, and on one rank. A warning could be filtered out, or turned into an error."""
        if message not in self._said and is_first_rank():
            self._said.add(message)
            print(f"{start}lowbit: {printable(message)}", file=sys.stderr, flush=True)


def watched_modules(libraries: tuple[str, ...]) -> list[str]:
    """Those whose import a patch of these libraries acts on."""
    return [*modules_of(libraries), *CLASSES]


def _for_optimizers(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key != QUANTIZE_WEIGHTS}


def _params_in(groups: object) -> list[torch.Tensor]:
    """In any of the forms that an optimizer takes."""
    return [x for x in tree_leaves(groups) if isinstance(x, torch.Tensor)]


@uncompiled
def _note_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for active in _active:
        active.note_step(optimizer)


def is_first_rank() -> bool:
    """Lightning sets only the last of these variables."""
    ranks = map(os.environ.get, ("RANK", "SLURM_PROCID", "LOCAL_RANK"))
    return next(filter(None, ranks), "0") == "0"


def check_patch(libraries: tuple[str, ...], options: Mapping[str, Any]) -> None:
    """A mistake has to raise now. Later it would look like a reason to keep the originals."""
    for name in libraries:
        if name not in LIBRARIES:
            raise ValueError(f"lowbit can patch {', '.join(map(repr, LIBRARIES))}, not {name!r}")
    known = (*DEFAULTS, FACTORED, QUANTIZE_WEIGHTS)
    for key in options.keys() - set(known):
        raise TypeError(f"{key!r} is none of lowbit's options: {', '.join(known)}")
    trial = _CheckedOptions([torch.empty(0)], **_for_optimizers(options))
    if choice({QUANTIZE_WEIGHTS: False, **options}, QUANTIZE_WEIGHTS, (False, True)):
        check_takes_int8(trial)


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

    Call it before the program imports a class by name. It imports no library itself. A
    line on stderr says what is replaced, and what is left and why.

    Args:
        libraries: any of "torch", "bitsandbytes", "torchao", "transformers", "came_pytorch",
            "prodigyopt" and "schedulefree". The default is all.
        options: `lowbit.options.Options`, and `factored`. They win over the width in a class's
            name. An optimizer that cannot take them stays as it is. With `quantize_weights=True`,
            the model that an optimizer trains gets 8-bit weights, if it is built under the patch.

    Examples:
        >>> import lowbit, torch
        >>> with lowbit.patch(bits=4):
        ...     optimizer = torch.optim.AdamW(torch.nn.Linear(8, 8).parameters(), lr=0.1)
        >>> type(optimizer) is lowbit.AdamW, optimizer.defaults["bits"]
        (True, 4)
    """
    check_patch(libraries, options)
    return Patch(libraries, options)
