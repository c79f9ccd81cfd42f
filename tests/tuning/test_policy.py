"""Seeded simulations of tunes on a noisy machine, through the real policy and summary."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import figures_of
from simulated_tune import MIB, Machine, Made, Simulation, begun, simulate

from tokenpace.records.tuning import Final, Spent

RUNS = 20


def twenty(seed):
    """A baseline, one that is 50 times slower, two broken ones that are fastest, and several close to the best."""
    random = np.random.default_rng([seed, 1])
    speeds = [*(1.6 * np.exp(-random.uniform(0, 0.15, 6))), *np.exp(random.uniform(-0.7, 0.35, 10))]
    others = [*map(Made, speeds), Made(0.02), Made(2.2, kl=0.4), Made(1.8, kl=0.05)]
    return {"base": Made(), **{f"c{number}": others[place] for number, place in enumerate(random.permutation(19))}}


def tuning_of(simulation):
    return figures_of(simulation.run)["tuning"]


def outcomes(simulation):
    return {one["name"]: one["outcome"] for one in tuning_of(simulation)["candidates"]}


def seconds_on(simulation, name):
    return sum(one.seconds / len(one.variants) for one in simulation.run.race.spent if name in one.variants)


def tasks_of(simulation, name):
    return [one.task for one in simulation.run.race.spent if name in one.variants]


# A GPU's trials cannot take turns, but it is far steadier than a shared CPU.
@pytest.mark.parametrize(("pausing", "wander", "runs"), [("fair", 0.15, 40), (None, 0.03, 20)])
@pytest.mark.slow
def test_of_twenty_the_winner_is_within_three_percent_of_the_best_and_its_interval_holds(pausing, wander, runs):
    near = held = 0
    for seed in range(runs):
        truths = twenty(seed)
        tuning = tuning_of(simulate(truths, seed, pausing, wander))
        winner, speedup = truths[tuning["best"]], tuning["speedup"]
        assert winner.kl < 0.01 and tuning["spent_s"] <= 600
        near += winner.speed >= 0.97 * max(one.speed for one in truths.values() if one.kl < 0.01)
        held += speedup["low"] <= winner.speed <= speedup["high"]
    assert near >= 0.95 * runs and held >= 0.95 * runs


def test_the_luck_that_picks_one_of_many_twins_is_in_no_figure():
    truths = {name: Made() for name in ["base", *"abcdefghijklmno"]}
    in_race, afresh, crowned = [], [], 0
    for seed in range(RUNS):
        simulation = simulate(truths, seed, None, budget=150, max_kl=None)
        figures = figures_of(simulation.run)
        crowned += figures["tuning"]["best"] != "base"
        if finalist := figures["tuning"]["finalist"]:
            own, base = (simulation.run.race.trials[list(truths).index(name)] for name in (finalist, "base"))
            in_race.append(base.cost_s / own.cost_s)
            afresh += [one["speedup"]["value"] for one in figures["tuning"]["candidates"] if one["fresh"]]
            assert {row["variant"] for row in figures["rows"]} == {"base", finalist}
            assert all(trial.round < 100 for trial in simulation.run.all_trials(truths, own.case))
    assert np.mean(np.log(in_race)) > 0.05 and abs(np.mean(np.log(afresh))) < 0.015
    assert crowned <= 0.05 * RUNS


def test_clear_losers_cost_little_and_a_broken_one_is_never_raced():
    truths = {"base": Made(), "crawls": Made(0.02), "half": Made(0.5), "broken": Made(4, kl=1), "good": Made(2)}
    simulation = simulate(truths | {"close": Made(1.9)}, wander=0.05)
    assert outcomes(simulation).items() >= {"crawls": "too_slow", "broken": "quality", "good": "best"}.items()
    assert tasks_of(simulation, "half") == ["screening"] and tasks_of(simulation, "broken") == ["screening", "scoring"]
    assert seconds_on(simulation, "crawls") < 30 and "heat" in tasks_of(simulation, "close")


@pytest.mark.parametrize("budget", [1, 5, 20, 45, 90, 200])
def test_it_keeps_to_any_budget_and_names_no_winner_that_is_unscored(budget):
    for seed in range(3):
        truths = twenty(seed)
        tuning = tuning_of(simulate(truths, seed, budget=budget))
        assert tuning["spent_s"] <= budget
        assert tuning["best"] is None or truths[tuning["best"]].kl < 0.01
        assert tuning["verdict"] == "faster" or budget < 200


def test_more_budget_reopens_the_race_and_less_loses_nothing():
    truths = {"base": Made(), "fair": Made(1.3), **{f"c{n}": Made(0.6) for n in range(20)}, "last": Made(2)}
    simulation = simulate(truths, budget=110)
    before, run = tuning_of(simulation), simulation.run
    assert before["best"] == "fair" and outcomes(simulation)["last"] == "untried"
    run.add(replace(run.budget, budget=50))
    assert figures_of(simulation.follow())["tuning"]["speedup"] == before["speedup"]
    run.add(replace(run.budget, budget=500))
    after = figures_of(simulation.follow())
    assert after["tuning"]["best"] == "last" and {row["variant"] for row in after["rows"]} == {"base", "last"}
    assert after["tuning"]["speedup"]["low"] < 2 < after["tuning"]["speedup"]["high"]


@pytest.mark.parametrize("seed", range(5))
def test_a_leader_is_not_written_off_because_the_machine_was_slower_before_a_resume(seed):
    truths = {"base": Made(), "best": Made(1.8), "late": Made(1.5)}
    simulation = Simulation(begun(truths, max_kl=None), truths, Machine(seed, wander=0.03))
    run = simulation.follow(most_moves=2)
    assert {trial.variant for trial in run.race.trials} == {"base", "best"}
    run.add(Spent("setup", [], 1))
    simulation.truths = {name: replace(one, speed=3 * one.speed) for name, one in truths.items()}
    simulation.follow()
    assert tuning_of(simulation)["best"] == "best"


def test_a_tune_that_is_stopped_anywhere_has_a_report_and_claims_no_speedup_from_the_race():
    truths = {"base": Made(), "a": Made(1.5), "b": Made(1.45), "c": Made(3, kl=1)}
    simulation = Simulation(begun(truths, budget=200), truths, Machine(0))
    while not simulation.run.finished:
        figures = figures_of(simulation.follow(len(simulation.moves) + 1))
        if not any(isinstance(move, Final) for move in simulation.moves):
            assert not (figures["rows"] or figures["tuning"]["best"] or figures["tuning"]["speedup"])
    assert figures["tuning"]["best"] in "ab"


@pytest.mark.parametrize("task", ["screening", "heat", "scoring", "final"])
def test_a_leader_that_hangs_costs_only_itself(task):
    simulation = simulate({"base": Made(), "hangs": Made(1.6, hangs_in=task), "next": Made(1.5)}, wander=0.02)
    tuning = tuning_of(simulation)
    assert (tuning["best"], tuning["verdict"]) == ("next", "faster")
    assert outcomes(simulation)["hangs"] == ("unscored" if task == "scoring" else "timeout")


def test_a_baseline_over_the_memory_limit_gives_way_to_one_that_is_slower():
    truths = {"base": Made(mib=1500), "large": Made(3, mib=1100), "small": Made(0.3, mib=400)}
    simulation = simulate(truths, max_memory=1024 * MIB)
    tuning = tuning_of(simulation)
    assert outcomes(simulation) == {"small": "best", "base": "memory", "large": "memory"}
    assert tuning["verdict"] == "slower" and tuning["speedup"]["low"] < 0.3 < tuning["speedup"]["high"]
    assert tuning_of(simulate(truths, max_memory=MIB))["best"] is None


def test_one_that_cannot_be_scored_wins_only_with_no_limit_on_quality():
    truths = {"base": Made(), "opaque": Made(3, kl=None)}
    assert outcomes(simulate(truths)) == {"base": "best", "opaque": "unscored"}
    unlimited = simulate(truths, max_kl=None)
    assert outcomes(unlimited)["opaque"] == "best" and "scoring" not in {one.task for one in unlimited.run.race.spent}


def test_one_whose_score_does_not_cover_its_cache_does_not_win():
    truths = {"base": Made(), "cache": Made(3, settings=(("engine", "transformers"), ("kv_cache", "quantized")))}
    assert outcomes(simulate(truths)) == {"base": "best", "cache": "unscored"}


def test_only_what_builds_on_a_good_candidate_is_tried():
    roots = {"base": Made(), "fast": Made(2), "broken": Made(2.5, kl=1)}
    truths = roots | {f"{name} more": replace(made, speed=1.1 * made.speed) for name, made in roots.items()}
    found = outcomes(simulate(truths, wander=0.05, builds_on={f"{name} more": [name] for name in roots}))
    assert (found["fast more"], found["base more"], found["broken more"]) == ("best", "untried", "untried")


def test_a_lossy_option_is_scored_before_it_races_and_an_exact_one_only_if_it_wins():
    def of_base(speed, kl=0.001, **settings):
        return Made(speed, kl, settings=(("model", "base"), *settings.items()))

    truths = {"base": Made(), "cache": of_base(1.6, 1, kv_cache="q4_0"), "two": of_base(1.5, threads=2)}
    truths |= {"four": of_base(1.35, threads=4), "both": of_base(1.7, 1, kv_cache="q4_0", threads=2)}
    builds_on = {"cache": ["base"], "two": ["base"], "four": ["base"], "both": ["cache", "two"]}
    simulation = simulate(truths, wander=0.01, builds_on=builds_on)
    assert tasks_of(simulation, "cache") == ["screening", "scoring"] and not tasks_of(simulation, "both")
    assert outcomes(simulation)["two"] == "best" and "scoring" not in tasks_of(simulation, "four")


def test_a_finalist_that_outgrows_the_memory_limit_gives_way():
    truths = {"base": Made(), "grows": Made(3, mib_in_final=700), "too": Made(2.5, mib_in_final=700), "fits": Made(2)}
    found = outcomes(simulate(truths, wander=0.01, max_memory=600 * MIB))
    assert (found["grows"], found["too"], found["fits"]) == ("memory", "memory", "best")


def test_slow_scoring_still_leaves_a_race():
    truths = {"base": Made(), "slow": Made(0.4), "fast": Made(2)}
    simulation = Simulation(begun(truths), truths, Machine(0))
    simulation.score_s = 250
    assert figures_of(simulation.follow())["tuning"]["best"] == "fast"


def test_heats_hold_only_as_many_as_fit_in_memory():
    def most_loaded(mib, **options):
        truths = {name: Made(mib=mib) for name in ["base", *"abcde"]}
        return max(len(one.variants) for one in simulate(truths, budget=150, max_kl=None, **options).run.race.spent)

    assert [most_loaded(1200), most_loaded(3000), most_loaded(4800), most_loaded(1, workers="alternate")] == [
        3,
        2,
        1,
        1,
    ]


def test_candidates_that_run_alone_are_told_apart_by_repeats():
    truths = {"base": Made(), "a": Made(1.5), "b": Made(1.4), "c": Made(1.3)}
    assert {tuning_of(simulate(truths, seed, None, 0.05, workers="alternate"))["best"] for seed in range(3)} == {"a"}


def test_a_slower_candidate_with_less_memory_is_scored_for_the_trade():
    simulation = simulate({"base": Made(), "fast": Made(3), "frugal": Made(0.9, mib=200), "dull": Made(0.8)}, wander=0)
    scored = {one["name"] for one in tuning_of(simulation)["candidates"] if one["kl"]}
    assert scored == {"base", "fast", "frugal"}
