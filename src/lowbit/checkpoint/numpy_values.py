"""Carry NumPy's arrays and numbers through a checkpoint, such as the state of its generator.

NumPy's own constructors can be made to read any address, so a file never gets to call them. An
array stays the call that would rebuild it, and is saved again as that call.
"""

import re
from typing import Any


class _Call:
    def __init__(self, function: Any, *arguments: Any) -> None:
        self.function, self.arguments = function, arguments
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments, self.state

    def __repr__(self) -> str:
        return "<a value of NumPy's>"


def stand_ins() -> list[Any]:
    """For `torch.serialization.safe_globals`. Without NumPy, there are none."""
    try:
        import numpy as np
    except ImportError:
        return []
    rebuild_array, rebuild_scalar = np.empty(0).__reduce__()[0], np.int8(0).__reduce__()[0]

    def array_class() -> None:
        """Pickles only name it, as the first argument of `array`."""

    def array(kind: Any, *arguments: Any) -> _Call:
        return _Call(rebuild_array, np.ndarray if kind is array_class else kind, *arguments)

    def dtype(*arguments: Any) -> _Call:
        return _Call(np.dtype, *arguments)

    def scalar(kind: _Call, data: bytes) -> Any:
        """A number is a real one, since it may be a learning rate."""
        byte_order_and_name = f"{kind.state[1]}{kind.arguments[0]}"
        if re.fullmatch(r"[<>|][biufc]\d+", byte_order_and_name):
            return np.frombuffer(data, byte_order_and_name)[0]
        return _Call(rebuild_scalar, kind, data)

    named: list[Any] = [_Call, (array_class, "numpy.ndarray"), (dtype, "numpy.dtype")]
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):  # NumPy 1's, and 2's
        named += [(array, f"{module}._reconstruct"), (scalar, f"{module}.scalar")]
    return named
