"""The Python API. Its keywords are the command line's long options, with underscores.

An `output` such as "run.html" names a report, and the results file then goes beside it.

The runner and the HTML report are imported where they are used, since each is slow to import and often not needed.
"""

from copy import deepcopy
from os import PathLike
from pathlib import Path
from typing import Any, cast

from tokenpace.errors import InputError
from tokenpace.plan.build import check_gate, validate
from tokenpace.plan.options import CompareOptions, LoadPlan, Plan, RunPlan, TokenizePlan
from tokenpace.plan.profile import ProfilePlan
from tokenpace.plan.tuning import TunePlan
from tokenpace.records import Run
from tokenpace.report import flat, formats, saving
from tokenpace.report.warnings import with_warnings
from tokenpace.results.places import REPORT_SUFFIXES
from tokenpace.results.reading import read_run
from tokenpace.runner.display import Display
from tokenpace.summary import across
from tokenpace.summary.capacity import unmeasured_rows
from tokenpace.summary.quality import lacks_a_score
from tokenpace.summary.schema import Analysis, Row, Warning
from tokenpace.summary.single import summarize

StrPath = str | PathLike[str]


class Summary:
    """The figures of a run. Its parts are the plain lists and dicts of the summary's JSON."""

    def __init__(self, analysis: Analysis, path: Path | None = None, runs: dict[str, Run] | None = None) -> None:
        self._figures = figures = with_warnings(analysis)
        self._runs = runs or {}
        self.path = path
        self._report: Path | None = None  # the file that a measuring command's `output` asks for
        self.environment: dict[str, Any] = figures["environment"]
        self.rows: list[Row] = figures["rows"]
        self.comparisons = figures["comparisons"]
        self.warnings: list[Warning] = figures["warnings"]

    @property
    def exit_code(self) -> int:
        """As the command would exit: 3 if a gate failed, 4 if it is undecided, 1 if something is unmeasured, or 0."""
        if "gate" in self._figures and not self._figures["gate"]["passed"]:
            return 4 if self._figures["gate"]["outcome"] == "undecided" else 3
        if "tuning" in self._figures and not self._figures["tuning"]["best"]:
            return 1
        is_partial = any(warning["code"] == "incomplete" for warning in self.warnings)
        return int(is_partial or bool(unmeasured_rows(self._figures)) or lacks_a_score(self._figures))

    def to_dict(self) -> dict[str, Any]:
        """All that `--json` prints."""
        return cast(dict[str, Any], deepcopy(self._figures))

    def flat_rows(self) -> list[dict[str, Any]]:
        """Rows of scalars, as `pandas.DataFrame` takes them."""
        return flat.flat_rows(self._figures)

    def render(self, format: str = "table", *, details: bool = False) -> str:
        """The report in one of the formats of `tokenpace report`.

        A table or Markdown has the answer and one table, and every table with `details`. The others always have all.
        """
        return self._page() if format == "html" else formats.render(self._figures, format, details)

    def _page(self) -> str:
        from tokenpace.plan.repeating import repeat_commands
        from tokenpace.report.html import page

        commands = (
            command
            for run in self._runs.values()
            for command in repeat_commands(run.header.experiment, run.budget, run.loaded)
        )
        return page.render(self._figures, self._runs, list(dict.fromkeys(commands)))

    def __repr__(self) -> str:
        return self.render()

    def _repr_markdown_(self) -> str:
        return self.render("markdown")

    def _repr_html_(self) -> str:
        from tokenpace.report.html import page

        return page.fragment(self._figures)


def run(model: StrPath | object = None, **options: Any) -> Summary:
    """Measure a model in a local engine, and save a results file. It may be given by name, or as an object."""
    return _measure_and_report(RunPlan, {"model": model, **options})


def profile(model: StrPath | object = None, **options: Any) -> Summary:
    """Split a model's time by its parts, and save a results file."""
    return _measure_and_report(ProfilePlan, {"model": model, **options})


def tune(model: StrPath | None = None, **options: Any) -> Summary:
    """Find the fastest way to run a model within limits on quality and memory, and save a results file."""
    return _measure_and_report(TunePlan, {"model": model, **options})


def tokenize(model: StrPath | None = None, **options: Any) -> Summary:
    """Measure a model's tokenizer, and save a results file."""
    return _measure_and_report(TokenizePlan, {"model": model, **options})


def load(url: str | None = None, **options: Any) -> Summary:
    """Measure an OpenAI-compatible server, and save a results file."""
    return _measure_and_report(LoadPlan, {"url": url, **options})


def read(path: StrPath, *more: StrPath, baseline: str | None = None) -> Summary:
    """The summary of a results file, or of several side by side. `baseline` names the variant to compare with."""
    if more:
        runs = _labelled(path, *more)
        return Summary(across.overlay(runs, validate(CompareOptions, {}).model_dump(), baseline), runs=runs)
    file = Path(path).expanduser()
    return _summary_of(read_run(file), file, baseline)


def compare(old: StrPath, new: StrPath, **options: Any) -> Summary:
    """Judge the results file `new` against `old`."""
    given = validate(CompareOptions, options)
    check_gate(given)
    runs = _labelled(old, new)
    return Summary(across.compare(runs, given.model_dump()), runs=runs)


# The rest is for the command line, and is not part of the public interface.


class Interrupted(KeyboardInterrupt):
    """Ctrl-C ended a run early."""

    def __init__(self, summary: Summary) -> None:
        super().__init__(f"what was measured is in {summary.path}")
        self.summary = summary


def measure(kind: type[Plan], options: dict[str, Any], display: Display | None = None) -> Summary:
    """Carry out any of the measuring commands."""
    from tokenpace.runner import measure as runner

    measurement = runner.measure(kind, options, display or Display())
    summary = _summary_of(measurement.run, measurement.path)
    summary._report = measurement.report
    if measurement.interrupted:
        raise Interrupted(summary)
    return summary


def _measure_and_report(kind: type[Plan], options: dict[str, Any]) -> Summary:
    summary = measure(kind, options)
    if summary._report and summary.path:
        try:
            saving.write(
                summary.render(REPORT_SUFFIXES[summary._report.suffix.lower()]), summary._report, [summary.path]
            )
        except InputError as error:
            raise InputError(f"{error}. What was measured is in {summary.path}") from None
    return summary


def _summary_of(run: Run, path: Path | None, baseline: str | None = None) -> Summary:
    return Summary(summarize(run, baseline), path, {"": run})


def _labelled(*paths: StrPath) -> dict[str, Run]:
    """Read runs, and label them with the shortest names that tell their files apart."""
    files = [Path(path).expanduser() for path in paths]
    numbered = [f"{file.stem} ({number})" for number, file in enumerate(files, start=1)]
    choices = ([file.stem for file in files], [f"{file.parent.name}/{file.stem}" for file in files], numbered)
    labels = next(labels for labels in choices if len(set(labels)) == len(files))
    return {label: read_run(file) for label, file in zip(labels, files, strict=True)}
