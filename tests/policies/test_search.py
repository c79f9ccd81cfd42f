"""The search for a server's capacity: the real policy and trial sizes, on simulated servers."""

from dataclasses import replace
from random import Random

import pytest
from helpers import figures_of, made_run
from simulated_server import Slots, at_rate, simulate, with_users

from tokenpace import Summary
from tokenpace.plan.options import LoadPlan
from tokenpace.policies import next_step
from tokenpace.records import End, Failure, Run
from tokenpace.report import formats
from tokenpace.summary.single import summarize
from tokenpace.workloads import sizing

LENGTH = 4


def search(servers, first=None, slo=None, records=(), most_steps=100, **budget):
    first, slo = first or with_users(8), slo or {"ttft": 0.2}
    plan = LoadPlan.model_construct(find=first.level_kind, slo=slo)
    run = made_run([first], records, names=servers, command="load", find=plan.find, slo=slo, slo_target=0.99)
    run.budget, made = replace(run.budget, **budget), list(records)
    while (step := next_step(run)) and len(made) < most_steps:
        (name,), case = step.variants, step.case
        count = sizing.next_count(plan, run, [name], case, sizing.usual_count(plan, run, case))
        made.append(simulate(servers[name], case, [LENGTH] * count, len(made), variant=name))
        run.add(made[-1])
    if not step:
        run.add(End())
    return run, made


def level_of(run):
    (level,) = figures_of(run)["service_levels"]
    return level


def test_it_finds_a_known_capacity_in_at_most_12_probes():
    for seed in range(20):
        slots = round(400 ** Random(seed).random())
        level = level_of(search({"a": Slots(slots, jitter=0.05)})[0])
        assert 0.95 * slots <= level["highest"] <= slots < level["lowest_failing"]
        assert level["lowest_failing"] <= max(1 + level["highest"], 1.05 * level["highest"])
        assert level["search"]["probes"] <= 12 and level["confirmed"] and level["requests"] >= 299
        assert (level["limited_by"], level["search"]["stopped_by"]) == ("ttft", None)


def test_a_rate_is_never_found_above_capacity_however_lax_the_slo():
    level = level_of(search({"a": Slots(4)}, at_rate(2), {"ttft": 1000})[0])
    assert 0.85 * 16 <= level["highest"] <= 16.5 and level["limited_by"] == "queue_growing"


def test_a_resumed_search_ends_as_an_unbroken_one():
    servers = {"a": Slots(21)}
    whole, trials = search(servers)
    broken = search(servers, most_steps=3)[0]
    assert not level_of(broken)["search"]["finished"] and "stopped before" in formats.render(
        figures_of(broken), "table"
    )
    assert figures_of(search(servers, records=trials[:3])[0]) == figures_of(whole)
    assert next_step(Run(whole.header, trials)) is None


def test_a_server_that_never_fails_stops_at_the_ceiling():
    run, _ = search({"a": Slots()}, max_level=50)
    level = level_of(run)
    assert (level["highest"], level["lowest_failing"], level["search"]["stopped_by"]) == (50, None, "max_level")
    assert "holds at least 50 users" in formats.render(figures_of(run), "table")


def test_it_stops_when_its_time_is_up():
    run, trials = search({"a": Slots(100)}, max_search_time=2.5)
    assert (len(trials), level_of(run)["search"]["stopped_by"], level_of(run)["confirmed"]) == (
        3,
        "max_search_time",
        False,
    )


@pytest.mark.parametrize("first", [with_users(8), at_rate(2)])
def test_an_slo_that_one_request_misses(first):
    level = level_of(search({"a": Slots(prefill=1)}, first)[0])
    assert (level["highest"], level["search"]["stopped_by"]) == (None, "lowest_level")


def test_a_level_at_which_the_server_died_has_failed():
    run, _ = search({"a": Slots()}, records=[Failure("a", with_users(8), "error", "it died")])
    level = level_of(run)
    assert Summary(summarize(run)).exit_code == 0
    assert (level["highest"], level["lowest_failing"], level["limited_by"]) == (7, 8, "errors")


def test_variants_are_searched_in_turn_and_compared():
    run, trials = search({"a": Slots(10), "b": Slots(14)})
    figures = figures_of(run)
    assert {trial.variant for trial in trials[:2]} == {"a", "b"} and not figures["comparisons"]
    assert figures["service_levels"][1]["ratio"] == {"value": 1.4, "low": 1.4, "high": 1.4}
    assert "b holds 1.40x the users of a." in formats.render(figures, "table")
