"""Resuming with another budget, price or gate, and measuring failed rows again."""

import json
import shutil
import time
from pathlib import Path
from platform import python_version

import pytest
from helpers import SAVED, json_lines, made_header, scripted, trials_saved, value
from scripted_server import Server, ordinary

import tokenpace
from tokenpace import InputError
from tokenpace.records import Case
from tokenpace.results.matching import differences
from tokenpace.results.reading import read_run


def resumed(settings=None, **options):
    return scripted(settings, output="run.jsonl", resume=True, **options)


@pytest.mark.parametrize("workers", ["together", "alternate"])
def test_a_larger_n_adds_trials_with_fresh_prompts(workers):
    options = {"vary": "model=A,B", "batch_size": "1,2", "workers": workers, "warmup": 0, "rounds": 2}
    before = scripted({"log": "log"}, output="run.jsonl", **options).path.read_text()
    summary = resumed({"log": "log"}, num_trials=8, **options)
    assert ([row["trials"] for row in summary.rows], summary.exit_code) == ([8] * 4, 0)
    assert summary.path.read_text().startswith(before) and trials_saved("run.jsonl") == 32
    assert len({(job["model"], str(job["prompts"])) for job in json_lines("log")}) == 32
    assert summary.to_dict()["findings"][0]["outputs"]["requests"] == 8  # so every trial has its pair
    assert tokenpace.read("run.jsonl").to_dict() == summary.to_dict()


def test_a_larger_max_time_adds_trials_and_a_smaller_budget_loses_none():
    noisy = {"jitter": 0.5, "sleep": 0.1}
    (first,) = scripted(noisy, output="run.jsonl", num_trials=None, max_time=0.05).rows
    (second,) = resumed(noisy, num_trials=None, max_time=1).rows
    (third,) = resumed(noisy, num_trials=1).rows
    assert first["trials"] == 1 < second["trials"] == third["trials"]


def test_another_price_applies_to_all_trials_and_measures_nothing_again():
    def cost(summary):
        assert summary.exit_code == 0 and tokenpace.read("run.jsonl").to_dict() == summary.to_dict()
        return value(summary.rows[0], "dollars_per_million_tokens")

    exact = {"jitter": 0, "prefill_s": 0.01, "log": "log"}  # 100 tokens a second
    assert cost(scripted(exact, output="run.jsonl")) is None
    assert cost(resumed(exact, price=3.6)) == pytest.approx(10) and len(json_lines("log")) == 1 + 3
    longer = resumed(exact, price=7.2, num_trials=4)
    assert (cost(longer), longer.rows[0]["trials"]) == (pytest.approx(20), 4)
    assert "price=7.2" in longer.render("html") and "price=3.6" not in longer.render("html")
    assert cost(resumed(exact, num_trials=4)) is None


def test_another_gate_applies_and_measures_nothing_again():
    slower = {"variant": ["name=a", "name=b token_s=0.02 mib=20"], "num_trials": 6}
    assert scripted(output="run.jsonl", fail_if_slower="500%", **slower).exit_code == 0
    for gate, code in [({"fail_if_slower": "5%"}, 3), ({}, 0), ({"fail_if_memory_grows": "5%"}, 3)]:
        assert resumed(**slower, **gate).exit_code == tokenpace.read("run.jsonl").exit_code == code
    assert resumed(**slower, fail_if_slower="500%", fail_if_unclear=True).exit_code == 0
    assert read_run(Path("run.jsonl")).experiment.options["fail_if_unclear"] and trials_saved("run.jsonl") == 12


def test_an_unnamed_file_is_the_one_with_the_same_price_or_else_the_newest():
    cheap, dear = scripted(price=1).path, scripted(price=2).path
    (cheap.parent / "folder.jsonl").mkdir()
    (cheap.parent / "link.jsonl").symlink_to("nowhere")
    assert [scripted(price=price, resume=True).path for price in (3, 1)] == [dear, cheap]


@pytest.mark.parametrize(
    ("option", "unused", "used"),
    [("turns", None, 3), ("shared_prefix", None, 64), ("clients", 1, 2), ("quality", None, "built-in")],
)
def test_a_file_from_before_an_option_existed_is_not_resumed_with_it(option, unused, used):
    def header(**options):
        return made_header([Case(8, 5)], **options)

    assert not differences(header(), header(**{option: unused}))
    assert differences(header(), header(**{option: used})) == [option]


def test_a_tune_that_found_its_candidates_may_be_given_a_price():
    before, now = (made_header([Case(8, 5)], fixed=fixed) for fixed in (["model"], ["price", "model"]))
    assert not differences(before, now) and differences(before, made_header([Case(8, 5)], fixed=[])) == ["fixed"]


def test_a_refused_resume_leaves_a_finished_file_as_it_was(monkeypatch):
    before = scripted(output="run.jsonl").path.read_bytes()
    monkeypatch.setenv("SCRIPTED_VERSION", "2")
    with pytest.raises(InputError, match="scripted was 1, now 2"):
        resumed(num_trials=9)
    assert Path("run.jsonl").read_bytes() == before


def test_failed_rows_are_measured_again_only_when_asked_and_get_their_verdict(monkeypatch):
    options = {"variant": ["name=a", "name=b fault=flaky token_s=0.02"], "batch_size": "1,13", "num_trials": 6}
    monkeypatch.setenv("SCRIPTED_FLAKES", "1")
    assert [row["status"] for row in scripted(output="run.jsonl", **options).rows] == ["ok"] * 3 + ["error"]
    still_failing = scripted(output="run.jsonl", retry_failed=True, **options)
    assert ([row["trials"] for row in still_failing.rows], still_failing.exit_code) == ([6, 6, 6, 0], 1)
    monkeypatch.delenv("SCRIPTED_FLAKES")
    assert resumed(**options).exit_code == 1
    summary = scripted(output="run.jsonl", retry_failed=True, **options)
    assert ([row["trials"] for row in summary.rows], summary.exit_code) == ([6, 6, 6, 6], 0)
    assert [one["verdict"] for one in summary.comparisons if one["metric"] == "decode_tps"] == ["slower"] * 2
    assert tokenpace.read("run.jsonl").to_dict() == summary.to_dict()


def test_a_row_whose_requests_failed_is_measured_afresh():
    server = Server(lambda body: ordinary(body) if body["max_tokens"] != 4 else [None])
    options = {"prompt_tokens": 20, "generation_tokens": 4, "requests": 2, "num_trials": 2, "output": "run.jsonl"}
    try:
        assert tokenpace.load(server.url, **options).exit_code == 1
        server.script = ordinary
        (row,) = tokenpace.load(server.url, retry_failed=True, **options).rows
    finally:
        server.stop()
    assert (row["status"], row["trials"], row["failures"]) == ("ok", 2, {})


def test_a_file_of_format_1_can_be_given_more_trials():
    path = Path(shutil.copy(SAVED / "1-scripted.jsonl", "run.jsonl"))
    header, *rest = path.read_text().splitlines(keepends=True)
    here = {"environment": scripted().environment}
    path.write_text(json.dumps(json.loads(header) | here) + "\n" + "".join(rest).replace("3.11.7", python_version()))
    (row,) = resumed(num_trials=7).rows
    assert (row["trials"], value(row, "decode_tps")) == (7, pytest.approx(100, rel=0.01))
    assert tokenpace.read(path).rows == [row]


def test_a_retried_variant_is_never_paired_with_trials_from_before(monkeypatch):
    options = {"variant": ["name=a", "name=b fault=flaky"], "batch_size": 13, "num_trials": 4, "workers": "alternate"}
    monkeypatch.setenv("SCRIPTED_FLAKES", "1")
    scripted(output="run.jsonl", **options)
    monkeypatch.delenv("SCRIPTED_FLAKES")
    retried_at = time.time()
    run = read_run(scripted(output="run.jsonl", retry_failed=True, **options).path)
    trials = run.all_trials("ab", run.experiment.cases[0])
    assert len(trials) == 8 and all(trial.started > retried_at for trial in trials)
