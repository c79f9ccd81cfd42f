import numpy as np
import pytest

from tokenpace.metrics import samples
from tokenpace.metrics.samples import Samples

RANDOM = np.random.default_rng(0)


def pooled(values):
    found = Samples()
    for some in np.array_split(values, 30):
        found.add(some)
    return found


def test_few_samples_give_exact_figures():
    found = pooled(values := RANDOM.lognormal(3, 1, 1000))
    assert (found.mean(), found.median()) == (values.mean(), np.median(values))
    assert found.percentile(99) == np.percentile(values, 99)


@pytest.mark.parametrize(
    "values",
    [RANDOM.lognormal(3, 4, 20_001), np.repeat([10.0, 500.0], 5000), np.repeat([0.0, 0.0, 25.0], 2000)],
    ids=["spread", "two values", "mostly zero"],
)
def test_many_samples_give_an_exact_mean_and_percentiles_within_a_hundredth_of_a_percent(monkeypatch, values):
    monkeypatch.setattr(samples, "MOST_EXACT", 1000)
    found = pooled(values)
    assert (len(found), found.mean()) == (len(values), pytest.approx(values.mean(), rel=1e-12))
    estimates = [found.median(), found.percentile(90), found.percentile(99)]
    assert estimates == pytest.approx(np.percentile(values, [50, 90, 99]), rel=1e-4, abs=0)
