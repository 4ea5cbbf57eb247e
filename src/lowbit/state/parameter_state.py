"""The dict in `optimizer.state[param]`, which explains itself to code written for torch."""

import warnings
from collections import OrderedDict
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from torch import Tensor

from lowbit.state.keys import BOOKKEEPING, is_quantized_key
from lowbit.state.offload import undoes_offload
from lowbit.state.torch_private import register_pytree_node


class ParameterState(dict[Any, Any]):
    """A plain dict, except that using a quantized slot by its name says what to do instead.

    `in` and `get` find no such slot, which does no harm to code that only logs. Code that then
    fills in what it took to be missing wipes the slot. That cannot be told from an assignment
    that is meant, so one that follows such a search, with no step between them, gets a warning.

    Offloaded tensors stay on the host when a framework moves each value to the device.
    """

    #: For each quantized slot, the step at which it was last searched for.
    _searched_at: Mapping[str, int] = MappingProxyType({})

    def __missing__(self, key: Any) -> Any:
        self._refuse_if_quantized(key)
        raise KeyError(key)

    def __contains__(self, key: Any) -> bool:
        if self._is_quantized(key):
            self._searched_at = {**self._searched_at, key: self._step()}
        return super().__contains__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __setitem__(self, key: Any, value: Any) -> None:
        if key in self._searched_at:
            self._warn_if_taken_for_missing(key)
        if isinstance(value, Tensor):
            beside = self.values() if key in BOOKKEEPING else ()
            if undoes_offload(super().get(key), value, beside):
                return
        super().__setitem__(key, value)

    def update(self, *args: Any, **kwargs: Any) -> None:
        new = dict(*args, **kwargs)
        for key in self._searched_at.keys() & new.keys():
            self._warn_if_taken_for_missing(key)
        super().update(new)

    def __ior__(self, other: Any) -> "ParameterState":  # type: ignore[misc]
        self.update(other)
        return self

    def setdefault(self, key: Any, default: Any = None) -> Any:
        self._refuse_if_quantized(key)
        return super().setdefault(key, default)

    def __delitem__(self, key: Any) -> None:
        self._refuse_if_quantized(key)
        super().__delitem__(key)

    def pop(self, key: Any, *default: Any) -> Any:
        """With a default, it would otherwise leave the slot in place and say nothing."""
        self._refuse_if_quantized(key)
        return super().pop(key, *default)

    def __reduce__(self) -> tuple[Any, ...]:
        """Files must open without lowbit, and `weights_only=True` opens an OrderedDict."""
        return OrderedDict, (), None, None, iter(self.items())

    def _is_quantized(self, key: Any) -> bool:
        if super().__contains__(key):
            return False
        return any(is_quantized_key(x) and x.startswith(f"{key}:") for x in self)

    def _step(self) -> int:
        return int(super().get("step", 0))

    def _warn_if_taken_for_missing(self, key: str) -> None:
        if self._is_quantized(key) and self._searched_at[key] == self._step():
            warnings.warn(
                f"this assignment replaces {key}, which only looked missing to `in` or `get` "
                "because it is quantized. Code that fills in missing state must run inside "
                "`with optimizer.dense_state():`, or it wipes the real values",
                stacklevel=3,
            )

    def _refuse_if_quantized(self, key: Any) -> None:
        if self._is_quantized(key):
            raise KeyError(
                f"{key} is quantized. To look for it, read it, slice it or remove it, do so inside "
                "`with optimizer.dense_state():`, where it is an ordinary tensor"
            )


# torch's `tree_map` would take a subclass of dict for a leaf, and miss the tensors in it.
register_pytree_node(
    ParameterState,
    lambda state: (list(state.values()), list(state)),
    lambda values, keys: dict(zip(keys, values, strict=True)),
)
