"""What the report of a tune says, in each format."""

import csv
import re
from dataclasses import replace
from io import StringIO

import pytest
from helpers import SAVED
from simulated_tune import MIB, Machine, Made, Simulation, begun, simulate

import tokenpace
from tokenpace.api import Summary
from tokenpace.records.tuning import Final
from tokenpace.summary.single import summarize

FIELD = {"base": Made(), "quick": Made(2, mib=300), "near": Made(1.7), "broken": Made(3, kl=0.4, mib=200)}


def summary_of(run):
    return Summary(summarize(run), runs={"": run})


def text_of(truths, **options):
    return " ".join(summary_of(simulate(truths, wander=0.02, **options).run).render().split())


def test_the_answer_leads_and_only_the_fresh_speedup_has_an_interval():
    text = text_of(FIELD)
    assert re.search(r"Best: quick, output (2\.0|1\.9)\d*x as fast as the baseline \(", text)
    assert "300 MiB of memory and a KL from the baseline of 0.0010" in text
    assert "broken looked faster, but its KL is 0.40." in text and "Limits: a KL of 0.01." in text
    assert re.search(r"near ~1\.\dx 500 MiB \S+ slower base baseline .* broken ~\S+x 200 MiB 0.40 over --max-kl", text)


def test_a_winner_is_only_the_best_of_those_tried_when_time_ran_out():
    text = text_of(
        {"base": Made(), "quick": Made(2)} | {f"slow{number}": Made(0.6) for number in range(30)}, budget=100
    )
    assert "Best of those tried: quick, output" in text and "for lack of time" in text


def test_a_phase_that_the_winner_loses_is_in_the_answer():
    variants = ["name=old", "name=new prefill_s=0.25 token_s=0.02"]
    options = {"engine": "scripted", "prompt_tokens": 8, "generation_tokens": 4, "num_trials": 8, "max_kl": "none"}
    text = " ".join(tokenpace.tune(variant=variants, **options).render().split())
    assert "Best: new, output 3." in text and re.search(r"But it has decode 0\.(49|50)\d*x as fast", text)
    assert "But it has" not in text_of(FIELD)


def test_a_kl_that_is_only_rounding_is_not_spelled_out():
    text = text_of({"base": Made(), "quick": Made(2, kl=3e-13)})
    assert "a KL from the baseline of <0.000001." in text and "0.0000000" not in text


@pytest.mark.parametrize(
    ("truths", "options", "sentence", "exit_code"),
    [
        ({"base": Made(), "slow": Made(0.5)}, {}, "Nothing beats the baseline, base.", 0),
        ({"base": Made(), "twin": Made()}, {"margin": 0.001}, "The closest was twin, at", 0),
        ({"base": Made(), "opaque": Made(2, kl=None)}, {}, "--max-kl none would let it win", 0),
        (FIELD, {"max_memory": 400 * MIB}, "The baseline, base, is over --max-memory, at 500 MiB.", 0),
        (FIELD, {"max_memory": 100 * MIB}, "No candidate was shown to be within the limits.", 1),
        (FIELD, {"max_kl": None}, "Its quality was not checked.", 0),
        (FIELD, {"budget": 18}, "only the baseline was tried", 1),
        (FIELD, {"budget": 18}, "Scoring took 10 s: a short --quality FILE", 1),
        ({"base": Made(), "a": Made(2, hangs_in="screening")}, {}, "Nothing was shown to beat the baseline", 0),
        ({"base": Made(hangs_in="scoring"), "a": Made(2)}, {}, "Pass --retry-failed, or retune with --max-kl none.", 1),
        ({"base": Made(hangs_in="final"), "a": Made(2)}, {}, "against the baseline, which failed: it hung", 1),
    ],
)
def test_each_kind_of_answer(truths, options, sentence, exit_code):
    summary = summary_of(simulate(truths, wander=0.02, **options).run)
    assert sentence in " ".join(summary.render().split()) and summary.exit_code == exit_code
    assert summary.render(details=True) and summary.render("markdown") and summary._repr_html_()


def test_peaks_that_were_counted_in_different_ways_say_so():
    base = Made(memory_kind="rss")
    summary = summary_of(simulate({"base": base, "other": Made(0.5, mib=7, memory_kind="mlx")}).run)
    text = " ".join(summary.render().split())
    assert "500 MiB rss" in text and "7.00 MiB mlx" in text
    assert "count memory differently (rss, mlx)" in summary.render("html")
    assert "rss" not in text_of({"base": base, "other": replace(base, speed=0.5)})


def test_a_race_that_was_stopped_crowns_nobody_in_any_format():
    for moves in (0, 5):
        summary = summary_of(Simulation(begun(FIELD), FIELD, Machine(0)).follow(moves))
        assert "No answer" in summary.render(details=True) and "No answer" in summary.render("html")
        assert not summary.render("csv") and "Best" not in summary.render("markdown")


def test_the_csv_and_the_page_hold_the_fresh_rows_and_the_trade():
    summary = summary_of(simulate(FIELD, max_memory=450 * MIB).run)
    assert [row["variant"] for row in csv.DictReader(StringIO(summary.render("csv")))] == ["base", "quick"]
    page = summary.render("html")
    charts = re.findall(r'<figure aria-label="([^"]*)"', page)
    assert charts[:2] == ["Speed, memory and quality", "Speed against quality"]
    assert "KL 0.40" in page and "over --max-memory" in page


def test_a_recipe_is_never_wrapped_and_stays_text():
    run = simulate(FIELD).run
    model = "```</pre><script>alert(1)</script> " + "long " * 40
    variants = [replace(one, settings=one.settings | {"model": model}) for one in run.experiment.variants]
    run.experiment = replace(run.experiment, variants=variants)
    summary = summary_of(run)
    recipe = summary.to_dict()["tuning"]["recipe"]
    assert model in recipe and recipe in summary.render() and f"````\n{recipe}\n````" in summary.render("markdown")
    assert "<script>alert" not in summary.render("html")


def test_a_saved_tune_can_be_compared_and_has_one_baseline():
    file = SAVED / "3-tune.jsonl"
    tuning = tokenpace.read(file).to_dict()["tuning"]
    finalists = {tuning["baseline"], tuning["finalist"]}
    for summary in (tokenpace.compare(file, file), tokenpace.read(file, file)):
        measured = {row["variant"].partition(": ")[2] for row in summary.rows}
        assert measured == finalists and summary.exit_code == 0 and summary.render(details=True)
        assert summary.render("html")
    with pytest.raises(tokenpace.InputError, match="one baseline alone"):
        tokenpace.read(file, baseline=tuning["finalist"])


def screened_alone(truths, **options):
    """A tune on a calm machine whose race ended once each candidate had had one trial, alone."""
    simulation = Simulation(begun(truths, max_kl=None, **options), truths, Machine(0, wander=0, process=0))
    simulation.follow(len(truths)).add(Final(["base", "twin"], 30))
    return summary_of(simulation.follow())


def test_a_candidate_far_behind_after_one_trial_is_not_called_close():
    summary = screened_alone({"base": Made(), "twin": Made(), "near": Made(0.97), "far": Made(0.6), "last": Made(0.45)})
    found = {one["name"]: (one["outcome"], one["reason"]) for one in summary.to_dict()["tuning"]["candidates"]}
    assert found["near"] == ("close", "too close to call")
    assert found["far"] == ("close", "looked slower; too few trials")
    assert found["last"] == ("slower", "slower")


@pytest.mark.parametrize(("speed", "cell", "is_named"), [(1.02, "~1x", False), (1.3, "~1.3x", True)])
def test_a_barred_candidate_looked_faster_only_if_its_row_shows_that(speed, cell, is_named):
    text = screened_alone({"base": Made(), "twin": Made(), "big": Made(speed, mib=900)}, max_memory=600 * MIB).render()
    assert re.search(f"big +{cell} ", text) and ("big looked faster" in text) == is_named


def test_with_no_answer_a_candidate_behind_the_baseline_did_not_look_the_fastest():
    assert "looked the fastest" not in text_of({"base": Made(), "slow": Made(0.6)}, max_memory=100 * MIB)
    assert "quick looked the fastest" in text_of({"base": Made(), "quick": Made(2)}, max_memory=100 * MIB)


def test_a_price_gives_the_cost_of_the_best():
    run = simulate({"base": Made(), "quick": Made(2)}, wander=0).run
    assert "$" not in summary_of(run).render()
    for loaded in run.loaded.values():
        loaded.settings["price"] = 0.96  # The best makes 16 tokens in 0.6 s, so a million take 10.4 hours.
    assert "A million generated tokens cost about $10, at $0.96 an hour." in " ".join(summary_of(run).render().split())
