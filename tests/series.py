"""Made-up series of runs, with the kinds of noise that real machines have. Each has a standard deviation near 1."""

import numpy as np
from scipy.signal import lfilter

from tokenpace.history.changes import Series
from tokenpace.history.trends import Measured, trends


def normal(rng, runs):
    return rng.normal(size=runs)


def heavy_tails(rng, runs):
    return rng.standard_t(3, runs) / 3**0.5


def slow_runs(rng, runs):
    """One run in twenty shares the machine, and is far slower."""
    return rng.normal(size=runs) - (rng.random(runs) < 0.05) * rng.uniform(5, 20, runs)


def wander(rng, runs, persistence=0.5):
    """Each run keeps a part of the last one's error."""
    return lfilter([(1 - persistence**2) ** 0.5], [1, -persistence], rng.normal(size=runs + 50))[50:]


def slow_wander(rng, runs):
    return wander(rng, runs, 0.8)


def hidden_wander(rng, runs):
    """Half of the variance is a slow wander, which the other half makes hard to see."""
    return (wander(rng, runs, 0.8) + rng.normal(size=runs)) / 2**0.5


def two_modes(rng, runs):
    """A run lands on one of two kinds of host, which look alike."""
    return 2 * (rng.random(runs) < 0.3) + 0.3 * rng.normal(size=runs)


def smaller_budget(rng, runs):
    """The last fifth of the runs have fewer trials, and so three times the noise."""
    return rng.normal(size=runs) * _budget_noise(runs)


def _budget_noise(runs):
    return np.where(np.arange(runs) < 0.8 * runs, 1, 3)


NOISES = (normal, heavy_tails, slow_runs, wander, slow_wander, hidden_wander, two_modes, smaller_budget)
DRIFT = 0.03


def trends_of(all_values, errors=None, margin=0.02):
    measured = [Measured(range(len(values)), Series(values, errors)) for values in all_values]
    return [trend for trend, _ in trends(measured, margin)]


def simulated(rng, noise, figures, runs=50, slicing=0, step=3):
    """The trends of so many figures with independent noise, and the run at which the first few of them step."""
    place = int(rng.integers(runs // 5, runs - runs // 5 + 1))
    all_values = [DRIFT * noise(rng, runs) for _ in range(figures)]
    for values in all_values[:slicing]:
        values[place:] -= step * DRIFT
    errors = DRIFT * _budget_noise(runs) if noise is smaller_budget else None
    return trends_of(all_values, errors), place


def false_alarms(noise, figures, histories, runs=50):
    """The share of flat histories in which any figure shows a change."""
    rng = np.random.default_rng(0)
    found = (simulated(rng, noise, figures, runs)[0] for _ in range(histories))
    return np.mean([any(trend.steps or trend.creep for trend in history) for history in found])


def well_placed(noise, figures, histories, slicing=1, **options):
    """The share of histories in which the first figure shows one step, within one run of the true one."""
    rng = np.random.default_rng(1)
    found = (simulated(rng, noise, figures, slicing=slicing, **options) for _ in range(histories))
    return np.mean([[abs(step.place - place) <= 1 for step in first.steps] == [True] for (first, *_), place in found])
