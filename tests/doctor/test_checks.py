"""Each check passes on a right figure and fails on a wrong one.

The summaries are real ones, of an engine whose times are scripted, so none depends on the machine's speed.
"""

from copy import deepcopy

import pytest
from helpers import scripted

from tokenpace.doctor.verify import checks
from tokenpace.doctor.verify.checks import BASELINE, COPY, NOISY, SLOWED, WRONG, Estimate
from tokenpace.doctor.verify.plants import ALLOCATING_PROMPT, PACED_PROMPT
from tokenpace.errors import MeasureError

PLANTED = 256 << 20


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Three variants with a TTFT of 1 s. Their TPOT is 10 ms, but 11 ms for the slowed one."""
    steps = {BASELINE: 0.01, COPY: 0.01, SLOWED: 0.011}
    variants = [{"name": name, "token_s": seconds} for name, seconds in steps.items()]
    options = {"prompt_tokens": [ALLOCATING_PROMPT, PACED_PROMPT], "num_trials": 24, "rounds": 6}
    return scripted(variant=variants, output=tmp_path_factory.mktemp("run") / "run.jsonl", **options).to_dict()


@pytest.fixture
def summary(recorded):
    return deepcopy(recorded)


def scale(summary, metric, factor):
    for row in summary["rows"]:
        row["metrics"][metric] = {end: row["metrics"][metric][end] * factor for end in ("value", "low", "high")}


def set_speedup(summary, variant, low, high, verdict):
    for one in summary["comparisons"]:
        if one["variant"] == variant:
            one.update(speedup={"value": (low + high) / 2, "low": low, "high": high}, verdict=verdict)


@pytest.mark.parametrize("check", [checks.stopwatch, checks.load_client])
@pytest.mark.parametrize(("metric", "factor"), [("ttft_ms", 0.9), ("ttft_ms", 1.1), ("tpot_ms", 7 / 8)])
def test_a_wrong_time_fails(summary, check, metric, factor):
    assert check(summary, 1, 0.01).passed
    scale(summary, metric, factor)
    found = check(summary, 1, 0.01)
    assert (found.passed, found.failure) == (False, WRONG) and metric in found.reason
    assert found.measured[metric].value == pytest.approx(factor * found.expected[metric].value, rel=0.01)


def test_a_decode_speed_that_counts_the_first_token_fails(summary):
    bare = [99, 100, 101] * 4 + [30]  # One stall changes nothing.
    assert checks.bare_loop(summary, bare).passed
    scale(summary, "decode_tps", 8 / 7)
    assert checks.bare_loop(summary, bare).failure == WRONG


@pytest.mark.parametrize("bare", [[60, 100, 140] * 4, [100] * 5], ids=["scattered", "too few"])
def test_a_right_value_does_not_pass_through_too_much_noise(summary, bare):
    found = checks.bare_loop(summary, bare)
    assert (found.passed, found.failure) == (False, NOISY)


@pytest.mark.parametrize(("half_width", "failure"), [(0.5, WRONG), (3, None), (6, NOISY)])
def test_the_tolerance_follows_the_noise_up_to_a_limit(half_width, failure):
    measured = Estimate(105, 105 - half_width, 105 + half_width)
    assert checks.judged("stopwatch", {"ms": Estimate.exactly(100)}, {"ms": measured}).failure == failure


@pytest.mark.parametrize(("added", "failure"), [(PLANTED, None), (0, WRONG), (-5, WRONG), (2 * PLANTED, WRONG)])
def test_a_peak_must_grow_by_the_allocation(summary, added, failure):
    for row in summary["rows"]:  # As on a GPU, all the peaks of a row are equal, and so have no interval.
        peak = 10**9 + added * (row["case"]["prompt_tokens"] == ALLOCATING_PROMPT)
        row["metrics"]["peak_memory_bytes"] = {"value": peak, "low": None, "high": None}
    assert checks.peak_memory(summary, PLANTED).failure == failure


@pytest.mark.parametrize(
    ("low", "high", "verdict", "failure"),
    [
        (0.975, 1.025, "unclear", None),
        (1.013, 1.017, "same", WRONG),
        (1.005, 1.045, "faster", WRONG),
        (0.93, 1.07, "unclear", NOISY),
    ],
)
def test_identical_variants_must_be_found_alike(summary, low, high, verdict, failure):
    assert checks.identical_variants(summary).passed
    set_speedup(summary, COPY, low, high, verdict)
    assert checks.identical_variants(summary).failure == failure


@pytest.mark.parametrize(
    ("low", "high", "verdict", "failure"),
    [
        (0.99, 1.01, "same", WRONG),
        (0.945, 0.955, "slower", WRONG),
        (0.82, 0.84, "slower", WRONG),
        (0.90, 0.92, "unclear", WRONG),
        (0.83, 0.99, "slower", NOISY),
    ],
)
def test_a_slowdown_must_be_found_at_its_size(summary, low, high, verdict, failure):
    found = checks.planted_slowdown(summary, 0.001)
    assert found.passed and found.expected["speedup"].value == pytest.approx(10 / 11, rel=0.001)
    set_speedup(summary, SLOWED, low, high, verdict)
    assert checks.planted_slowdown(summary, 0.001).failure == failure


def test_verdicts_from_whole_trials_say_nothing_of_time_slices(summary):
    assert not checks.used_time_slices(summary)
    for one in summary["comparisons"]:
        one["method"] = "steps"
    assert checks.used_time_slices(summary)


def test_a_failed_row_gives_its_cause(summary):
    for row in summary["rows"]:
        if row["variant"] == COPY:
            row.update(status="out_of_memory", message="no room")
    with pytest.raises(MeasureError, match="no room"):
        checks.identical_variants(summary)
