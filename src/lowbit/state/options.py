"""The options that every optimizer adds to those of its torch namesake."""

from __future__ import annotations

import difflib
import math
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any, NamedTuple, TypedDict

import torch

from lowbit.backends import BACKENDS, FOR_WHOLE_TENSORS
from lowbit.formats import BLOCK_SIZES, SCHEMES, register
from lowbit.formats.codebook import Codebook
from lowbit.sharding.dtensors import shard_of
from lowbit.state.storage import Encoding, full_precision
from lowbit.state.weight import RESIDUALS


class Options(TypedDict, total=False):
    """Every optimizer takes these keyword arguments. All but the last four can be set per group.

    Attributes:
        bits: the size of each value of state: 8 (the default), 4, 16 or 32. Adam and AdamW also
            take 2, for the momentum.
        scheme: the family of formats. "auto", the default, takes the best for each kind of
            state. The others are "dynamic" for the paper's codes, "linear", "affine", and a
            result of `fit_codebook` or its name.
        block_size: how many values share one scale: a power of two from 32 to 4096, or "tensor"
            for all of them, which is slow. The default, None, takes the scheme's own.
        rounding: how state is rounded: "nearest" or "stochastic". The default, "auto", takes the
            scheme's own, which at 4 bits also makes up for what the momentum loses.
        min_size: tensors with fewer elements keep 32-bit state, and so do 1-D tensors with under
            16 times as many. The default is 4096.
        master_bits: 24 or 32 keeps a residual of one or two bytes beside each bf16 or fp16
            weight, for that much precision in all. The default, None, rounds the weight
            stochastically.
        seed: the seed of the rounding noise, 0 by default. It is saved with the state.
        max_grad_norm: the step clips the gradients of all groups to this L2 norm. The default,
            None, does not clip.
        backend: the code that runs the step: "cpu", "triton" or "torch". The default, "auto",
            takes the fastest that works on each device.
        offload: True keeps a GPU parameter's state and one-byte sum in pinned host memory.
        gradients: "quantized" starts `quantize_gradients`, and "backward" starts
            `step_in_backward`. The default, None, leaves gradients as they are.
    """

    bits: int
    scheme: str | Codebook
    block_size: int | str | None
    rounding: str
    min_size: int
    master_bits: int | None
    seed: int
    max_grad_norm: float | None
    backend: str
    offload: bool
    gradients: str | None


DEFAULTS: Options = {
    "bits": 8,
    "scheme": "auto",
    "block_size": None,
    "rounding": "auto",
    "min_size": 4096,
    "master_bits": None,
    "seed": 0,
    "max_grad_norm": None,
    "backend": "auto",
    "offload": False,
    "gradients": None,
}

#: These describe the machine and the training loop, so groups and checkpoints never hold them.
UNSAVED_OPTIONS = ("backend", "max_grad_norm", "offload", "gradients")
#: The options that describe state.
FORMAT_OPTIONS = ("bits", "scheme", "block_size", "rounding", "min_size", "master_bits")
SAVED_OPTIONS = (*FORMAT_OPTIONS, "seed")
#: Adam's and AdamW's own option. Groups lack it unless it has been given.
FACTORED = "factored"
#: A group that has used codebooks holds their levels under this key.
CODEBOOKS = "codebooks"

_OTHER_LIBRARIES = {
    "min_8bit_size": "min_size",
    "quant_type": "scheme",
    "max_norm": "max_grad_norm",
    "is_paged": "offload",
}
#: The attribute that `pin` sets.
PIN_MARK = "_lowbit_32_bit_state"


class Precision(NamedTuple):
    """A group's format options, checked and with the scheme's defaults filled in."""

    encoding: Encoding | None
    rounding: str  # see Storage.encode
    min_size: int
    master_bits: int | None

    @staticmethod
    def of(options: Mapping[str, Any]) -> Precision:
        bits = choice(options, "bits", (2, 4, 8, 16, 32))
        name = scheme_name(options["scheme"])
        if isinstance(name, str) and name.startswith("codebook") and name not in SCHEMES:
            raise ValueError(
                f"this process has neither fitted nor loaded {name!r}; as scheme, give the "
                "result of fit_codebook itself, which can be pickled"
            )
        name = choice({"scheme": name}, "scheme", SCHEMES)
        scheme = SCHEMES[name]
        block_size = choice(options, "block_size", (None, *BLOCK_SIZES)) or scheme.block_size
        rounding = choice(options, "rounding", ("auto", "nearest", "stochastic"))
        min_size = _count(options, "min_size")
        master_bits = choice(options, "master_bits", (None, *RESIDUALS))
        if bits == 32:
            return Precision(None, "nearest", min_size, master_bits)
        if bits not in scheme.bits:
            valid = ", ".join(map(str, (*sorted(scheme.bits), 32)))
            raise ValueError(f"with scheme={name!r}, bits must be one of {valid}, not {bits}")
        if bits == 2 and rounding != "auto":
            raise ValueError(
                f"bits=2 trains only with rounding='auto', not {rounding!r}; leave rounding out, "
                "or use bits=4"
            )
        if rounding == "auto":
            rounding = "compensated" if bits in scheme.compensated_bits else scheme.rounding
        return Precision(Encoding(name, bits, block_size), rounding, min_size, master_bits)

    def encoding_for(self, param: torch.Tensor) -> Encoding | None:
        """None where the parameter keeps unquantized state."""
        return None if self.why_unquantized(param) else self.encoding

    def why_unquantized(self, param: torch.Tensor) -> str | None:
        if is_pinned(param):
            return "a StableEmbedding's weight"
        return self.why_never_quantized(param) if self.encoding else "its group has bits=32"

    def why_never_quantized(self, param: torch.Tensor) -> str | None:
        """The reason, if there is one, that holds for gradients as well as for state."""
        size = param.numel() * (1 + param.is_complex())
        if full_precision(param.dtype).to_real() == torch.float64:
            return "double precision"
        if size < max(self.min_size, 1):
            return f"under min_size={self.min_size} elements"
        # Sharding cuts norms and biases anywhere, and they are too small to be worth it.
        if param.dim() < 2 and size < 16 * self.min_size:
            return f"1-D and under {16 * self.min_size} elements"
        return "1-D and sharded" if param.dim() < 2 and shard_of(param).cuts else None


def scheme_name(scheme: Any) -> Any:
    return register(scheme) if isinstance(scheme, Codebook) else scheme


def make_plain(group: dict[str, Any], defaults: Mapping[str, Any]) -> None:
    """Make a group fit to save, whatever has been written into it."""
    drop_unsaved(group, defaults)
    keep_codebooks(group)


def drop_unsaved(group: dict[str, Any], defaults: Mapping[str, Any]) -> None:
    """torch and wrappers copy every default into groups, but these must not be saved."""
    for key in UNSAVED_OPTIONS:
        if group.pop(key, defaults[key]) != defaults[key]:
            raise ValueError(
                f"{key} is an option of the whole optimizer, not of a group; "
                f"to change it, set optimizer.defaults[{key!r}]"
            )


def keep_codebooks(group: dict[str, Any]) -> None:
    """Leave the group with its codebook's name and levels, and make all that it holds usable.

    So a table goes wherever its group goes, as plain values. Earlier ones stay, because state
    is only converted when its parameter next steps.
    """
    try:
        held = tuple(map(_registered, map(tuple, group.get(CODEBOOKS, ()))))
    except TypeError:
        raise ValueError(f"{CODEBOOKS!r} must be a list of tables of levels") from None
    name = group["scheme"] = scheme_name(group["scheme"])
    if held:
        group[CODEBOOKS] = held
    _hold_levels(name, group)


def keep_codebook_of(encoding: Encoding | None, group: dict[str, Any]) -> None:
    """State can be in a table that its group has never used, if its parameter has been moved."""
    if encoding:
        _hold_levels(encoding.scheme, group)


def _hold_levels(name: Any, group: dict[str, Any]) -> None:
    scheme, held = SCHEMES.get(name) if isinstance(name, str) else None, group.get(CODEBOOKS, ())
    if scheme and scheme.codebook and scheme.codebook.levels not in held:
        group[CODEBOOKS] = (*held, scheme.codebook.levels)


@cache
def _registered(levels: tuple[float, ...]) -> tuple[float, ...]:
    register(Codebook(levels))
    return levels


def pin(param: torch.Tensor) -> None:
    """Make every optimizer keep 32-bit state for this parameter, whatever its group says."""
    setattr(param, PIN_MARK, True)


def is_pinned(param: torch.Tensor) -> bool:
    return hasattr(param, PIN_MARK)


def check(options: Mapping[str, Any]) -> None:
    """Raise ValueError, with the valid values, for a bad value of any option."""
    Precision.of(options)
    _count(options, "seed", least=-math.inf)
    check_clip_limit(options.get("max_grad_norm"))
    if "offload" in options:
        choice(options, "offload", (False, True))
    if "gradients" in options:
        choice(options, "gradients", (None, "quantized", "backward"))
    if "backend" in options:
        backend = choice(options, "backend", BACKENDS)
        if options["block_size"] == "tensor" and backend not in FOR_WHOLE_TENSORS:
            raise ValueError(
                f"block_size='tensor' needs backend 'auto' or 'torch', not {backend!r}"
            )


def check_clip_limit(limit: object) -> None:
    if limit is not None and not (isinstance(limit, int | float) and limit > 0):
        raise ValueError(f"max_grad_norm must be a number above 0, or None, not {limit!r}")


def intended_option(key: Any) -> str | None:
    """The option that an unknown key was probably meant to be."""
    if str(key).endswith("bits"):
        return "master_bits" if "master" in str(key) else "bits"
    close = difflib.get_close_matches(str(key).lower(), DEFAULTS, n=1, cutoff=0.72)
    return _OTHER_LIBRARIES.get(key) or next(iter(close), None)


def choice(options: Mapping[str, Any], name: str, valid: Collection[Any]) -> Any:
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
