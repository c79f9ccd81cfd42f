import pytest

from tokenpace.records import Case, End, Header, Run, Trace, Trial, Usage, Variant
from tokenpace.summary.single import summarize

PLAN = {"precision": 0.02, "margin": 0.02, "num_trials": None, "fail_if_slower": None, "fail_if_memory_grows": None}
SCATTERED = [1.0, 1.3, 0.8, 1.2, 1.0, 1.3, 0.8, 1.2]


def warnings(seconds, usage):
    case = Case(8, 1, 1)
    trials = [Trial("a", case, [Trace(0, [s], 8, 1)], index=i, usage=usage) for i, s in enumerate(seconds)]
    return summarize(Run(Header("run", PLAN, [Variant("a", {})], [case], {}), [*trials, End()]))["warnings"]


@pytest.mark.parametrize(
    ("seconds", "usage", "cause"),
    [
        (SCATTERED, Usage(1, 1, 1.8), "Other processes kept 0.8 cores busy: stop them"),
        (SCATTERED, Usage(1, 1, 1, 0.3), "hypervisor took 0.30 cores"),
        (SCATTERED[:3], Usage(1, 1, 1), "3 trials are few"),
        (sorted(SCATTERED), Usage(1, 1, 1), "It drifted by -29%"),
        (SCATTERED, Usage(0.01, 0.01, 0.01), "use a larger case"),
        (SCATTERED, Usage(1, 1, 1), "shared host"),
    ],
)
def test_noise_is_put_down_to_its_likely_cause(seconds, usage, cause):
    (warning,) = warnings(seconds, usage)
    assert warning["code"] == "noisy" and cause in warning["message"]


def test_steady_figures_raise_no_warning_even_on_a_busy_machine():
    assert warnings([1.0, 1.001, 0.999] * 3, Usage(1, 1, 1.8)) == []
