"""Finds where a series of runs really changed, and learns the drift between runs. docs/history.md gives the method.

Values are logarithms, so a difference is a ratio. A series is a level that steps now and then, and may creep, plus
noise. Steps are proposed generously, and each is kept only if it explains the series far better than noise can.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import hypot, log, sqrt

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tokenpace.history.regression import LEAST_DRIFT, Regression
from tokenpace.metrics.formulas import Floats
from tokenpace.stats.intervals import ALPHA, Estimate, student_quantile

LEAST_RUNS = 5  # Fewer say too little about the drift to judge a step by.
_ODD = 3  # A run this many drifts from its neighbours counts for less.
_TAILS = 6  # Single runs are judged by Student's t with so many degrees of freedom, since timing has heavy tails.
_PLAUSIBLE = log(20)  # A place for a step is plausible if it is at least a twentieth as likely as the best.
_PRICE = -0.5  # added to each change's price. Simulations set it, so that flat series that wander keep to their alpha.
_PROPOSAL_PRICE = 3.0  # low enough that a step of three drifts is nearly always proposed
_LARGEST = log(1000)  # step that is worth trying
_HINT_PLACES = 3  # A hint is only good to within a run.
_LEVEL, _SLOPE, _FIRST_STEP = range(3)  # the numbers of a regression's terms


@dataclass(frozen=True)
class Step:
    """A lasting change of level. Places count from 0, and name the first run at the new level."""

    place: int
    earliest: int
    latest: int
    size: Estimate


@dataclass(frozen=True)
class Trend:
    """What a series shows."""

    levels: list[float]  # for each run, what it would have measured with no noise
    steps: list[Step]
    creep: Estimate | None  # a gradual change, from the first run to the last
    drift: float  # the standard deviation of runs around their levels, odd runs aside
    odd: list[int]  # the runs that are far from their level


@dataclass(frozen=True)
class Standard:
    """What a series is judged by, most of which comes from the other series of its history."""

    alpha: float  # the greatest chance that a flat series shows a change
    margin: float  # A change within this is too small to report.
    prior: Floats  # the odds of each kind of noise
    hints: Sequence[int] = ()  # places where other series step, the surest first


class Series:
    """One figure of one row, in at least LEAST_RUNS runs."""

    def __init__(self, values: Sequence[float], errors: Sequence[float] | None = None) -> None:
        """`errors` are the values' standard errors from their own trials, by which a short run counts for less."""
        self.values = np.asarray(values, dtype=np.float64)
        # Differences between neighbours show the noise whatever the steps are, since few of them span a step. For
        # normal noise these two agree. The second is larger where runs fall into two groups.
        gaps = np.sort(np.abs(np.diff(self.values)))
        middle, upper = (gaps[int(share * (len(gaps) - 1))] for share in (0.5, 0.75))
        self._scale = float(max(LEAST_DRIFT, middle / 0.954, upper / 1.627))
        variances = np.square(errors if errors is not None else np.zeros(len(values))) / self._scale**2
        self._own_excess = np.maximum(0, variances - np.median(variances))
        distances = np.abs(self.values - _running_median(self.values)) / self._scale
        self._is_odd = distances > _ODD
        self._excess = self._own_excess + np.where(self._is_odd, distances**2, 0)
        self._proposals = self._proposed()
        self._regressions: dict[tuple[int, ...], Regression] = {}

    def trend(self, standard: Standard) -> Trend:
        cuts, creeps = self._changes(standard)
        places = self._placed(cuts, creeps, standard.hints)
        cuts = [place for place, _, _ in places]
        terms = _terms(cuts, creeps)
        fit = self._regression(cuts).fit(terms, standard.prior)
        sizes = {term: fit.estimate(number, ALPHA) for number, term in enumerate(terms) if term != _LEVEL}
        large = {term for term, size in sizes.items() if term != _SLOPE and abs(size.centre) > standard.margin}
        steps = [Step(*where, sizes[term]) for term, where in enumerate(places, _FIRST_STEP) if term in large]
        # Steps that are each within the margin can add up to more, as with a leak.
        rest = _total([size for term, size in sizes.items() if term not in large])
        creep = rest if abs(rest.centre) > standard.margin else None
        levels = self._levels(cuts, creeps)
        residuals = self.values - levels
        drift = self._drift(residuals, len(terms))
        odd = self._odd_runs(residuals, drift, len(terms), standard)
        return Trend(levels.tolist(), steps, creep, drift, odd)

    def odds(self, standard: Standard) -> Floats:
        """How likely each kind of noise is, in what is left of the series once its changes are taken out."""
        cuts, creeps = self._changes(standard)
        return self._regression(cuts).fit(_terms(cuts, creeps), standard.prior).odds

    def detectable(self, standard: Standard) -> float:
        """The smallest step, up or down, that would have been found had it come in the middle of this series."""
        runs, prior = len(self.values), standard.prior
        regression = self._regression([runs // 2])

        def is_found(size: float) -> bool:
            stepped = regression.with_added(_FIRST_STEP, size)
            gain = stepped.fit([_LEVEL, _FIRST_STEP], prior).evidence - stepped.fit([_LEVEL], prior).evidence
            return gain > _price(runs, [runs // 2], False, standard)

        size = max(self._scale, standard.margin)
        while size < _LARGEST and not (is_found(size) and is_found(-size)):
            size *= 1.2
        return size

    def _columns(self, cuts: Sequence[int]) -> Floats:
        places = np.arange(len(self.values))
        return np.column_stack([np.ones(len(places)), places / places[-1], places[:, None] >= np.array(cuts)])

    def _regression(self, cuts: Sequence[int]) -> Regression:
        if (key := tuple(cuts)) not in self._regressions:
            self._regressions[key] = Regression(self.values - self.values[0], self._columns(cuts), self._excess)
        return self._regressions[key]

    def _levels(self, cuts: Sequence[int], creeps: bool) -> Floats:
        """Each run's level, by weighted least squares."""
        columns, weights = self._columns(cuts)[:, _terms(cuts, creeps)], 1 / np.sqrt(1 + self._excess)
        levels: Floats = columns @ np.linalg.lstsq(columns * weights[:, None], self.values * weights, rcond=None)[0]
        return levels

    def _losses(self, residuals: Floats) -> Floats:
        """How unlikely these residuals are, if noise has heavy tails."""
        return (_TAILS + 1) / 2 * np.log1p((residuals / self._scale) ** 2 / _TAILS)

    def _proposed(self) -> list[int]:
        """Cuts worth trying: the cheapest path through a grid of levels, with a price on each step (Viterbi)."""
        grid = np.unique(np.round(self.values / self._scale * 3)) * self._scale / 3
        totals = self._losses(self.values[:, None] - grid) * ~self._is_odd[:, None]
        for place in range(1, len(totals)):
            totals[place] += np.minimum(totals[place - 1], totals[place - 1].min() + _PROPOSAL_PRICE)
        cuts, level, least = [], totals[-1].argmin(), totals.min(axis=1)
        for place in range(len(totals) - 1, 0, -1):
            if totals[place - 1, level] > least[place - 1] + _PROPOSAL_PRICE:
                cuts.append(place)
                level = totals[place - 1].argmin()
        return cuts

    def _chosen(self, cuts: list[int], standard: Standard) -> tuple[list[int], bool]:
        """The cuts that are worth their price, and whether a slope is. The weakest is dropped until none is left."""
        regression, models = self._regression(cuts), []
        for creeps in (False, True):
            terms, fixed = _terms(cuts, creeps), 1 + creeps
            while True:
                fit, left = regression.fit(terms, standard.prior), [cuts[term - _FIRST_STEP] for term in terms[fixed:]]
                models.append((fit.evidence - _price(len(self.values), left, creeps, standard), left, creeps))
                if not left:
                    break
                del terms[fixed + int(fit.evidence_without_each()[fixed:].argmax())]
        return max(models)[1:]

    def _changes(self, standard: Standard) -> tuple[list[int], bool]:
        """The cuts that neither noise nor a few odd runs in a row explain, and whether the series creeps."""
        runs = len(self.values)
        # A clear step one run from a hint is a change of its own, which the hint must not hide.
        own = [cut for cut in self._proposals if abs(self.values[cut] - self.values[cut - 1]) > 2 * _ODD * self._scale]
        cuts, creeps = self._chosen(_spaced([*own, *standard.hints, *self._proposals], runs), standard)
        while cuts and max(chances := self._chances(cuts, creeps)) > standard.alpha / runs:
            cuts, creeps = self._chosen(np.delete(cuts, np.argmax(chances)).tolist(), standard)
        return cuts, creeps

    def _chances(self, cuts: list[int], creeps: bool) -> list[float]:
        """How likely each step is to be odd runs in a row, going by how often single runs jump about as far."""
        runs, levels, chances = len(self.values), self._levels(cuts, creeps), []
        for start, cut, stop in zip([0, *cuts[:-1]], cuts, [*cuts[1:], runs], strict=True):
            shorter = min(cut - start, stop - cut)
            jump = (levels[cut] - levels[cut - 1]) * (1 if stop - cut == shorter else -1)
            jumpers = int(np.sum((self.values - levels) * jump > 0.6 * jump**2))
            chances.append(min(1, (jumpers + 1) / (runs - shorter)) ** shorter if jumpers else 0.0)
        return chances

    def _placed(self, cuts: list[int], creeps: bool, hints: Sequence[int]) -> list[tuple[int, int, int]]:
        """Each cut's likeliest place between its neighbours, with the earliest and latest plausible ones."""
        if not cuts:
            return []
        levels, start, found = self._levels(cuts, creeps), 0, []
        for cut, stop in pairwise([*cuts, len(self.values)]):
            jump, places = levels[cut] - levels[cut - 1], np.arange(start, stop - 1)
            residuals = (self.values - levels)[places] + jump * (places >= cut)  # from the level before
            costs = np.cumsum(self._losses(residuals) - self._losses(residuals - jump))
            plausible = (places[costs <= costs.min() + _PLAUSIBLE] + 1).tolist()
            start = next((hint for hint in hints if hint in plausible), int(places[costs.argmin()]) + 1)
            found.append((start, plausible[0], plausible[-1]))
        return found

    def _drift(self, residuals: Floats, terms: int) -> float:
        spread = max(self._scale, 1.5 * float(np.median(np.abs(residuals))))
        usual = residuals[np.abs(residuals) <= 4 * spread]
        return sqrt(usual @ usual / max(1, len(usual) - terms))

    def _odd_runs(self, residuals: Floats, drift: float, terms: int, standard: Standard) -> list[int]:
        """The runs far from their level. The latest is the one that people ask about, so it has an alpha of its own."""
        runs, alpha = len(residuals), standard.alpha
        count = min(_TAILS + 1, runs - terms)
        reaches = np.append(
            np.full(runs - 1, student_quantile(count, alpha / runs)), student_quantile(count, alpha / 2)
        )
        limits = reaches * np.sqrt(max(drift, LEAST_DRIFT) ** 2 + self._own_excess * self._scale**2)
        return [int(run) for run in np.flatnonzero(np.abs(residuals) > np.maximum(limits, standard.margin))]


def _terms(cuts: Sequence[int], creeps: bool) -> list[int]:
    return [_LEVEL, *[_SLOPE] * creeps, *range(_FIRST_STEP, _FIRST_STEP + len(cuts))]


def _total(sizes: Sequence[Estimate]) -> Estimate:
    half_width = hypot(*(size.half_width or 0 for size in sizes))
    return Estimate(sum(size.centre for size in sizes), (half_width, half_width))


def _price(runs: int, cuts: Collection[int], creeps: bool, standard: Standard) -> float:
    """The evidence that these changes must bring. It is higher where they leave few runs to learn the noise from.

    A step that could have been anywhere costs more than one at a hint.
    """
    anywhere = runs - 3  # Each level needs two runs.
    at_hints = min(anywhere, len(standard.hints) * _HINT_PLACES)
    choices = [at_hints if cut in standard.hints else anywhere for cut in cuts] + [anywhere] * creeps
    price = sum(log(places / standard.alpha) + _PRICE for places in choices)
    return price * (runs - 1) / max(1, runs - 1 - len(choices))


def _spaced(cuts: Sequence[int], runs: int) -> list[int]:
    """These cuts in order, less any that would leave a level of one run. Of two neighbours, the first given stays."""
    edges = {0, runs}
    for cut in cuts:
        if edges.isdisjoint((cut - 1, cut + 1)):
            edges.add(cut)
    return sorted(edges)[1:-1]


def _running_median(values: Floats) -> Floats:
    """The median of five runs around each, which follows a step and passes over one or two odd runs.

    At each end it is the median of three, so that the two latest runs can make a step.
    """
    middle = np.sort(sliding_window_view(values, 5))[:, 2]
    return np.concatenate([[sorted(values[:3])[1]] * 2, middle, [sorted(values[-3:])[1]] * 2])
