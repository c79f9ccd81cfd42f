"""Confidence intervals by the method of batch means, for a few long trials.

Neighbouring requests wait in the same queues, so they are not independent. Long consecutive sections of requests nearly
are, so the variation of a figure between sections gives its standard error.
"""

from collections.abc import Sequence
from math import sqrt

import numpy as np

from tokenpace.stats.intervals import ALPHA, Estimate, Figure, student_quantile

_MOST_CORRELATION = 0.7
_ROUNDING = 1e-6


def around(value: float, sections: Sequence[float]) -> Figure:
    """Return `value` with a 95% confidence interval, given the same statistic for each section, in time order."""
    if len(sections) < 2 or value <= 0 or not (mean := float(np.mean(sections))):
        return Figure(value=value, low=None, high=None)
    deviations = np.asarray(sections) / mean - 1
    error = float(np.std(deviations, ddof=1)) / sqrt(len(sections))
    if error < _ROUNDING:
        return Figure(value=value, low=None, high=None)
    # Lag-1 autocorrelation between sections widens the interval. Its estimate is biased low by about 1/n.
    correlation = float(deviations[1:] @ deviations[:-1] / (deviations @ deviations)) + 1 / len(sections)
    correlation = min(max(correlation, 0.0), _MOST_CORRELATION)
    half_width = student_quantile(len(sections), ALPHA) * error * sqrt((1 + correlation) / (1 - correlation))
    return Estimate(float(np.log(value)), (half_width, half_width)).figure() | {"value": value}
