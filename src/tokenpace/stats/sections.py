"""Intervals from the sections of a few long trials, where the trials themselves are too few to give one.

Neighbouring requests wait in the same queues, so they are not independent. Long runs of them nearly are, and the
scatter of a figure from one such section to the next gives its error (the method of batch means).
"""

from collections.abc import Sequence
from math import sqrt

import numpy as np

from tokenpace.stats.intervals import ALPHA, Estimate, Figure, student_quantile

_MOST_CORRELATION = 0.7
_ROUNDING = 1e-6


def around(value: float, sections: Sequence[float]) -> Figure:
    """A figure with its 95% interval, given what it was in each section, in time order."""
    if len(sections) < 2 or value <= 0 or not (mean := float(np.mean(sections))):
        return Figure(value=value, low=None, high=None)
    deviations = np.asarray(sections) / mean - 1
    error = float(np.std(deviations, ddof=1)) / sqrt(len(sections))
    if error < _ROUNDING:
        return Figure(value=value, low=None, high=None)
    # What correlation is left between sections widens the interval. Its estimate runs low by about 1/n.
    correlation = float(deviations[1:] @ deviations[:-1] / (deviations @ deviations)) + 1 / len(sections)
    correlation = min(max(correlation, 0.0), _MOST_CORRELATION)
    half_width = student_quantile(len(sections), ALPHA) * error * sqrt((1 + correlation) / (1 - correlation))
    return Estimate(float(np.log(value)), (half_width, half_width)).figure() | {"value": value}
