"""The command line that the training benchmarks share."""

import argparse
from pathlib import Path

import torch
from journal import Journal

from lowbit.cli.errors import UserError


def parser(description, name=None, needs_data=False):
    """With a `name`, the benchmark keeps a journal."""
    made = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    about = "the folder that docs/training.md describes"
    about += "" if needs_data else " (default: train on Python's manual)"
    made.add_argument("--data", type=Path, required=needs_data, help=about)
    if name:
        made.add_argument("--journal", type=Path, default=f"{name}.jsonl", help="finished runs")
        made.add_argument("--steps", type=at_least(1), help="shorten every run, for a rehearsal")
    return made


def at_least(least):
    def number(text):
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return int(text)

    return number


def check_data(parser, tasks):
    """Stop now, and not hours in, if a task lacks its data or a package."""
    for task in tasks:
        try:
            task.check()
        except (OSError, EOFError, ValueError, ImportError, UserError) as error:
            parser.error(f"{type(task).__name__} cannot start: {error}")


def start(parser, args, tasks):
    """Check the inputs and the outputs, and return the journal."""
    torch.set_num_threads(1)  # results depend on it
    check_data(parser, tasks)
    for task in tasks:
        task.steps = args.steps or task.steps
    try:
        return Journal(args.journal)
    except (OSError, ValueError) as error:
        parser.error(f"cannot use the journal: {error}")
