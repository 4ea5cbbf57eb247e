"""The dict in `optimizer.state[param]`, which explains itself to code written for torch."""

from collections import OrderedDict
from typing import Any

from lowbit.checkpoint.keys import is_quantized_key


class ParameterState(dict[Any, Any]):
    """A plain dict, except that reading or removing a quantized slot by name says what to do."""

    def __missing__(self, key: Any) -> Any:
        self._refuse_if_quantized(key)
        raise KeyError(key)

    def __delitem__(self, key: Any) -> None:
        self._refuse_if_quantized(key)
        super().__delitem__(key)

    def pop(self, key: Any, *default: Any) -> Any:
        """With a default, it would otherwise leave the slot in place and say nothing."""
        self._refuse_if_quantized(key)
        return super().pop(key, *default)

    def __reduce__(self) -> tuple[Any, ...]:
        """A wrapper may save it as it is. `weights_only=True` opens an OrderedDict."""
        return OrderedDict, (), None, None, iter(self.items())

    def _refuse_if_quantized(self, key: Any) -> None:
        if key not in self and any(is_quantized_key(x) and x.startswith(f"{key}:") for x in self):
            raise KeyError(
                f"{key} is quantized. To read, slice or remove it, do so inside "
                "`with optimizer.dense_state():`, where it is an ordinary tensor"
            )
