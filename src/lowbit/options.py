"""The options that every optimizer adds to those of its torch namesake."""

from __future__ import annotations

import difflib
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypedDict

import torch

from lowbit.backends import BACKENDS
from lowbit.formats import BLOCK_SIZES, SCHEMES
from lowbit.layout import Layout
from lowbit.storage import Encoding, full_precision


class Options(TypedDict, total=False):
    """Keyword arguments of every optimizer. All but `backend` can also be set per group.

    Attributes:
        bits: per value of state: 8, 16 or 32.
        scheme: "auto" for the best format for each slot, or "dynamic" for the paper's codes.
        block_size: values that share a scale: a power of two from 32 to 4096, or None for the
            scheme's own.
        rounding: of state: "nearest", "stochastic", or "auto" for the scheme's own.
        min_size: smaller tensors keep 32-bit state, and so do 1-D ones under 16 times this.
        seed: of the rounding noise. It is saved with the state.
        backend: "cpu", "triton", "torch", or "auto" for the fastest that works on each device.
    """

    bits: int
    scheme: str
    block_size: int | None
    rounding: str
    min_size: int
    seed: int
    backend: str


DEFAULTS: Options = {
    "bits": 8,
    "scheme": "auto",
    "block_size": None,
    "rounding": "auto",
    "min_size": 4096,
    "seed": 0,
    "backend": "auto",
}

#: The options that describe state. `backend` describes the machine, so groups never hold it.
FORMAT_OPTIONS = ("bits", "scheme", "block_size", "rounding", "min_size")
SAVED_OPTIONS = (*FORMAT_OPTIONS, "seed")

_OTHER_LIBRARIES = {"min_8bit_size": "min_size", "quant_type": "scheme"}
_PINNED = "_lowbit_32_bit_state"


class Precision(NamedTuple):
    """A group's format options, checked and with the scheme's defaults filled in."""

    encoding: Encoding | None
    stochastic: bool
    min_size: int

    @staticmethod
    def of(options: Mapping[str, Any]) -> Precision:
        bits = _choice(options, "bits", (8, 16, 32))
        name = _choice(options, "scheme", SCHEMES)
        scheme = SCHEMES[name]
        block_size = _choice(options, "block_size", (None, *BLOCK_SIZES)) or scheme.block_size
        rounding = _choice(options, "rounding", ("auto", "nearest", "stochastic"))
        min_size = _count(options, "min_size")
        if bits == 32:
            return Precision(None, False, min_size)
        if bits not in scheme.bits:
            valid = ", ".join(map(str, (*scheme.bits, 32)))
            raise ValueError(f"with scheme={name!r}, bits must be one of {valid}, not {bits}")
        stochastic = (scheme.rounding if rounding == "auto" else rounding) == "stochastic"
        return Precision(Encoding(name, bits, block_size), stochastic, min_size)

    def encoding_for(self, param: torch.Tensor) -> Encoding | None:
        """None where the parameter keeps unquantized state."""
        # Sharding cuts norms and biases anywhere, and they are too small to be worth it.
        threshold = self.min_size * (16 if param.dim() < 2 else 1)
        small = Layout.of(param.shape, param.is_complex()).size < max(threshold, 1)
        double = full_precision(param.dtype).to_real() == torch.float64
        return None if small or double or is_pinned(param) else self.encoding


def pin(param: torch.Tensor) -> None:
    """Make every optimizer keep 32-bit state for this parameter, whatever its group says."""
    setattr(param, _PINNED, True)


def is_pinned(param: torch.Tensor) -> bool:
    return hasattr(param, _PINNED)


def check(options: Mapping[str, Any]) -> None:
    """Raise ValueError, with the valid values, for a bad value of any option."""
    Precision.of(options)
    _count(options, "seed", least=-math.inf)
    if "backend" in options:
        _choice(options, "backend", BACKENDS)


def intended_option(key: Any) -> str | None:
    """The option that an unknown key was probably meant to be."""
    if str(key).endswith("bits"):
        return "bits"
    close = difflib.get_close_matches(str(key).lower(), DEFAULTS, n=1, cutoff=0.72)
    return _OTHER_LIBRARIES.get(key) or next(iter(close), None)


def _choice(options: Mapping[str, Any], name: str, valid: Collection[Any]) -> Any:
    value = options[name]
    for candidate in valid:
        if type(candidate) is type(value) and candidate == value:  # groups must stay plain
            return candidate
    raise ValueError(f"{name} must be one of {', '.join(map(repr, valid))}, not {value!r}")


def _count(options: Mapping[str, Any], name: str, least: float = 0) -> int:
    value = options[name]
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        bound = f" of at least {least}" if math.isfinite(least) else ""
        raise ValueError(f"{name} must be an int{bound}, not {value!r}")
    return value
