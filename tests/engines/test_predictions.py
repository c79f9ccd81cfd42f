"""The KL from a few kept tokens, against that of whole distributions."""

from random import Random

import numpy as np
import pytest

from tokenpace.engines.passages import Passage, grouped
from tokenpace.engines.predictions import Distribution, Prediction


def estimated(own, other, seed=0):
    return Prediction.of(own, None, Random(seed)).compared_with(other).kl


@pytest.mark.parametrize("noise", [0.01, 0.3, 1])
@pytest.mark.parametrize("steepness", [0.8, 1.1, 2])
def test_the_kl_holds_even_where_most_of_the_mass_is_in_the_tail(steepness, noise):
    random, found, true = np.random.default_rng(0), 0, 0
    zipf = -steepness * np.log(np.arange(1, 8001))
    for seed in range(200):
        own, other = Distribution.of_logits(zipf), Distribution.of_logits(zipf + random.normal(0, noise, len(zipf)))
        found += estimated(own, other, seed)
        true += np.exp(own.log_probs) @ (own.log_probs - other.log_probs)
    assert found == pytest.approx(true, rel=0.07)


def test_a_tiny_vocabulary_is_exact():
    own, other = Distribution.of_logits(np.log([0.5, 0.5])), Distribution.of_logits(np.log([0.9, 0.1]))
    assert estimated(own, other) == pytest.approx(0.5 * np.log(0.5 / 0.9) + 0.5 * np.log(0.5 / 0.1))


def test_a_token_that_is_ruled_out_or_missing_gives_a_large_finite_kl():
    own = Distribution.of_logits([0, 0, 0])
    assert (
        10
        < estimated(own, Distribution.of_logits([0, 0, -np.inf]))
        == estimated(own, Distribution.of_logits([0, 0]))
        < 50
    )


def test_batches_hold_passages_of_like_length_and_few_long_ones():
    lengths = [10] * 17 + [50, 500, 3000, 3001]
    groups = grouped([Passage([0] * length, 48) for length in lengths])
    assert groups == [list(range(16)), [16, 17], [18], [19], [20]]
