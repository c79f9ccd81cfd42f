"""Regression on a series whose noise may wander, so that neighbouring runs share a part of it.

How much it wanders is unknown. Each answer is averaged over several kinds of noise, by how well each explains the
series. A slow spell then counts as one piece of evidence, however many runs it lasts.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from math import sqrt

import numpy as np
from scipy.linalg.lapack import dptsv

from tokenpace.metrics.formulas import Floats
from tokenpace.stats.intervals import Estimate, student_quantile

LEAST_DRIFT = 0.001  # Memory can repeat to the byte, which would make any difference look certain.
# The kinds of noise: the share of its variance that wanders, and how much of that part lasts into the next run.
_SHARES, _PERSISTENCES = np.array([(0, 0), (1, 0.25), (1, 0.5), (1, 0.7), (1, 0.85), (0.5, 0.8)]).T
EVEN_ODDS = np.full(len(_SHARES), 1 / len(_SHARES))  # of the kinds


@dataclass(frozen=True)
class Fit:
    """Generalised least squares on some of the terms. Each array has one entry for each kind of noise."""

    sizes: Floats  # of the terms
    variances: Floats  # of the sizes, in units of the noise's variance
    squares: Floats  # the sum of the squared residuals
    log_determinants: Floats
    prior: Floats  # how likely each kind was, before this series was seen
    runs: int

    @cached_property
    def evidence(self) -> float:
        """The log likelihood, with the sizes, the scale of the noise and its kind integrated out."""
        return float(np.logaddexp.reduce(self._evidences(self.log_determinants, self.squares)))

    @cached_property
    def odds(self) -> Floats:
        """How likely each kind of noise is, given the series."""
        return np.exp(self._evidences(self.log_determinants, self.squares) - self.evidence)

    def _evidences(self, log_determinants: Floats, squares: Floats) -> Floats:
        found: Floats = np.log(self.prior) - (log_determinants + (self.runs - 1) * np.log(squares)) / 2
        return found

    def evidence_without_each(self) -> Floats:
        """What the evidence would be with each one of the terms left out."""
        squares = self.squares + (self.sizes**2 / self.variances).T
        log_determinants = self.log_determinants + np.log(self.variances).T
        found: Floats = np.logaddexp.reduce(self._evidences(log_determinants, squares), axis=1)
        return found

    def estimate(self, term: int, alpha: float) -> Estimate:
        """The size of one term, with an interval that allows for the doubt about the kind of noise."""
        freedom, sizes = self.runs - self.sizes.shape[1], self.sizes[:, term]
        centre = float(self.odds @ sizes)
        variances = self.variances[:, term] * self.squares / freedom + (sizes - centre) ** 2
        half_width = student_quantile(freedom + 1, alpha) * sqrt(self.odds @ variances)
        return Estimate(centre, (half_width, half_width))


class Regression:
    """A series and the terms that might explain it, ready to be fitted with any few of them."""

    def __init__(self, values: Floats, terms: Floats, excess: Floats) -> None:
        """`terms` has a column for each term. `excess` is each run's variance beyond the usual, in units of that."""
        self._products, self._log_determinants = _weighted_products(np.column_stack([terms, values]), excess)
        self._runs = len(values)

    def with_added(self, term: int, size: float) -> "Regression":
        """This regression, had the values held so much more of one term."""
        other, products = copy(self), self._products.copy()
        products[:, -1, :] += size * products[:, term, :]
        products[:, :, -1] += size * products[:, :, term]
        other._products = products
        return other

    def fit(self, terms: Sequence[int], prior: Floats) -> Fit:
        chosen = self._products[:, terms]
        gram, with_values = chosen[:, :, terms], chosen[:, :, -1]
        inverse = np.asarray(np.linalg.inv(gram), dtype=np.float64)
        sizes = (inverse @ with_values[:, :, None])[:, :, 0]
        squares = self._products[:, -1, -1] - (sizes * with_values).sum(axis=1)
        return Fit(
            sizes=sizes,
            variances=inverse.diagonal(axis1=1, axis2=2),
            squares=np.maximum(squares, 0) + self._runs * LEAST_DRIFT**2,
            log_determinants=self._log_determinants + np.linalg.slogdet(gram)[1],
            prior=prior,
            runs=self._runs,
        )


def _weighted_products(columns: Floats, excess: Floats) -> tuple[Floats, Floats]:
    """For each kind of noise, with covariance C: the columns' products X' inverse(C) X, and the log determinant of C.

    Taking from each row what lasts of the row before leaves noise that only neighbours share. Its covariance is
    tridiagonal, so all the kinds are solved end to end in one pass, in time that grows only as the number of runs.
    """
    shares, persistences = _SHARES[:, None], _PERSISTENCES[:, None]
    rows = np.tile(columns, (len(shares), 1, 1))
    rows[:, 1:] -= persistences[:, :, None] * columns[:-1]
    own = 1 - shares + excess  # the variance that a run shares with no other
    diagonal, beside = shares + own, -persistences * own
    diagonal[:, 1:] += persistences**2 * (own[:, :-1] - shares)
    beside[:, -1] = 0  # One kind's last run is no neighbour of the next kind's first.
    pivots, _, solved, _ = dptsv(diagonal.ravel(), beside.ravel()[:-1], rows.reshape(-1, columns.shape[1]))
    return rows.transpose(0, 2, 1) @ solved.reshape(rows.shape), np.log(pivots).reshape(own.shape).sum(axis=1)
