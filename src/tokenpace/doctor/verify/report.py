"""Lays out the self-test's answer."""

from typing import Any

from tokenpace.doctor.verify.checks import NOISY, NOT_RUN, WRONG
from tokenpace.report.document import Column, Paragraph, Section, Table
from tokenpace.report.heading import hardware_text
from tokenpace.report.numbers import NOTHING, number, size

_RESULTS = {None: "passed", WRONG: "FAILED", NOISY: "too noisy", NOT_RUN: "could not run"}
_REMEDIES = {
    NOISY: "Close other programs, follow what `tokenpace doctor` advises, and run this again.",
    NOT_RUN: "Remove that cause, or name another --device or --engine, and run this again.",
    WRONG: "If it fails again on an idle machine, {}, and report it with the output of --json.",
}
_USE_TRIALS = "compare variants with --interleave trials"
_IF_WRONG = {
    "stopwatch": "do not rely on the times of `run` here",
    "bare_loop": "do not rely on the speeds of `run` here",
    "peak_memory": "do not rely on peak memory here",
    "identical_variants": _USE_TRIALS,
    "planted_slowdown": _USE_TRIALS,
    "load_client": "do not rely on the times of `load` here",
}


def layout(answer: dict[str, Any]) -> list[Section]:
    """Return the answer in a sentence, a table of the checks, and what to do about each failure."""
    failed = [check for check in answer["checks"] if not check["passed"]]
    count, where = len(answer["checks"]), f"{answer['engine']} on {answer['device']}"
    if failed:
        headline = Paragraph(f"Not verified: {len(failed)} of {count} checks did not pass with {where}.", "bad")
    else:
        headline = Paragraph(f"Verified: all {count} checks passed with {where}.", "good")
    rows = [row for check in answer["checks"] for row in _rows(check)]
    titles = ("check", "result", "figure", "expected", "measured")
    table = Table([Column(title, [row[at] for row in rows], is_text=True) for at, title in enumerate(titles)])
    return [
        [headline, Paragraph(hardware_text(answer["environment"]), "quiet")],
        [table],
        [*map(_advice, failed), _time_slices(answer)],
    ]


def _rows(check: dict[str, Any]) -> list[list[str]]:
    """Return a row for each of a check's figures. Only the first names the check."""
    figures = [[key, _text(key, one), _text(key, check["measured"][key])] for key, one in check["expected"].items()]
    first, *rest = figures or [[NOTHING] * 3]
    return [[check["name"], _RESULTS[check["failure"]], *first], *(["", "", *row] for row in rest)]


def _text(key: str, estimate: dict[str, Any]) -> str:
    value, low, high = estimate["value"], estimate["low"], estimate["high"]
    text = f"{value:.3f}" if key == "speedup" else size(value) if key.endswith("_bytes") else number(value)
    return f"{text} ±{(high - low) / 2 / value:.1%}" if value > 0 and low != high else text


def _advice(check: dict[str, Any]) -> Paragraph:
    remedy = _REMEDIES[check["failure"]].format(_IF_WRONG[check["name"]])
    return Paragraph(f"{check['name']}: {check['reason'].rstrip('.')}. {remedy}", "warning")


def _time_slices(answer: dict[str, Any]) -> Paragraph:
    """Say what `--interleave auto` now does on this device."""
    slices = answer["time_slices"]
    if answer["device"] == "cpu":
        return Paragraph("On a CPU, --interleave auto takes time slices whatever this test finds.", "quiet")
    if not slices["passed"]:
        return Paragraph("Time slices were not confirmed. Without that, --interleave auto takes whole trials here.")
    if not slices["saved"]:
        return Paragraph("Time slices passed, but that could not be saved. Set TOKENPACE_CACHE to a writable folder.")
    return Paragraph("Time slices passed, so --interleave auto takes them here from now on.")
