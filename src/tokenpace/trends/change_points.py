"""Change point detection in the series of one history. docs/history.md gives the method.

A series is one metric of one row over many runs. Its values are logarithms, so a difference is a ratio. It is modelled
as a piecewise constant level, perhaps with a linear slope, plus noise. Candidate change points are proposed generously,
and one is kept only if it raises the log evidence (the marginal likelihood) by more than a penalty.
"""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import hypot, log, sqrt

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tokenpace.metrics.formulas import Floats
from tokenpace.stats.intervals import ALPHA, Estimate, student_quantile
from tokenpace.trends.regression import MIN_DRIFT, UNIFORM_PRIOR, Regression

MIN_RUNS = 5  # Fewer say too little about the noise to judge a change by.
_OUTLIER_DISTANCE = 3  # standard deviations from the running median
_DEGREES_OF_FREEDOM = 6  # Single runs are judged by Student's t, since timing has heavy tails.
_PLAUSIBLE_LOSS = log(20)  # A location is plausible if it is at least a twentieth as likely as the best.
_PENALTY_OFFSET = -0.5  # Simulations set this, so that flat series with autocorrelated noise keep to their alpha.
_CANDIDATE_PENALTY = 3.0  # low enough that a change of three standard deviations is nearly always proposed
_MAX_DETECTABLE = log(1000)
_HINT_WIDTH = 3  # A hint is only good to within a run either way.
_SAME_NOISE = 0.95  # Series whose noise correlates this well are one test, as decode speed and TPOT often are.
_INTERCEPT, _SLOPE, _FIRST_SHIFT = range(3)  # the columns of the design matrix


@dataclass(frozen=True)
class ChangePoint:
    """A lasting shift of a series' level. Each index counts from 0, and names the first value at the new level."""

    index: int
    earliest: int  # the range of plausible indices
    latest: int
    size: Estimate


@dataclass(frozen=True)
class Trend:
    """The model that was fitted to one series."""

    levels: list[float]  # for each run, what it would have measured with no noise
    change_points: list[ChangePoint]
    gradual_change: Estimate | None  # from the first run to the last
    drift: float  # the standard deviation of runs around their levels, without the outliers
    outliers: list[int]  # the indices of the values that are far from their level


@dataclass(frozen=True)
class Criteria:
    """What a series is judged by. All but the margin come from the other series of its history."""

    alpha: float  # the greatest chance that a flat series shows a change
    margin: float  # A change within this is too small to report.
    prior: Floats  # the probability of each noise model
    hints: Sequence[int] = ()  # the indices at which other series change, the most certain first


class Series:
    """The logarithms of one metric of one row, in at least MIN_RUNS runs."""

    def __init__(self, runs: Sequence[int], values: Sequence[float], errors: Sequence[float] | None = None) -> None:
        """`runs` are the runs' numbers. `errors` are the values' standard errors, so that a short run weighs less."""
        self.runs, self.values = runs, np.asarray(values, dtype=np.float64)
        self._scale = _noise_scale(self.values)
        distances = np.abs(self.values - _running_median(self.values)) / self._scale
        self._is_outlier = distances > _OUTLIER_DISTANCE
        # These two are each run's variance beyond the usual, in units of the usual.
        variances = np.square(errors if errors is not None else np.zeros(len(values))) / self._scale**2
        self._sampling_excess = np.maximum(0, variances - np.median(variances))
        self._excess = self._sampling_excess + np.where(self._is_outlier, distances**2, 0)
        self._candidates = self._propose()

    def trend(self, criteria: Criteria) -> Trend:
        """Return the series' levels, its changes that exceed the margin, and its outliers."""
        points, has_slope = self._detect(criteria)
        locations = self._locate(points, has_slope, criteria.hints)
        points = [index for index, _, _ in locations]
        terms = _terms(points, has_slope)
        fit = self._regression(points).fit(terms, criteria.prior)
        sizes = {term: fit.estimate(number, ALPHA) for number, term in enumerate(terms) if term != _INTERCEPT}
        large = {term for term, size in sizes.items() if term != _SLOPE and abs(size.centre) > criteria.margin}
        found = [ChangePoint(*at, sizes[term]) for term, at in enumerate(locations, _FIRST_SHIFT) if term in large]
        # Shifts that are each within the margin can add up to more, as with a leak.
        rest = _total([size for term, size in sizes.items() if term not in large])
        gradual_change = rest if abs(rest.centre) > criteria.margin else None
        levels = self._levels(points, has_slope)
        residuals = self.values - levels
        drift = self._drift(residuals, len(terms))
        outliers = self._outliers(residuals, drift, len(terms), criteria)
        return Trend(levels.tolist(), found, gradual_change, drift, outliers)

    def noise_posterior(self, criteria: Criteria) -> Floats:
        """Return the probability of each noise model, once the series' changes are taken out."""
        points, has_slope = self._detect(criteria)
        return self._regression(points).fit(_terms(points, has_slope), criteria.prior).posterior

    def detectable(self, criteria: Criteria) -> float:
        """Return the smallest shift, up or down, that would have been found had it come halfway through the series."""
        middle, prior = [len(self.values) // 2], criteria.prior
        design, penalty = self._design(middle), _penalty(len(self.values), middle, False, criteria)

        def is_found(size: float) -> bool:
            shifted = Regression(self.values - self.values[0] + size * design[:, _FIRST_SHIFT], design, self._excess)
            gain = shifted.fit([_INTERCEPT, _FIRST_SHIFT], prior).evidence - shifted.fit([_INTERCEPT], prior).evidence
            return gain > penalty

        size = max(self._scale, criteria.margin)
        while size < _MAX_DETECTABLE and not (is_found(size) and is_found(-size)):
            size *= 1.2
        return size

    def _design(self, points: Sequence[int]) -> Floats:
        """Return the design matrix: an intercept, a slope, and for each point a column that is 1 from there on."""
        indices = np.arange(len(self.values))
        return np.column_stack([np.ones(len(indices)), indices / indices[-1], indices[:, None] >= np.array(points)])

    def _regression(self, points: Sequence[int]) -> Regression:
        # Centred values lose less to rounding in the sums of squares.
        return Regression(self.values - self.values[0], self._design(points), self._excess)

    def _levels(self, points: Sequence[int], has_slope: bool) -> Floats:
        """Return each run's level, by weighted least squares."""
        design, weights = self._design(points)[:, _terms(points, has_slope)], 1 / np.sqrt(1 + self._excess)
        levels: Floats = design @ np.linalg.lstsq(design * weights[:, None], self.values * weights, rcond=None)[0]
        return levels

    def _losses(self, residuals: Floats) -> Floats:
        """Return each residual's negative log likelihood under Student's t, up to a constant."""
        return (_DEGREES_OF_FREEDOM + 1) / 2 * np.log1p((residuals / self._scale) ** 2 / _DEGREES_OF_FREEDOM)

    def _propose(self) -> list[int]:
        """Return candidate change points: the cheapest path through a grid of levels, by the Viterbi algorithm."""
        grid = np.unique(np.round(self.values / self._scale * 3)) * self._scale / 3
        totals = self._losses(self.values[:, None] - grid) * ~self._is_outlier[:, None]
        for index in range(1, len(totals)):
            totals[index] += np.minimum(totals[index - 1], totals[index - 1].min() + _CANDIDATE_PENALTY)
        points, level, least = [], totals[-1].argmin(), totals.min(axis=1)
        for index in range(len(totals) - 1, 0, -1):
            if totals[index - 1, level] > least[index - 1] + _CANDIDATE_PENALTY:
                points.append(index)
                level = totals[index - 1].argmin()
        return points

    def _select(self, points: list[int], criteria: Criteria) -> tuple[list[int], bool]:
        """Return the points that are worth their penalty, by backward elimination, and whether a slope is."""
        regression, models = self._regression(points), []
        for has_slope in (False, True):
            terms, fixed = _terms(points, has_slope), 1 + has_slope
            while True:
                fit = regression.fit(terms, criteria.prior)
                kept = [points[term - _FIRST_SHIFT] for term in terms[fixed:]]
                models.append((fit.evidence - _penalty(len(self.values), kept, has_slope, criteria), kept, has_slope))
                if not kept:
                    break
                del terms[fixed + int(fit.evidence_without_each()[fixed:].argmax())]
        return max(models)[1:]

    def _detect(self, criteria: Criteria) -> tuple[list[int], bool]:
        """Return the change points that neither noise nor consecutive outliers explain, and whether a slope remains."""
        count, jumps = len(self.values), np.abs(np.diff(self.values)) / self._scale
        # A clear jump one run from a hint is a change of its own, which the hint must not hide.
        clear = [point for point in self._candidates if jumps[point - 1] > 2 * _OUTLIER_DISTANCE]
        points, has_slope = self._select(_spaced([*clear, *criteria.hints, *self._candidates], count), criteria)
        while points and max(chances := self._outlier_chances(points, has_slope)) > criteria.alpha / count:
            points, has_slope = self._select(np.delete(points, np.argmax(chances)).tolist(), criteria)
        return points, has_slope

    def _outlier_chances(self, points: list[int], has_slope: bool) -> list[float]:
        """Return the chance that each point's shorter side is all outliers, given how often single runs jump as far."""
        count, levels, chances = len(self.values), self._levels(points, has_slope), []
        for start, point, stop in zip([0, *points[:-1]], points, [*points[1:], count], strict=True):
            shorter = min(point - start, stop - point)
            jump = (levels[point] - levels[point - 1]) * (1 if stop - point == shorter else -1)
            outliers = int(np.sum((self.values - levels) * jump > 0.6 * jump**2))
            chances.append(min(1, (outliers + 1) / (count - shorter)) ** shorter if outliers else 0.0)
        return chances

    def _locate(self, points: list[int], has_slope: bool, hints: Sequence[int]) -> list[tuple[int, int, int]]:
        """Return each point's likeliest index between its neighbours, with the earliest and latest plausible ones."""
        levels, start, found = self._levels(points, has_slope), 0, []
        for point, stop in pairwise([*points, len(self.values)]):
            jump, indices = levels[point] - levels[point - 1], np.arange(start, stop - 1)
            residuals = (self.values - levels)[indices] + jump * (indices >= point)  # from the level before
            costs = np.cumsum(self._losses(residuals) - self._losses(residuals - jump))
            plausible = (indices[costs <= costs.min() + _PLAUSIBLE_LOSS] + 1).tolist()
            start = next((hint for hint in hints if hint in plausible), int(indices[costs.argmin()]) + 1)
            found.append((start, plausible[0], plausible[-1]))
        return found

    def _drift(self, residuals: Floats, parameters: int) -> float:
        """Return the standard deviation of the residuals, without the outliers."""
        spread = max(self._scale, 1.5 * float(np.median(np.abs(residuals))))
        usual = residuals[np.abs(residuals) <= 4 * spread]
        return sqrt(usual @ usual / max(1, len(usual) - parameters))

    def _outliers(self, residuals: Floats, drift: float, parameters: int, criteria: Criteria) -> list[int]:
        """Return the indices of the values that are further from their level than the drift and the margin allow."""
        count = len(residuals)
        sample_size = min(_DEGREES_OF_FREEDOM + 1, count - parameters)
        quantiles = np.full(count, student_quantile(sample_size, criteria.alpha / count))
        # The latest run is the one that people ask about, so it has an alpha of its own.
        quantiles[-1] = student_quantile(sample_size, criteria.alpha / 2)
        limits = quantiles * np.sqrt(max(drift, MIN_DRIFT) ** 2 + self._sampling_excess * self._scale**2)
        return [int(index) for index in np.flatnonzero(np.abs(residuals) > np.maximum(limits, criteria.margin))]


def fit_trends(all_series: Sequence[Series], margin: float) -> list[tuple[Trend, Criteria]]:
    """Return each series' trend, and what it was judged by. If all are flat, any shows a change at most once in 20."""
    groups = _correlated_groups(all_series)
    # A series that stays within the margin, as memory often does, can raise no alarm and so takes no share of alpha.
    tests = {group for group, series in zip(groups, all_series, strict=True) if np.ptp(series.values) > margin}
    alone = Criteria(ALPHA / max(1, len(tests)), margin, UNIFORM_PRIOR)
    posteriors = {group: all_series[group].noise_posterior(alone) for group in tests}
    # They ran on one machine, so if the others show no autocorrelation, this one probably has none either.
    priors = [np.mean([UNIFORM_PRIOR, *(posteriors[other] for other in tests - {group})], axis=0) for group in groups]
    criteria = [replace(alone, prior=prior) for prior in priors]
    trends = list(map(Series.trend, all_series, criteria))
    # One cause moves many metrics. Looking again where one changed adds no false alarm to a history that had none.
    if changed := _changed_runs(all_series, trends):
        criteria = [replace(old, hints=_indices(one, changed)) for one, old in zip(all_series, criteria, strict=True)]
        trends = list(map(Series.trend, all_series, criteria))
    return list(zip(trends, criteria, strict=True))


def _correlated_groups(all_series: Sequence[Series]) -> list[int]:
    """Return, for each series, the number of the first one that has the same runs and much the same noise."""
    leaders: dict[tuple[int, ...], dict[int, Floats]] = {}
    groups = []
    for number, series in enumerate(all_series):
        # This is Spearman's correlation, since one large change would make any two series look alike to Pearson's.
        ranks = np.diff(series.values).argsort().argsort().astype(np.float64) - (len(series.runs) - 2) / 2
        peers = leaders.setdefault(tuple(series.runs), {})
        alike = (other for other, theirs in peers.items() if ranks @ theirs > _SAME_NOISE * (ranks @ ranks))
        groups.append(next(alike, number))
        peers.setdefault(groups[-1], ranks)
    return groups


def _changed_runs(all_series: Sequence[Series], trends: Sequence[Trend]) -> list[int]:
    """Return the runs at which any series changed, the most certain first. Changes that may coincide count once."""
    points = [(one.runs, point) for one, trend in zip(all_series, trends, strict=True) for point in trend.change_points]
    changed: list[int] = []
    for runs, point in sorted(points, key=lambda pair: _uncertainty(*pair)):
        if not any(runs[point.earliest - 1] < run <= runs[point.latest] for run in changed):
            changed.append(runs[point.index])
    return changed


def _uncertainty(runs: Sequence[int], point: ChangePoint) -> tuple[int, float]:
    """Return a sort key: at how many runs the change may have begun, and then its relative half-width."""
    return runs[point.latest] - runs[point.earliest - 1], (point.size.half_width or 0) / abs(point.size.centre)


def _indices(series: Series, runs: Sequence[int]) -> list[int]:
    """Return the index of each of these runs in a series, or of the next run if the series lacks it."""
    return list(dict.fromkeys(bisect_left(series.runs, run) for run in runs))


def _terms(points: Sequence[int], has_slope: bool) -> list[int]:
    """Return the columns of the design matrix that a model uses."""
    return [_INTERCEPT, *[_SLOPE] * has_slope, *range(_FIRST_SHIFT, _FIRST_SHIFT + len(points))]


def _total(sizes: Sequence[Estimate]) -> Estimate:
    """Return the sum of some estimates, taken as independent."""
    half_width = hypot(*(size.half_width or 0 for size in sizes))
    return Estimate(sum(size.centre for size in sizes), (half_width, half_width))


def _penalty(count: int, points: Collection[int], has_slope: bool, criteria: Criteria) -> float:
    """Return the log evidence that these changes must add to a series of `count` runs.

    A change that could have been anywhere costs more than one at a hint, and all cost more where they leave few runs to
    estimate the noise from.
    """
    anywhere = count - 3  # Each level needs two runs.
    at_hints = min(anywhere, len(criteria.hints) * _HINT_WIDTH)
    choices = [at_hints if point in criteria.hints else anywhere for point in points] + [anywhere] * has_slope
    penalty = sum(log(locations / criteria.alpha) + _PENALTY_OFFSET for locations in choices)
    return penalty * (count - 1) / max(1, count - 1 - len(choices))


def _spaced(points: Sequence[int], count: int) -> list[int]:
    """Return these points in order, less any that would leave a level of one run. Of two neighbours the first stays."""
    edges = {0, count}
    for point in points:
        if edges.isdisjoint((point - 1, point + 1)):
            edges.add(point)
    return sorted(edges)[1:-1]


def _noise_scale(values: Floats) -> float:
    """Return a robust standard deviation of the noise, from differences of neighbours, as few of them span a change."""
    gaps = np.sort(np.abs(np.diff(values)))
    middle, upper = (gaps[int(share * (len(gaps) - 1))] for share in (0.5, 0.75))
    # For normal noise these two estimates agree. The second is larger where runs fall into two groups.
    return float(max(MIN_DRIFT, middle / 0.954, upper / 1.627))


def _running_median(values: Floats) -> Floats:
    """Return the median of five runs around each, which follows a change and passes over one or two outliers.

    At each end it is the median of three, so that the two latest runs can make a change.
    """
    middle = np.median(sliding_window_view(values, 5), axis=1)
    return np.concatenate([[np.median(values[:3])] * 2, middle, [np.median(values[-3:])] * 2])
