"""Tuning a baseline, since a format that damages a mistuned optimizer can look like a gain."""


def tuned(loss_with, **start):
    """Double or halve one of the positive values at a time, until each such move is for the worse.

    `loss_with` takes the values by name. It is asked for the same ones again, so it should cache.
    """
    best = start
    while True:
        moves = [best | {name: x * factor} for name, x in best.items() for factor in (0.5, 2)]
        if (found := min(best, *moves, key=lambda values: loss_with(**values))) == best:
            return best
        best = found
