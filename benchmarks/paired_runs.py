"""Training with a recipe, and its gap to a baseline that had the same weights and batches."""

import copy
import statistics
from functools import partial

from emulation import fast_bf16_products
from tasks.base import train


def run(journal, task, name, recipe, seed, **changed):
    """One run's results. `changed` replaces hyperparameters of the task."""
    task = copy.copy(task)
    task.micro_batches = recipe.micro_batches
    if recipe.gradients == "backward":
        task.clip = None  # the weights have moved before the norm is known
    arguments = {"lr": task.lr, **task.hyperparameters, **changed}
    settings = {"task": type(task).__name__, "text": len(task.text), "steps": task.steps}
    settings |= {"recipe": name, "clip": task.clip, "seed": seed, **arguments}
    label = f"{name}, seed {seed}" + "".join(f", {key} {x}" for key, x in changed.items())
    make = partial(recipe.optimizer, seed=seed, **arguments)
    with fast_bf16_products():
        return journal.run(settings, label, lambda: train(task, make, seed, label, lambda m: m))


def gaps(runs, baseline):
    """Each seed's held-out loss minus the baseline's."""
    return [ours["loss"] - theirs["loss"] for ours, theirs in zip(runs, baseline, strict=True)]


def check(name, found, nats):
    """On either side: a run that ends lower has not trained the same model either."""
    mean = statistics.fmean(found)
    return f"{name} within {nats} nats: {mean:+.4f}", abs(mean) <= nats
