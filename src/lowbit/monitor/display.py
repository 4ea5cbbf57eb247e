"""A monitor's layers as a table and as a chart."""

import math
import os
from collections.abc import Mapping, Sequence

from lowbit import text
from lowbit.monitor.layers import FEWEST_STEPS, Layer

_HEADINGS = ("layer", "error", "drift", "largest step, lr", "lost", "non-finite", "suggestion")


def table(layers: Mapping[str, Layer]) -> str:
    if not layers:
        return "No parameter has stepped yet."
    rows = [
        (
            name,
            *("-" if x is None else f"{x:.1%}" for x in (layer.update_error, layer.drift)),
            f"{layer.largest_step:.3g}",
            f"{layer.lost_updates:.0%}",
            layer.nonfinite_gradients,
            ", ".join(f"{key}={value!r}" for key, value in layer.suggestion.items()),
        )
        for name, layer in layers.items()
    ]
    return text.table(_HEADINGS, rows, left=(0, 6))


def verdict(layers: Mapping[str, Layer], int8_names: Sequence[str]) -> str:
    if not layers or max(layer.steps for layer in layers.values()) < FEWEST_STEPS:
        return f"No verdict yet: it takes {FEWEST_STEPS} steps."
    lines, hurt = [], {name: x.suggestion for name, x in layers.items() if x.suggestion}
    if broken := [name for name, layer in layers.items() if layer.nonfinite_gradients]:
        lines.append(f"Gradients were infinite or NaN in {_some(broken)}; more bits cannot help.")
    if hurt:
        lines.append(f"Rounding hurts {_some(list(hurt))}. To mend that, give the optimizer:")
        lines.append(f"    lowbit.param_groups(model, overrides={hurt!r})")
    elif not broken:
        which = "other layer" if int8_names else "layer"
        lines.append(f"Fine: every {which} follows fp32 as closely as its format should.")
    if int8_names:
        lines.insert(
            0,
            f"8-bit weights are not judged, which leaves out {_some(int8_names)}. They move in "
            "steps of their grid, so only their drift over a long run says much.",
        )
    if unjudged := [name for name, layer in layers.items() if layer.drift is None]:
        lines.append(f"Muon's updates cannot be compared, which leaves out {_some(unjudged)}.")
    return "\n".join(lines)


def _some(names: Sequence[str]) -> str:
    shown = ", ".join(map(text.printable, names[:3]))
    return f"{shown} and {len(names) - 3} more" if len(names) > 3 else shown


def plot(layers: Mapping[str, Layer], path: str | os.PathLike[str]) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("plots need matplotlib: pip install matplotlib") from None

    figure = Figure(figsize=(8, min(1.5 + 0.22 * len(layers), 200)), layout="constrained")
    axes, places = figure.subplots(), range(len(layers))
    errors = [100 * (x.update_error or math.nan) for x in layers.values()]
    drifts = [100 * (x.drift or math.nan) for x in layers.values()]
    axes.plot(errors, places, "x", color="gray", label="error of an update")
    axes.plot(drifts, places, "o", label="drift")
    if hurt := [i for i, x in enumerate(layers.values()) if x.suggestion]:
        axes.plot([drifts[i] for i in hurt], hurt, "o", color="red", label="has a suggestion")
    if any(x > 10 for x in errors):
        axes.set_xscale("symlog", linthresh=1)
    axes.set_yticks(places, list(map(text.printable, layers)), parse_math=False, fontsize=8)
    axes.set(xlabel="% against fp32", ylim=(len(layers), -1))
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=130)
