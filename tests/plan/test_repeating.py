"""The command that a report shows, run in a real shell and compared with the run that it repeats."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import COMMAND, ROOT, SAVED, scripted
from scripted_server import Server

import tokenpace
from tokenpace.plan import grid
from tokenpace.plan.build import build
from tokenpace.plan.options import RunPlan
from tokenpace.plan.repeating import repeat_commands
from tokenpace.records import Budget, Experiment, Loaded, Variant
from tokenpace.results.reading import read_run

BRIEF = {"prompt_tokens": 8, "generation_tokens": 3, "num_trials": 1}


def repeated(summary):
    """Run the command that repeats a summary's run, and return the first run and the second."""
    first = read_run(summary.path)
    (line,) = repeat_commands(first.experiment, first.budget, first.loaded)
    assert line.isprintable()  # A page would show anything else as an escape, which the shell would not read back.
    command = line.replace("tokenpace", shlex.join(COMMAND), 1)
    done = subprocess.run(["bash", "-c", f"{command} -o again.jsonl"], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr + done.stdout
    return first, read_run(Path("again.jsonl"))


def in_effect(run):
    return {name: loaded.settings for name, loaded in run.loaded.items()}


def test_options_and_awkward_names_come_back_the_same():
    Path("my prompts.txt").write_text("one\ntwo")
    variants = [{"name": 'it\'s "$HOME" \\', "env.X": "a  b"}, {"token_s": 0.02}]
    options = {"dataset": "my prompts.txt", "chat": True, "margin": "3%", "delay": "1ms", "fail_if_slower": "500%"}
    options["template_arg"] = {"system": "Be brief.\n\tIt's C:\\new\u00a0é"}
    first, again = repeated(scripted(prompt_tokens=None, variant=variants, batch_size="1,2", rounds=1, **options))
    assert (first.experiment, first.budget) == (again.experiment, again.budget)


@pytest.mark.slow
def test_what_the_engines_chose_holds_where_the_defaults_differ(tiny, gguf, monkeypatch):
    summary = tokenpace.run(variant=[{"model": tiny()}, {"model": gguf}], rounds=1, no_limits=True, **BRIEF)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    first, again = repeated(summary)
    assert in_effect(first)[f"model={tiny()}"]["threads"] == 1
    assert in_effect(first) == in_effect(again)
    assert all("threads" in variant.settings for variant in again.experiment.variants)
    assert not again.has_notice("no_effect")


def test_a_page_shows_the_settings_that_were_in_effect():
    page = tokenpace.read(SAVED / "1-run.jsonl").render("html")
    assert "threads=" in page[page.index("<pre>") : page.index("</pre>")]


@pytest.mark.slow
def test_a_tokenizer_run_repeats(tiny):
    first, again = repeated(tokenpace.tokenize(tiny(), prompt_tokens=64, batch_size=2, num_trials=1, rounds=1))
    assert in_effect(first) == in_effect(again) and not again.has_notice("no_effect")


@pytest.mark.parametrize("is_launched", [False, True])
def test_a_load_test_repeats(is_launched):
    server = Server()
    launch = shlex.join([sys.executable, str(ROOT / "tests/scripted_server.py")]) + " {port} 0 pids"
    settings = {"launch": launch} if is_launched else {"url": server.url}
    settings |= {"body.stop": ["a b"], "body.user": '"123"'}
    try:
        first, again = repeated(tokenpace.load(set=settings, slo="ttft=1500ms", rate=40, requests=2, **BRIEF))
    finally:
        server.stop()
    assert in_effect(first) == in_effect(again)
    assert first.experiment.cases == again.experiment.cases
    assert first.experiment.options | {"seed": None} == again.experiment.options | {"seed": None}


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [({"device": "cuda:1"}, ["device=cuda:1"]), ({"device": "cuda:0,cuda:1"}, []), ({"quantization": "int4"}, [])],
)
def test_only_what_can_be_asked_for_is_fixed(chosen, expected):
    plan = build(RunPlan, {})
    experiment = Experiment("run", {}, [Variant("default", {"engine": "transformers"})], grid.cases(plan))
    (line,) = repeat_commands(experiment, Budget(None, None, 60, None), {"default": Loaded(chosen)})
    assert [word for word in line.split() if "=" in word] == ["engine=transformers", *expected]


def test_cases_that_are_no_product_take_several_commands():
    plan = build(RunPlan, {"plan": ROOT / "examples/context-length.toml"})
    lines = repeat_commands(Experiment("run", {}, grid.variants(plan), grid.cases(plan)), Budget(None, None, 60, None))
    assert [shlex.split(line)[3:6:2] for line in lines] == [["1024,4096,8192", "1"], ["512", "100"]]
