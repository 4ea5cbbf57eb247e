"""The benchmarks' plots."""

import torch
from matplotlib.figure import Figure

_OURS, _OTHERS = "#0b62a4", "#666666"
_SMOOTHED_STEPS = 20


def gaps_over_time(runs, baseline, path):
    """For each name's runs, a line for each seed: the training loss minus the baseline's."""
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.axhline(0, color="black", linewidth=0.8)
    for i, (name, of_seeds) in enumerate(runs.items()):
        for seed, pair in enumerate(zip(of_seeds, baseline, strict=True)):
            ours, theirs = (torch.tensor(run["training losses"]) for run in pair)
            window = min(_SMOOTHED_STEPS, len(ours))
            means = (ours - theirs).unfold(0, window, 1).mean(1)
            steps = range(window, len(ours) + 1)
            axes.plot(steps, means.tolist(), color=f"C{i}", label=None if seed else name)
    axes.set(xlabel="Step", ylabel="Training loss minus fp32's, nats")
    axes.set_title(f"Means of the last {_SMOOTHED_STEPS} steps, a line for each seed", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(runs), frameon=False)
    figure.savefig(path, dpi=110)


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
