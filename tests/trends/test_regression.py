import numpy as np
import pytest

from tokenpace.trends import regression


def test_the_fit_is_that_of_least_squares_with_the_whole_covariance():
    rng, runs = np.random.default_rng(0), np.arange(12)
    values, excess, terms = rng.normal(size=12), rng.random(12), np.column_stack([np.ones(12), runs >= 5])
    fit = regression.Regression(values, terms, excess).fit([0, 1], regression.UNIFORM_PRIOR)
    for model, (share, correlation) in enumerate(zip(regression._SHARES, regression._AUTOCORRELATIONS, strict=True)):
        covariance = share * correlation ** np.abs(runs - runs[:, None]) + np.diag(1 - share + excess)
        weighted = terms.T @ np.linalg.inv(covariance)
        assert fit.coefficients[model] == pytest.approx(np.linalg.solve(weighted @ terms, weighted @ values))
        determinant = np.linalg.det(covariance) * np.linalg.det(weighted @ terms)
        assert fit.log_determinants[model] == pytest.approx(np.log(determinant))
