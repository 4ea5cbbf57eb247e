"""Timing rivals in turns, so that a noisy machine slows all of them alike."""

import statistics


class Turns:
    """Each timer does its work once and returns the seconds. Results name a timer by position."""

    def __init__(self, timers, rounds, warm_up=0):
        self._rounds = [[timer() for timer in timers] for _ in range(warm_up + rounds)][warm_up:]

    def milliseconds(self):
        """Each timer's median, as a cell of a table."""
        return [f"{1e3 * statistics.median(x):.0f}" for x in zip(*self._rounds, strict=True)]

    def ratio(self, above, below):
        """The median over rounds of one timer's time divided by another's."""
        return statistics.median(times[above] / times[below] for times in self._rounds)
