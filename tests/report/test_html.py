"""The HTML report, in a real browser."""

import re
import shlex
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import ROOT, SAVED, cli, json_lines, require, scripted

import tokenpace
from tokenpace.plan import grid
from tokenpace.plan.build import build
from tokenpace.plan.command import commands
from tokenpace.plan.options import RunPlan
from tokenpace.records import Budget, Experiment
from tokenpace.results.reading import read_run

NASTY = '_</text></svg></pre><script>document.title="owned"</script><img src=x> $\\frac$ & {{7*7}} 模型\x00\x1b'


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    require(program := shutil.which("chromium") or shutil.which("google-chrome"), "Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def opened(browser):
    """Opens a report, and fails the test on any console message or request."""
    page, complaints = browser.new_page(viewport={"width": 375, "height": 700}), []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.on(
        "request", lambda request: request.url.startswith(("data:", report_url())) or complaints.append(request.url)
    )

    def report_url():
        return Path("report.html").resolve().as_uri()

    def open_report(summary):
        Path("report.html").write_text(summary.render("html"))
        page.goto(report_url())
        return page

    yield open_report
    page.close()
    assert not complaints


def titles(page):
    return [figure.get_attribute("aria-label") for figure in page.locator("figure").all()]


def test_a_sweep_with_a_comparison_and_a_failure(opened):
    page = opened(scripted(prompt_tokens="8,64,9k", batch_size="1,4", vary="token_s=0.01,0.02"))
    assert page.locator("h2").first.inner_text() == "Findings"
    assert re.search(r"in 4 cases, token_s=0.02 .*decodes (1.99|2.0\d)x.* slower in all", page.inner_text("#findings"))
    assert "4 of 12 rows failed" in page.inner_text("#findings") and "too_long" in page.inner_text("#warnings")
    expected = {"Decode speed against batch size", "Prefill speed against prompt tokens", "Speedup in decode"}
    assert expected | {"Memory against context", "Trials in time order"} <= set(titles(page))
    assert page.evaluate("document.documentElement.scrollWidth") <= 375  # a phone's


@pytest.mark.parametrize("saved", sorted(SAVED.glob("*.jsonl")), ids=lambda path: path.stem)
def test_every_kind_of_file(opened, saved):
    page = opened(tokenpace.read(saved))
    assert titles(page) and page.inner_text("#repeat pre").startswith("tokenpace ")
    assert ("Gaps between tokens: percentiles" in titles(page)) == ("load" in saved.stem)


def test_files_overlay_and_compare(opened):
    paths = [scripted(batch_size="1,2", output=f"{name}.jsonl").path for name in ("before", "after")]
    assert {"before", "after"} <= set(
        opened(tokenpace.read(*paths)).locator("figure").first.locator("text").all_text_contents()
    )
    assert "Speedup in decode" in titles(opened(tokenpace.compare(*paths)))


def test_a_run_in_which_everything_failed(opened):
    page = opened(scripted(prompt_tokens="9k"))
    assert not titles(page) and "1 of 1 rows failed" in page.inner_text("#findings")


def test_names_stay_text(opened):
    summary = scripted(
        {"model": NASTY.replace("\0", "")}, variant=["name=a", {"name": NASTY.replace("\0", "")}], batch_size="1,2"
    )
    page = opened(summary)
    assert page.title().startswith("_</text>") and (page.locator("script").count(), page.locator("img").count()) == (
        1,
        0,
    )
    for part in ("#findings", "#figures", "#repeat", "figure svg"):
        assert "</text></svg>" in page.text_content(part)
    assert "{{7*7}}" in page.inner_text("#figures")
    assert "<table>" in summary._repr_html_() and "<script>" not in summary._repr_html_()


def test_a_chart_can_be_saved(opened):
    from matplotlib.image import imread

    page = opened(scripted(batch_size="1,2"))
    for kind in ("SVG", "PNG"):
        with page.expect_download() as download:
            page.get_by_text(f"Save {kind}").first.click()
        download.value.save_as(download.value.suggested_filename)
    assert "batch size" in "".join(ElementTree.parse("output-speed-against-batch-size.svg").getroot().itertext())
    pixels = imread("output-speed-against-batch-size.png")
    assert pixels.shape[1] > 1000 and pixels[..., :3].std() > 0.05


def test_a_million_tokens_make_a_small_page():
    path = scripted(generation_tokens=1000, batch_size="25,100", num_trials=8).path
    assert cli("report", path, "-o", "big.html").returncode == 0
    assert 10_000 < Path("big.html").stat().st_size < 300_000


def test_the_command_that_is_shown_repeats_the_run():
    Path("my prompts.txt").write_text("one\ntwo")
    variants = [{"name": "it's $HOME", "env.X": "a b"}, {"token_s": 0.02}]
    options = {"dataset": "my prompts.txt", "chat": True, "template_arg": "a=b c", "margin": "3%", "delay": "1ms"}
    first = scripted(prompt_tokens=None, variant=variants, batch_size="1,2", fail_if_slower="500%", **options).path
    run = read_run(first)
    (command,) = commands(run.experiment, run.budget)
    cli(*shlex.split(command)[1:], "-o", "again.jsonl")
    before, after = (json_lines(path)[0] | {"environment": None} for path in (first, "again.jsonl"))
    assert before == after


def test_cases_that_are_no_product_take_several_commands():
    plan = build(RunPlan, {"plan": ROOT / "examples/context-length.toml"})
    lines = commands(Experiment("run", {}, grid.variants(plan), grid.cases(plan)), Budget(None, None, 60, None))
    assert [shlex.split(line)[3:6:2] for line in lines] == [["1024,4096,8192", "1"], ["512", "100"]]
