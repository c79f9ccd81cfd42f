"""Lays a history out as the sections of a document: heading, answer, table of trends, environment and warnings."""

from collections.abc import Iterator, Sequence
from math import log
from statistics import median

from tokenpace.commands import COMMANDS
from tokenpace.metrics.table import METRICS
from tokenpace.report.document import Column, Paragraph, Section, Table, column
from tokenpace.report.heading import hardware_text
from tokenpace.report.numbers import NOTHING
from tokenpace.report.tables import DIMENSIONS
from tokenpace.summary.sentences import case_text, counted, fixed_sizes_text, listed
from tokenpace.trends.change_points import MIN_RUNS
from tokenpace.trends.schema import Change, EnvironmentChange, History, TrendInfo
from tokenpace.trends.sentences import Names, answer, fact_changes, quantity, ratio_text, series_key, volatile_facts

_BARS = "▁▂▃▄▅▆▇█"
_GAP = "·"
ASCII_SPARKLINES = str.maketrans(_BARS + _GAP, "12345678.")  # for terminals without Unicode
_SPARK_WIDTH = 20
_MIN_SPAN = 0.08  # of a sparkline, on the log scale
_MAX_TRENDS = 16
_MAX_LISTED = 5


def layout(history: History, details: bool = False) -> list[Section]:
    """Return the sections of the report that the terminal and Markdown show."""
    names = Names(history)
    sections: list[Section] = [
        [Paragraph(heading(history), "quiet")],
        answer(history, names, details),
        trends_table(history, names, details),
        environment(history, names, details),
        warnings(history, names, details),
        runs_table(history) if details else [],
    ]
    return [section for section in sections if section]


def heading(history: History) -> str:
    """Return one line with the model, the hardware, the sizes that never vary and the dates."""
    names = Names(history)
    days = " to ".join(dict.fromkeys([names.day(1), names.day(len(names.runs))]))
    where = "from a client on" if COMMANDS[history["command"]].measures_a_server else "on"
    subject = f"{listed(history['models']) or history['command']} {where} {hardware_text(history['environment'])}"
    fixed = fixed_sizes_text(trend["case"] for trend in history["trends"])
    return "; ".join(filter(None, [subject, fixed, f"{counted(len(names.runs), 'run')}, {days}"]))


def sparkline(trend: TrendInfo, runs: int) -> str:
    """Return a trend as a few bars: the median of each few runs, and last the latest run alone."""
    width = min(runs, _SPARK_WIDTH)
    buckets: list[list[float]] = [[] for _ in range(width)]
    for run, value in zip(trend["runs"], trend["values"], strict=True):
        buckets[-1 if run == runs else (run - 1) * (width - 1) // (runs - 1)].append(log(value))
    heights = [median(bucket) if bucket else None for bucket in buckets]
    low, high = (extreme(one for one in heights if one is not None) for extreme in (min, max))
    # Stretched to the full height, mere drift would look like a change.
    span = max(high - low, _MIN_SPAN, 10 * (trend["drift"] or 0))
    places = (one if one is None else 0.5 + (one - (low + high) / 2) / span for one in heights)
    # The middle must not fall between two bars, or a flat trend would flicker between them.
    return "".join(_GAP if place is None else _BARS[int(place * (len(_BARS) - 0.9))] for place in places)


def trends_table(history: History, names: Names, details: bool, sparklines: bool = True) -> Section:
    """Return a table of the trends. A long one keeps only the main metric and what changed, unless `details`."""
    changes: dict[object, list[Change]] = {}
    for change in history["changes"]:
        changes.setdefault(series_key(change), []).append(change)
    trends = history["trends"]
    if len(trends) > _MAX_TRENDS and not details:
        main = COMMANDS[history["command"]].main_metric
        trends = [trend for trend in trends if trend["metric"] == main or series_key(trend) in changes]

    def last_change(trend: TrendInfo) -> str:
        if not (own := changes.get(series_key(trend))):
            return "none" if trend["levels"] else f"only {counted(len(trend['runs']), 'run')}"
        when = f"at {names.run(own[-1]['run'])}" if own[-1]["kind"] == "step" else "gradually"
        return f"{ratio_text(own[-1], is_brief=True)} {when}" + (f", {len(own) - 1} earlier" if own[1:] else "")

    drifts = [NOTHING if trend["drift"] is None else f"{trend['drift']:.1%}" for trend in trends]
    columns = [
        *([column("variant", trends, lambda trend: trend["variant"], True)] if names.has_variants else []),
        *(
            Column(title, [f"{size:,}" if (size := trend["case"].get(key)) else NOTHING for trend in trends])
            for key, title in DIMENSIONS.items()
            if key in names.sizes
        ),
        column("metric", trends, lambda trend: METRICS[trend["metric"]].label, True),
        *([column("trend", trends, lambda trend: sparkline(trend, len(names.runs)))] if sparklines else []),
        column("latest", trends, lambda trend: quantity(trend["metric"], trend["values"][-1])),
        Column("drift", drifts, is_spare=True),
        column("last change", trends, last_change, True),
    ]
    hidden = len(history["trends"]) - len(trends)
    note = [Paragraph(f"Add --details for {counted(hidden, 'more trend')} with no change.", "quiet")] if hidden else []
    return [Table(columns), *note]


def environment(history: History, names: Names, details: bool) -> Section:
    """Return the changes of environment: without `details`, only the latest few that the answer has not named."""
    volatile = set() if details else volatile_facts(history)
    change_points = (change for change in history["changes"] if change["kind"] == "step")
    told = {(fact["run"], fact["name"]) for change in change_points for fact in change["environment"]}
    by_run: dict[int, list[EnvironmentChange]] = {}
    for change in history["environment_changes"]:
        if details or not ((change["run"], change["name"]) in told or change["name"] in volatile):
            by_run.setdefault(change["run"], []).append(change)
    lines = [f"Changed at {names.dated_run(run)}: {'; '.join(fact_changes(own))}." for run, own in by_run.items()]
    lines = _first_few(lines[::-1], details, "earlier changes of environment")
    lines += [f"Changed at most runs: {listed(sorted(volatile))}."] if volatile else []
    return [Paragraph(line, "quiet") for line in lines]


def warnings(history: History, names: Names, details: bool) -> Section:
    """Return warnings about failed, outlying, unfinished and incomparable runs, and files that were left out."""
    # Damaged files come first, so that many of another experiment cannot hide them.
    left_out = sorted(history["left_out"], key=lambda one: one["reason"] != "unusable")
    files = _first_few([f"Left out: {one['message']}." for one in left_out], details, "more files that were left out")
    return [Paragraph(line, "warning") for line in (*_cautions(history, names), *files)]


def _cautions(history: History, names: Names) -> Iterator[str]:
    latest = len(names.runs)
    if failed := [one for one in history["failed_rows"] if one["run"] == latest]:
        rows = (
            f"{names.row(one['variant'], one['case']) or case_text(one['case'])} ({one['status']})" for one in failed
        )
        yield f"Failed in the latest run, {names.run(latest)}: {listed(rows)}."
    if outliers := sorted({one["run"] for one in history["odd_runs"]} - {latest}, reverse=True):
        yield f"Far from the usual level, but not for long enough to be a change: {listed(map(names.run, outliers))}."
    if unfinished := [run["file"] for run in reversed(names.runs) if not run["finished"]]:
        yield f"Interrupted or cut short, and used as far as they go: {listed(unfinished)}."
    if cut := [trend for trend in history["trends"] if trend["incomparable_runs"]]:
        metrics = listed(dict.fromkeys(METRICS[trend["metric"]].label for trend in cut))
        runs = counted(len({run for trend in cut for run in trend["incomparable_runs"]}), "run")
        yield f"The trends of {metrics} leave out {runs}, which had another device, batching or amount of work."
    young = [trend for trend in history["trends"] if trend["drift"] is None]
    if young and len(young) < len(history["trends"]):
        yield f"Not judged, with fewer than {MIN_RUNS} runs: {len(young):,} of the {len(history['trends']):,} trends."


def _first_few(lines: Sequence[str], details: bool, rest: str) -> list[str]:
    """Return the first few lines and a count of the rest, or all of them with `details`."""
    if details or len(lines) <= _MAX_LISTED + 1:
        return list(lines)
    return [*lines[:_MAX_LISTED], f"Add --details for {len(lines) - _MAX_LISTED:,} {rest}."]


def runs_table(history: History) -> Section:
    runs = history["runs"]
    columns = [
        column("run", runs, lambda run: run["run"]),
        column("label", runs, lambda run: run["label"], True),
        column("date (UTC)", runs, lambda run: run["date"][:16].replace("T", " ")),
        column("commit", runs, lambda run: run["commit"] or NOTHING, True),
        column("file", runs, lambda run: run["file"], True),
    ]
    return [Table(columns)]
