"""The benchmarks' plots."""

from typing import NamedTuple

from matplotlib.figure import Figure

_OURS, _OTHERS, _BAND = "#0b62a4", "#666666", "#e3e3e3"


class Gaps(NamedTuple):
    metric: str
    gaps: dict  # each optimizer's, seed by seed
    spread: float  # of fp32 over seeds


def _dots(axes, values):
    """One row of dots for each name, from the top down."""
    for row, (name, found) in enumerate(values.items()):
        colour = _OURS if name.startswith("lowbit") else _OTHERS
        axes.plot(found, [row] * len(found), "o", color=colour, alpha=0.65, clip_on=False)
    axes.set_yticks(range(len(values)), values)
    axes.set_ylim(len(values) - 0.5, -0.5)
    axes.spines[["top", "right"]].set_visible(False)


def gaps(panels, path):
    heights = [len(panel.gaps) for panel in panels.values()]
    figure = Figure(figsize=(7, 0.3 + sum(0.75 + 0.22 * h for h in heights)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for [axes], (task, panel) in zip(grid, panels.items(), strict=True):
        axes.axvspan(-panel.spread, panel.spread, color=_BAND)
        axes.axvline(0, color="black", linewidth=0.8)
        _dots(axes, panel.gaps)
        better = "left" if panel.metric == "loss" else "right"
        axes.set_title(f"{task}: {panel.metric}, {better} is better", loc="left", fontsize=10)
    figure.suptitle("Gap to fp32, a dot per seed. Grey: fp32's standard deviation.", fontsize=11)
    figure.savefig(path, dpi=100)


def losses(values, limit, path):
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    _dots(axes, {name: [min(x, limit) for x in found] for name, found in values.items()})
    axes.axvline(limit, color="black", linewidth=0.8)
    axes.set_xlabel("Held-out loss, a dot per setting. Diverged runs lie on the line.")
    figure.savefig(path, dpi=100)


def bars(panels, path):
    """For each title, a bar for each name's value."""
    figure = Figure(figsize=(9, 2.9), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True)
    for axes, (title, values) in zip(all_axes, panels.items(), strict=True):
        colours = [_OURS if name.startswith("lowbit") else _OTHERS for name in values]
        axes.bar_label(axes.barh(list(values), values.values(), color=colours), fmt=" %.2f")
        axes.set(title=title, xticks=[], xlim=(0, 1.15 * max(values.values())))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    all_axes[0].invert_yaxis()
    figure.savefig(path, dpi=130)
