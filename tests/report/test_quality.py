"""How quality is told, in made-up runs."""

import json
from pathlib import Path

import pytest
from helpers import SAVED, json_lines, made_run

import tokenpace
from tokenpace import InputError
from tokenpace.api import Summary
from tokenpace.records import Case, End, Loaded, Trace, Trial, fingerprint
from tokenpace.records.quality import PassageScore, Score
from tokenpace.summary.single import summarize

CASE = Case(8, 3, 1)
# Each variant's seconds a trial, and its KL.
RACE = {"f16": (4, 0), "q8": (3, 0.002), "q5": (2, 0.03), "q4": (1, 0.2)}


def summary(race=RACE, baseline=None, settings=None, **options):
    records = [Loaded(settings or {}, variant=name) for name in race]
    for name, (seconds, kl) in race.items():
        for index in range(10):
            ticks = [share * seconds * (1 + (index * seconds) % 7 / 1000) for share in (0.5, 0.75, 1)]
            trace = Trace(0, ticks, 8, 3, fingerprint=fingerprint(index, [0, 0, kl]))
            records.append(Trial(name, CASE, [trace], index=index, cost_s=1))
        if options.get("quality"):
            passages = [PassageScore(50, 50 * kl * share, 45 if kl else 50, 50 * kl) for share in (0.9, 1, 1.1)]
            records.append(Score(name, passages))
    return Summary(summarize(made_run([CASE], [*records, End()], names=list(race), **options), baseline))


def said(found, **options):
    return " ".join(found.render(**options).split())


def test_the_fastest_is_read_in_full_and_the_others_in_a_word():
    text = said(summary(quality="built-in"))
    assert "Quality: q4 makes a large change from f16: KL 0.20 nats a token (0.16-0.26), the same top token 90%" in text
    assert "and 1.221x the perplexity" in text and "The change is negligible for q8; small for q5." in text
    assert " 0.0020 1.33" in text and "Add --quality" not in text and "Its KL says how much" in text


def test_outputs_that_differ_without_scores_bring_the_advice_to_score():
    assert "Add --quality" in said(summary()) and "quality" not in summary().to_dict()
    assert "Add --quality" not in said(summary({"a": (2, 0), "b": (1, 0)}))


def test_the_gate_names_the_fastest_within_it_and_its_doubts():
    tripped = summary(quality="built-in", max_kl=0.035)
    assert tripped.exit_code == 3 and "Of those within --max-kl, first place goes to q5." in said(tripped)
    gate = tripped.to_dict()["gate"]
    assert gate["reasons"] == ["q4 against f16: a KL of 0.200 nats a token (0.156-0.256) is over 0.035."]
    assert [doubt[:2] for doubt in gate["doubts"]] == ["q5"]
    assert summary(quality="built-in", max_kl=0.21).exit_code == 0
    assert summary(quality="built-in", max_kl=0.21, fail_if_unclear=True).exit_code == 3


def test_another_baseline_leaves_the_scores_with_their_own():
    found = summary(quality="built-in", baseline="q8")
    assert {one["baseline"] for one in found.to_dict()["quality"]} == {"f16"}
    assert all(
        words in said(found) for words in ("large change from f16", "KL from", "only known against the baseline")
    )


def test_every_format_has_the_scores():
    found = summary(quality="built-in")
    assert "Quality against f16" in said(found, format="markdown", details=True)
    assert [row["kl"] for row in found.flat_rows()] == [None, *map(pytest.approx, (0.002, 0.03, 0.2))]


def test_continuous_batching_is_said_to_be_scored_otherwise():
    assert "scored in static batches" in said(summary(quality="built-in", settings={"batching": "continuous"}))


def test_runs_side_by_side_keep_their_own_scores():
    both = tokenpace.read(SAVED / "2-quality.jsonl", SAVED / "1-run.jsonl")
    assert all(one["baseline"].startswith("2-quality: ") for one in both.to_dict()["quality"])
    assert "Quality: 2-quality: " in said(both)


@pytest.mark.parametrize(
    "damage", [{"tokens": 0}, {"kl": -1}, {"agreed": 10**6}, {"extra_loss": 1e300}, {"kl": "much"}], ids=str
)
def test_a_damaged_score_is_an_error_that_names_its_line(damage):
    lines = json_lines(SAVED / "2-quality.jsonl")
    number = next(number for number, line in enumerate(lines) if line["type"] == "score")
    lines[number]["passages"][0] |= damage
    Path("run.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    with pytest.raises(InputError, match=f"line {number + 1}, is damaged"):
        tokenpace.read("run.jsonl")
