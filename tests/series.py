"""Made-up series of runs, with the kinds of noise that real machines have. Each has a criteria deviation near 1."""

import numpy as np
from scipy.signal import lfilter

from tokenpace.trends.change_points import Series, fit_trends


def normal(rng, runs):
    return rng.normal(size=runs)


def heavy_tails(rng, runs):
    return rng.standard_t(3, runs) / 3**0.5


def slow_runs(rng, runs):
    """One run in twenty shares the machine, and is far slower."""
    return rng.normal(size=runs) - (rng.random(runs) < 0.05) * rng.uniform(5, 20, runs)


def autocorrelated(rng, runs, correlation=0.5):
    """Each run keeps a part of the last one's error."""
    return lfilter([(1 - correlation**2) ** 0.5], [1, -correlation], rng.normal(size=runs + 50))[50:]


def strongly_autocorrelated(rng, runs):
    return autocorrelated(rng, runs, 0.8)


def partly_autocorrelated(rng, runs):
    """Half of the variance is strongly autocorrelated, which the other half makes hard to see."""
    return (autocorrelated(rng, runs, 0.8) + rng.normal(size=runs)) / 2**0.5


def two_modes(rng, runs):
    """A run lands on one of two kinds of host, which look alike."""
    return 2 * (rng.random(runs) < 0.3) + 0.3 * rng.normal(size=runs)


def smaller_budget(rng, runs):
    """The last fifth of the runs have fewer trials, and so three times the noise."""
    return rng.normal(size=runs) * _budget_noise(runs)


def _budget_noise(runs):
    return np.where(np.arange(runs) < 0.8 * runs, 1, 3)


NOISES = (
    normal,
    heavy_tails,
    slow_runs,
    autocorrelated,
    strongly_autocorrelated,
    partly_autocorrelated,
    two_modes,
    smaller_budget,
)
DRIFT = 0.03


def trends_of(all_values, errors=None, margin=0.02):
    all_series = [Series(range(len(values)), values, errors) for values in all_values]
    return [trend for trend, _ in fit_trends(all_series, margin)]


def simulated(rng, noise, figures, runs=50, changing=0, size=3):
    """The trends of so many figures with independent noise, and the run at which the first few of them change."""
    place = int(rng.integers(runs // 5, runs - runs // 5 + 1))
    all_values = [DRIFT * noise(rng, runs) for _ in range(figures)]
    for values in all_values[:changing]:
        values[place:] -= size * DRIFT
    errors = DRIFT * _budget_noise(runs) if noise is smaller_budget else None
    return trends_of(all_values, errors), place


def false_alarms(noise, figures, histories, runs=50):
    """The share of flat histories in which any figure shows a change."""
    rng = np.random.default_rng(0)
    found = (simulated(rng, noise, figures, runs)[0] for _ in range(histories))
    return np.mean([any(trend.change_points or trend.gradual_change for trend in history) for history in found])


def well_placed(noise, figures, histories, changing=1, **options):
    """The share of histories in which the first figure shows one change point, within one run of the true one."""
    rng = np.random.default_rng(1)
    found = (simulated(rng, noise, figures, changing=changing, **options) for _ in range(histories))
    return np.mean(
        [[abs(point.index - place) <= 1 for point in first.change_points] == [True] for (first, *_), place in found]
    )
