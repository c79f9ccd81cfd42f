"""Medians with intervals that stand heavy tails. docs/comparing.md gives the reasoning.

A policy asks for these after every trial, on a few values, for which plain Python is many times quicker than NumPy.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from math import exp, hypot, log, sqrt
from typing import TypedDict

import numpy as np
from scipy.special import bdtr, ndtri, stdtrit

ALPHA = 0.05
_MOST_PERSISTENCE = 0.8


class Figure(TypedDict):
    value: float | None
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Estimate:
    """A centre on the log scale, and the interval's half-widths below and above it, if there is one."""

    centre: float
    half_widths: tuple[float, float] | None

    @property
    def half_width(self) -> float | None:
        return max(self.half_widths) if self.half_widths else None

    def widened(self, by: float) -> "Estimate":
        """This estimate with a further, independent error of that half-width."""
        return Estimate(
            self.centre, self.half_widths and (hypot(self.half_widths[0], by), hypot(self.half_widths[1], by))
        )

    def is_apart_from(self, other: "Estimate") -> bool:
        """Whether the two differ by more than their errors together allow."""
        lower, upper = sorted((self, other), key=lambda one: one.centre)
        return bool(
            lower.half_widths
            and upper.half_widths
            and upper.centre - lower.centre > hypot(lower.half_widths[1], upper.half_widths[0])
        )

    def figure(self) -> Figure:
        if not self.half_widths or not any(self.half_widths):
            return Figure(value=exp(self.centre), low=None, high=None)
        below, above = (min(side, 100.0) for side in self.half_widths)  # two trials can reach past any float
        return Figure(value=exp(self.centre), low=exp(self.centre - below), high=exp(self.centre + above))


def are_apart(one: Figure, other: Figure) -> bool:
    """Whether two independent figures differ by more than their errors together allow."""

    def estimate(figure: Figure) -> Estimate:
        value, low, high = figure["value"] or 1, figure["low"], figure["high"]
        return Estimate(log(value), (log(value / low), log(high / value)) if low and high else None)

    return estimate(one).is_apart_from(estimate(other))


def normal_half_width(deviation: float, alpha: float) -> float:
    """Return an interval's half-width, where the standard deviation is known."""
    return float(ndtri(1 - alpha / 2)) * deviation


def student_quantile(count: float, alpha: float) -> float:
    """Return the half-width, in standard errors, of Student's interval for the mean of so many values."""
    return float(stdtrit(count - 1, 1 - alpha / 2))


def student(values: Sequence[float], alpha: float) -> tuple[float, float]:
    """Student's interval for the mean."""
    half = student_quantile(len(values), alpha) * np.std(values, ddof=1) / sqrt(len(values))
    return float(np.mean(values) - half), float(np.mean(values) + half)


@lru_cache(maxsize=4096)
def _ranks(count: int, alpha: float) -> tuple[int, float]:
    """The rank from each end at which the sign test's interval stops, and its weight on the next rank in.

    The weight is Hettmansperger and Sheather's. The rank is 0 where so few values cannot reach this confidence.
    """
    miss = 2 * bdtr(np.arange(count // 2 + 1), count, 0.5)  # of the interval from the (i+1)th least to greatest
    rank = int(np.sum(miss <= alpha))
    if not rank:
        return 0, 0.0
    share = (alpha - miss[rank - 1]) / (miss[rank] - miss[rank - 1])
    return rank, float((count - rank) * share / (rank + (count - 2 * rank) * share))


def _order_statistics(values: Sequence[float], alpha: float) -> tuple[float, float] | None:
    """The sign test's interval, interpolated between ranks."""
    rank, weight = _ranks(len(values), alpha)
    if not rank:
        return None
    ordered = sorted(values)
    low = ordered[rank - 1] + weight * (ordered[rank] - ordered[rank - 1])
    return float(low), float(ordered[-rank] + weight * (ordered[-rank - 1] - ordered[-rank]))


def _persistence(values: Sequence[float], centre: float) -> float:
    """How much a trial tends to fall on the same side of the median as the one before."""
    sides = [1 if value > centre else -1 if value < centre else 0 for value in values]
    agreement = sum(before * after for before, after in pairwise(sides)) / (len(sides) - 1)
    return min(max(agreement, 0.0), _MOST_PERSISTENCE)


def median(values: Sequence[float], alpha: float = ALPHA) -> Estimate:
    """The median of values in time order."""
    centre = float(statistics.median(values))
    if len(values) < 2:
        return Estimate(centre, None)
    bounds = _order_statistics(values, alpha)
    stretch = 1.0
    if bounds:  # trials in a slow spell are not independent, and count for less
        persistence = _persistence(values, centre)
        stretch = sqrt((1 + persistence) / (1 - persistence))
    low, high = bounds or student(values, alpha)  # too few trials for ranks to reach this confidence
    return Estimate(centre, (stretch * max(0.0, centre - low), stretch * max(0.0, high - centre)))


def figure(values: Sequence[float]) -> Figure:
    """A row's median and 95% interval."""
    if not values:
        return Figure(value=None, low=None, high=None)
    value = float(statistics.median(values))
    if min(values) <= 0 or min(values) == max(values):
        return Figure(value=value, low=None, high=None)
    bounds = median(np.log(values).tolist()).figure()
    if bounds["low"] is None or bounds["high"] is None:
        return Figure(value=value, low=None, high=None)
    return Figure(value=value, low=min(bounds["low"], value), high=max(bounds["high"], value))


def relative_width(figure: Figure) -> float | None:
    """The longer arm of the interval, as a share of the value."""
    value, low, high = figure["value"], figure["low"], figure["high"]
    return None if not value or low is None or high is None else max(value - low, high - value) / value
