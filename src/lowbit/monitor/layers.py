"""From a parameter's sums to its figures, and the setting that would help it."""

import math
from typing import Any, NamedTuple

from lowbit.monitor.shadow import Reading
from lowbit.state.int8.tensor import is_int8
from lowbit.state.options import DEFAULTS, Precision

FEWEST_STEPS = 20  # before any advice
# Well above the drift of runs that end at fp32's loss. The default 4-bit format and a
# half-precision weight have more noise by design, but no bias.
_MOST_DRIFT, _MOST_NOISY_DRIFT = 0.15, 0.5
_MOST_STEP = 10  # times fp32's largest
_MOST_LOST = 0.3

_DEFAULT_FORMAT = {k: x for k, x in DEFAULTS.items() if k in ("scheme", "block_size", "rounding")}


class Layer(NamedTuple):
    """One parameter, against fp32 state and weights on the same gradients.

    Attributes:
        steps: that these figures cover.
        update_error: the relative L2 error of single updates. None for Muon's matrices.
        drift: that of their sum, which is what lasts. None for Muon's matrices.
        largest_step: of any sampled element, in units of lr.
        lost_updates: the share of updates that left their weight as it was.
        nonfinite_gradients: the steps in which any of its gradient was infinite or NaN.
        suggestion: group settings that would help. It is empty for a healthy layer.
    """

    steps: int
    update_error: float | None
    drift: float | None
    largest_step: float
    lost_updates: float
    nonfinite_gradients: int
    suggestion: dict[str, Any]


def judged(x: Reading) -> Layer:
    error = math.sqrt(_share(x.squared_errors, x.squared_true_updates))
    drift = math.sqrt(_share(x.squared_drift, x.squared_true_movement))
    lost = _share(x.lost_updates, x.true_updates)
    followed: tuple[float | None, float | None] = (error, drift) if x.is_followed else (None, None)
    advice = _suggestion(x, drift, lost) if x.steps >= FEWEST_STEPS else {}
    return Layer(x.steps, *followed, x.largest_step, lost, int(x.nonfinite_steps), advice)


def _share(part: float, whole: float) -> float:
    return part / whole if whole else math.inf if part else 0.0


def _suggestion(x: Reading, drift: float, lost: float) -> dict[str, Any]:
    if is_int8(x.param):  # the grid outweighs all else, and no option changes it
        return {}
    encoding = x.precision.encoding if x.is_quantized else None
    usual = Precision.of({**DEFAULTS, "bits": encoding.bits if encoding else 32})
    is_usual = (encoding, x.precision.rounding) == (usual.encoding, usual.rounding)
    noisy = x.is_rounded or (encoding and encoding.bits <= 4 and is_usual)
    drifts = drift > (_MOST_NOISY_DRIFT if noisy else _MOST_DRIFT)
    if not drifts and x.largest_step <= _MOST_STEP * x.largest_true_step:
        return {}
    if x.is_rounded and (lost > _MOST_LOST or not encoding):
        return {"master_bits": 24}
    if not encoding:
        return (
            {"master_bits": 32} if x.precision.master_bits == 24 and x.param.itemsize == 2 else {}
        )
    if not is_usual:
        return {"bits": max(encoding.bits, 8), **_DEFAULT_FORMAT}
    return {"bits": 2 * encoding.bits}
