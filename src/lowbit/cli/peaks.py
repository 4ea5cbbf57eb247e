"""The peak of a step with each recipe: what the recipe holds, laid over a dry run's timeline."""

from collections.abc import Iterable, Mapping
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from torch import nn

from lowbit.cli.dry_run import Job, dry_run
from lowbit.cli.offloading import OFFLOAD, OFFLOAD_MODEL, Split, with_offload, with_offload_model
from lowbit.cli.timeline import Timeline
from lowbit.memory import RECIPES, MemoryReport, Recipe, Usage
from lowbit.offloading import default_blocks
from lowbit.state.int8.window import PANEL_BYTES


class Peak(NamedTuple):
    """The bytes of each item at the moment when their sum is largest.

    `weights` includes any that are decoded just then. `new_gradients` are those that backward has
    made and not yet handed over, such as the head's part of a tied embedding's.
    """

    weights: int
    gradients: int
    state: int
    activations: int
    logits: int
    new_gradients: int

    @property
    def total(self) -> int:
        return sum(self)


def peaks_of(
    model: nn.Module,
    job: Job,
    report: MemoryReport,
    shares: Mapping[str, Mapping[str, Usage]],
    in_4_bits: Iterable[nn.Module],
) -> tuple[dict[str, Peak], dict[str, dict[str, Split]]]:
    """For the report's recipes that can run the job: each one's peak, and its ways to offload.

    `shares` is by recipe and parameter.
    """
    params = dict(model.named_parameters())
    of_base = {layer.get_parameter("weight") for layer in in_4_bits}
    blocks = [set(block.parameters()) for block in default_blocks(model)]
    timeline_for = cache(lambda dtype: dry_run(model, job, dtype))
    peaks, splits = {}, {}
    for name, usage in report.recipes.items():
        recipe = RECIPES[name]
        if job.accumulation > 1 and recipe.mode == "step_in_backward":
            continue
        timeline = timeline_for(recipe.dtype)
        floats = {key: x.numel() * recipe.dtype.itemsize for key, x in params.items()}
        in_8_bits = {key for key, share in shares[name].items() if share.weights < floats[key]}
        weights = [usage.weights] * timeline.moments
        for moment, key in timeline.products.items():
            if key in in_8_bits:  # a panel lies within one matrix of a stack
                weights[moment] += min(floats[key] // params[key].shape[:-2].numel(), PANEL_BYTES)
            elif params[key] in of_base:  # bitsandbytes decodes a whole layer
                weights[moment] += floats[key]
        columns = zip(
            weights,
            _held_gradients(timeline, job, recipe, shares[name]),
            [usage.state] * timeline.moments,
            timeline.sizes("activations"),
            timeline.sizes("logits"),
            timeline.sizes("new_gradients"),
            strict=True,
        )
        moments = [Peak(*sizes)._asdict() for sizes in columns]
        peaks[name] = Peak(**max(moments, key=lambda x: sum(x.values())))
        splits[name] = {OFFLOAD: with_offload(moments, usage, recipe)}
        if blocks and not of_base:  # FSDP2 cannot offload bitsandbytes' layers
            whole = with_offload_model(moments, usage, recipe, shares[name], model, blocks)
            splits[name][OFFLOAD_MODEL] = whole
    return peaks, splits


def _held_gradients(
    timeline: Timeline, job: Job, recipe: Recipe, shares: Mapping[str, Usage]
) -> list[int]:
    """At each moment. After a step's first pass, all are held from the start.

    So is that of a parameter which the pass did not use, since other inputs may.
    """
    # A one-byte sum is made beside the new gradient, and a plain one is that same tensor.
    delay = 0 if recipe.mode else 1
    changes = [0] * (timeline.moments + 1)
    for name, share in shares.items():
        is_new = job.accumulation == 1 and name in timeline.arrivals
        changes[timeline.arrivals[name] + delay if is_new else 0] += share.gradients
    return list(accumulate(changes[:-1]))
