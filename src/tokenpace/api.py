"""The Python API. Its keywords are the command line's long options, with underscores."""

from copy import deepcopy
from os import PathLike
from pathlib import Path
from typing import Any, cast

from tokenpace.plan.build import validate
from tokenpace.plan.command import commands
from tokenpace.plan.options import CompareOptions, LoadPlan, Plan, RunPlan, TokenizePlan
from tokenpace.records import Run
from tokenpace.report import flat, formats
from tokenpace.report.html import page
from tokenpace.results.reading import read_run
from tokenpace.runner.display import Display
from tokenpace.runner.session import measure
from tokenpace.stats.stopping import precision_rule
from tokenpace.summary import across
from tokenpace.summary.schema import Comparison, Figures, Row, Warning
from tokenpace.summary.single import summarize

StrPath = str | PathLike[str]


class Summary:
    """The figures of a run. Its parts are the plain lists and dicts of the summary's JSON."""

    def __init__(self, figures: Figures, path: Path | None = None, runs: dict[str, Run] | None = None) -> None:
        self._figures = figures
        self._runs = runs or {}
        self.path = path
        self.environment: dict[str, Any] = figures["environment"]
        self.rows: list[Row] = figures["rows"]
        self.comparisons: list[Comparison] = figures["comparisons"]
        self.warnings: list[Warning] = figures["warnings"]

    @property
    def exit_code(self) -> int:
        """As the command would exit: 3 if a gate tripped, 1 if something was not measured, or else 0."""
        if "gate" in self._figures and not self._figures["gate"]["passed"]:
            return 3
        is_partial = any(warning["code"] == "incomplete" for warning in self.warnings)
        return int(is_partial or any(row["status"] != "ok" for row in self.rows))

    def to_dict(self) -> dict[str, Any]:
        """All that `--json` prints."""
        return cast(dict[str, Any], deepcopy(self._figures))

    def flat_rows(self) -> list[dict[str, Any]]:
        """Rows of scalars, as `pandas.DataFrame` takes them."""
        return flat.flat_rows(self._figures)

    def render(self, format: str = "table") -> str:
        """The report in one of the formats of `tokenpace report`."""
        if format != "html":
            return formats.render(self._figures, format)
        repeats = [command for run in self._runs.values() for command in commands(run.header)]
        return page.render(self._figures, self._runs, list(dict.fromkeys(repeats)))

    def __repr__(self) -> str:
        return self.render()

    def _repr_markdown_(self) -> str:
        return self.render("markdown")

    def _repr_html_(self) -> str:
        return page.fragment(self._figures)


def summary_of(run: Run, path: Path | None) -> Summary:
    return Summary(summarize(run), path, {"": run})


def run(model: StrPath | None = None, **options: Any) -> Summary:
    """Measures a model in a local engine, and saves a results file."""
    return _measured(RunPlan, {"model": model, **options})


def tokenize(model: StrPath | None = None, **options: Any) -> Summary:
    """Measures a model's tokenizer, and saves a results file."""
    return _measured(TokenizePlan, {"model": model, **options})


def load(url: str | None = None, **options: Any) -> Summary:
    """Measures an OpenAI-compatible server, and saves a results file."""
    return _measured(LoadPlan, {"url": url, **options})


def read(path: StrPath, *more: StrPath) -> Summary:
    """The summary of a results file, or of several side by side."""
    if more:
        runs = _labelled(path, *more)
        return Summary(across.overlay(runs), runs=runs)
    file = Path(path).expanduser()
    return summary_of(read_run(file), file)


def compare(old: StrPath, new: StrPath, **options: Any) -> Summary:
    """Judges the results file `new` against `old`."""
    given = validate(CompareOptions, options)
    runs = _labelled(old, new)
    figures = across.compare(runs, given.margin, given.drift, given.fail_if_slower, given.fail_if_memory_grows)
    return Summary(figures, runs=runs)


def _measured(kind: type[Plan], options: dict[str, Any]) -> Summary:
    session = measure(kind, options, precision_rule, Display())
    if session.interrupted:
        raise KeyboardInterrupt(f"what was measured is in {session.path}")
    return summary_of(session.run, session.path)


def _labelled(*paths: StrPath) -> dict[str, Run]:
    """Runs under the shortest names that tell their files apart."""
    files = [Path(path).expanduser() for path in paths]
    numbered = [f"{file.stem} ({number})" for number, file in enumerate(files, start=1)]
    choices = ([file.stem for file in files], [f"{file.parent.name}/{file.stem}" for file in files], numbered)
    labels = next(labels for labels in choices if len(set(labels)) == len(files))
    return {label: read_run(file) for label, file in zip(labels, files, strict=True)}
