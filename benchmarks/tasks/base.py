"""What a task is, and one training run of it."""

import math
from collections import Counter

import torch
from rich.console import Console
from rich.progress import track

from lowbit.cli.transformer import lr_factor


class Task:
    """A model, its data and its hyperparameters. Data is read when a run first needs it."""

    algorithm = "AdamW"
    metric = "loss"
    clip = 1.0  # of the gradient's norm
    micro_batches = 1
    seeds = 3
    steps: int
    hyperparameters: dict
    lr: float  # where tuning starts

    def __init__(self, folder):
        self.folder = folder

    def check(self):
        """Raise if any data or package is missing."""
        next(self.batches(torch.Generator()))

    def model(self):
        raise NotImplementedError

    def batches(self, generator):
        """Training batches, without end."""
        raise NotImplementedError

    def loss(self, model, batch):
        raise NotImplementedError

    def evaluate(self, model):
        """The held-out "loss", and the task's metric."""
        raise NotImplementedError


def progress(items, label, total):
    console = Console(stderr=True)
    return track(
        items, label, total, console=console, transient=True, disable=not console.is_terminal
    )


def training_steps(task, model, optimizer, seed, label):
    """Train through warm-up and cooldown. Yields each loss, with the gradients still in place."""
    is_schedule_free = hasattr(optimizer, "train")
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda i: 1.0 if is_schedule_free else lr_factor(i, task.steps)
    )
    if is_schedule_free:
        optimizer.train()
    batches = task.batches(torch.Generator().manual_seed(seed))
    model.train()
    for _ in progress(range(task.steps), label, task.steps):
        optimizer.zero_grad()
        batch, mean_loss = next(batches), 0.0
        for part in batch.chunk(task.micro_batches) if task.micro_batches > 1 else [batch]:
            loss = task.loss(model, part) / task.micro_batches
            loss.backward()
            mean_loss += loss.item()
        if task.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), task.clip)
        optimizer.step()
        schedule.step()
        yield mean_loss
    if is_schedule_free:
        optimizer.eval()


def train(task, make_optimizer, seed, label, give=torch.nn.Module.parameters):
    """One run's held-out results, and its training losses.

    A seed fixes the weights, the batches and the dropout. `make_optimizer` gets what `give` makes
    of the model.
    """
    torch.manual_seed(seed)
    model = task.model()
    optimizer = make_optimizer(give(model))
    losses = []
    diverged = {task.metric: 0.0, "loss": math.inf, "training losses": [math.nan] * task.steps}
    for loss in training_steps(task, model, optimizer, seed, label):
        if not math.isfinite(loss):
            return diverged
        losses.append(round(loss, 5))
    with torch.no_grad():
        result = task.evaluate(model.eval()) | {"training losses": losses}
    if "d_max" in optimizer.defaults:  # Prodigy's estimate
        result["d"] = optimizer.param_groups[0]["d"]
    return result if math.isfinite(result["loss"]) else diverged


def number_words(words, size, reserved=1):
    """A number for each of the commonest words, from `reserved` up to `size`."""
    common = Counter(words).most_common(size - reserved)
    return {word: number for number, (word, _) in enumerate(common, start=reserved)}


def like_lengths(lengths, size, generator):
    """Batches of positions, epoch after epoch. Similar lengths go together, to save padding."""
    lengths = torch.tensor(lengths)
    while True:
        pools = torch.randperm(len(lengths), generator=generator).split(32 * size)
        batches = [
            b for pool in pools for b in pool[lengths[pool].argsort(stable=True)].split(size)
        ]
        for i in torch.randperm(len(batches), generator=generator):
            yield batches[i].tolist()
