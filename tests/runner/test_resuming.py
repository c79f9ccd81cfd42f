"""Resuming with another budget, and measuring failed rows again."""

import json
import shutil
import time
from pathlib import Path
from platform import python_version

import pytest
from helpers import SAVED, json_lines, scripted, trials_saved, value
from scripted_server import Server, ordinary

import tokenpace
from tokenpace import InputError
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
    (second,) = resumed(noisy, num_trials=None, max_time=3).rows
    (third,) = resumed(noisy, num_trials=1).rows
    assert first["trials"] == 1 < second["trials"] == third["trials"]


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
