"""Samples from several rounds, shown as a median and a range."""

import operator
import statistics


class Figure:
    """One sample a round. Arithmetic pairs the samples of the same round."""

    def __init__(self, samples):
        self.samples = list(samples)
        self.median = statistics.median(self.samples)
        self.low, self.high = min(self.samples), max(self.samples)

    def _combine(self, other, operation):
        """Round by round, so that a slow spell of the machine cancels out."""
        others = other.samples if isinstance(other, Figure) else [other] * len(self.samples)
        return Figure(operation(a, b) for a, b in zip(self.samples, others, strict=True))

    def __add__(self, other):
        return self._combine(other, operator.add)

    def __sub__(self, other):
        return self._combine(other, operator.sub)

    def __truediv__(self, other):
        return self._combine(other, operator.truediv)

    def __format__(self, spec):
        median, low, high = (format(value, spec) for value in (self.median, self.low, self.high))
        return median if low == high else f"{median} ({low} to {high})"


def figure(turns, field):
    return Figure(getattr(turn, field) for turn in turns)


def difference(output, reference):
    """The largest absolute difference between two lists of numbers. A NaN counts as infinite."""
    gaps = (abs(a - b) for a, b in zip(output, reference, strict=True))
    return max(gap if gap == gap else float("inf") for gap in gaps)
