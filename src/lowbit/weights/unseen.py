"""A module whose 8-bit weights the program does not know of. Its copies and pickles are plain."""

import weakref
from collections import OrderedDict
from typing import Any

from torch import nn

from lowbit.weights import state_dicts


class PlainState:
    """A module's own `__getstate__`, which leaves out all that lowbit has put on the module.

    The weights turn into floats by themselves: see `Int8Weight.is_unseen`.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)

    def __call__(self) -> dict[str, Any]:
        module: Any = self._module()
        kind: Any = type(module)
        state: dict[str, Any] = dict(kind.__getstate__(module))
        for name in ("_apply", "__getstate__"):
            state.pop(name, None)
        for name in state_dicts.HOOK_TABLES:
            others = (x for x in state[name].items() if not state_dicts.is_our_hook(x[1]))
            state[name] = OrderedDict(others)
        return state

    def __reduce__(self) -> tuple[Any, ...]:
        """This is for a class whose `__deepcopy__` copies the attributes itself."""
        return PlainState, (self._module(),)


def update_getstate(module: nn.Module, is_unseen: bool) -> None:
    if is_unseen:
        vars(module)["__getstate__"] = PlainState(module)
    elif isinstance(vars(module).get("__getstate__"), PlainState):
        del vars(module)["__getstate__"]
