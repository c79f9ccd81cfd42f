"""Generalised least squares on a series whose noise may be autocorrelated.

The autocorrelation is unknown, so each result is averaged over several noise models (AR(1) plus white noise), weighted
by how well each explains the series. A slow spell then counts as one piece of evidence, however many runs it lasts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import sqrt

import numpy as np
from scipy.linalg.lapack import dptsv

from tokenpace.metrics.formulas import Floats
from tokenpace.stats.intervals import Estimate, student_quantile

MIN_DRIFT = 0.001  # Memory can repeat to the byte, which would make any difference look certain.
# The noise models: the share of the variance that is AR(1), and that part's autocorrelation at lag 1.
_SHARES, _AUTOCORRELATIONS = np.array([(0, 0), (1, 0.25), (1, 0.5), (1, 0.7), (1, 0.85), (0.5, 0.8)]).T
UNIFORM_PRIOR = np.full(len(_SHARES), 1 / len(_SHARES))  # over the noise models


@dataclass(frozen=True)
class Fit:
    """A fit of some of the terms. Each array has one entry for each noise model."""

    coefficients: Floats  # of the terms
    variances: Floats  # of the coefficients, in units of the noise's variance
    squares: Floats  # the sum of the squared residuals
    log_determinants: Floats
    prior: Floats  # the probability of each noise model, before this series was seen
    runs: int

    @cached_property
    def evidence(self) -> float:
        """Return the log likelihood, with the coefficients, the noise scale and the noise model integrated out."""
        return float(np.logaddexp.reduce(self._evidences(self.log_determinants, self.squares)))

    @cached_property
    def posterior(self) -> Floats:
        """Return the probability of each noise model, given the series."""
        return np.exp(self._evidences(self.log_determinants, self.squares) - self.evidence)

    def _evidences(self, log_determinants: Floats, squares: Floats) -> Floats:
        found: Floats = np.log(self.prior) - (log_determinants + (self.runs - 1) * np.log(squares)) / 2
        return found

    def evidence_without_each(self) -> Floats:
        """Return what the evidence would be with each one of the terms left out."""
        squares = self.squares + (self.coefficients**2 / self.variances).T
        log_determinants = self.log_determinants + np.log(self.variances).T
        found: Floats = np.logaddexp.reduce(self._evidences(log_determinants, squares), axis=1)
        return found

    def estimate(self, term: int, alpha: float) -> Estimate:
        """Return one term's coefficient, with an interval that allows for the doubt about the noise model."""
        freedom, coefficients = self.runs - self.coefficients.shape[1], self.coefficients[:, term]
        centre = float(self.posterior @ coefficients)
        variances = self.variances[:, term] * self.squares / freedom + (coefficients - centre) ** 2
        half_width = student_quantile(freedom + 1, alpha) * sqrt(self.posterior @ variances)
        return Estimate(centre, (half_width, half_width))


class Regression:
    """A series and the terms that might explain it, ready to be fitted with any few of them."""

    def __init__(self, values: Floats, design: Floats, excess: Floats) -> None:
        """`design` has a column for each term. `excess` is each run's variance beyond the usual, in units of that."""
        self._products, self._log_determinants = _weighted_products(np.column_stack([design, values]), excess)
        self._runs = len(values)

    def fit(self, terms: Sequence[int], prior: Floats) -> Fit:
        """Return the fit with these columns of the design matrix, under every noise model."""
        chosen = self._products[:, terms]
        gram, with_values = chosen[:, :, terms], chosen[:, :, -1]
        inverse = np.asarray(np.linalg.inv(gram), dtype=np.float64)
        coefficients = (inverse @ with_values[:, :, None])[:, :, 0]
        squares = self._products[:, -1, -1] - (coefficients * with_values).sum(axis=1)
        return Fit(
            coefficients=coefficients,
            variances=inverse.diagonal(axis1=1, axis2=2),
            squares=np.maximum(squares, 0) + self._runs * MIN_DRIFT**2,
            log_determinants=self._log_determinants + np.linalg.slogdet(gram)[1],
            prior=prior,
            runs=self._runs,
        )


def _weighted_products(columns: Floats, excess: Floats) -> tuple[Floats, Floats]:
    """Return X' inverse(C) X for the columns X, and the log determinant of C, for each noise model's covariance C.

    Subtracting the autocorrelation times the row before leaves noise that only neighbours share. Its covariance is
    tridiagonal, so all the models are solved end to end in one pass, in time that is linear in the number of runs.
    """
    shares, correlations = _SHARES[:, None], _AUTOCORRELATIONS[:, None]
    rows = np.tile(columns, (len(shares), 1, 1))
    rows[:, 1:] -= correlations[:, :, None] * columns[:-1]
    independent = 1 - shares + excess  # the variance that a run shares with no other
    diagonal, off_diagonal = shares + independent, -correlations * independent
    diagonal[:, 1:] += correlations**2 * (independent[:, :-1] - shares)
    off_diagonal[:, -1] = 0  # One model's last run is no neighbour of the next model's first.
    pivots, _, solved, _ = dptsv(diagonal.ravel(), off_diagonal.ravel()[:-1], rows.reshape(-1, columns.shape[1]))
    return rows.transpose(0, 2, 1) @ solved.reshape(rows.shape), np.log(pivots).reshape(independent.shape).sum(axis=1)
