"""The words of a history's report: names for its runs, rows and figures, and the answer that the report leads with."""

import shlex
from collections import Counter
from collections.abc import Sequence
from math import ceil, log
from typing import Any

from tokenpace.metrics.table import METRICS
from tokenpace.report.document import Paragraph, Section
from tokenpace.report.numbers import number, size
from tokenpace.stats.intervals import Figure
from tokenpace.summary.sentences import case_text, counted, listed, ratio, upper_first, varying_sizes
from tokenpace.trends.change_points import MIN_RUNS
from tokenpace.trends.schema import Change, EnvironmentChange, History, Outlier, SeriesName
from tokenpace.trends.snapshot import MEMORY
from tokenpace.trends.tracks import value_text

_MAX_EVENTS = 5
# A change in the first of these says nothing new where one of the others changed too.
_IMPLIED_BY = {
    "output_tps": {"prefill_tps", "decode_tps", "ttft_ms", "tpot_ms"},
    "prefill_tps": {"ttft_ms"},
    "decode_tps": {"tpot_ms"},
}
_MAX_VALUE_LENGTH = 60


class Names:
    """Names runs and rows by no more than what tells them apart in one history."""

    def __init__(self, history: History) -> None:
        self.runs = history["runs"]
        self.sizes = varying_sizes(trend["case"] for trend in history["trends"])
        self.has_variants = len({trend["variant"] for trend in history["trends"]}) > 1
        self._labels = Counter(run["label"] for run in self.runs)

    def run(self, number: int) -> str:
        label = self.runs[number - 1]["label"]
        return label if self._labels[label] == 1 else f"{label} #{number}"

    def dated_run(self, number: int) -> str:
        return f"{self.run(number)} ({self.day(number)})"

    def day(self, number: int) -> str:
        return self.runs[number - 1]["date"][:10]

    def row(self, variant: str, case: dict[str, Any]) -> str:
        """Return a row's name, which is empty if the history has only one row."""
        sizes = case_text({key: value for key, value in case.items() if key in self.sizes})
        return ", ".join(filter(None, [variant if self.has_variants else "", sizes]))

    def rows(self, many: Sequence[SeriesName]) -> str:
        return listed(dict.fromkeys(self.row(one["variant"], one["case"]) for one in many))

    def where(self, series: SeriesName) -> str:
        """Return " for" and the name of a series' row, or nothing if the history has only one row."""
        row = self.row(series["variant"], series["case"])
        return row and f" for {row}"


def series_key(series: SeriesName) -> tuple[str, str, str]:
    """Return a hashable key for the variant, case and metric of a trend, change or outlier."""
    return series["variant"], case_text(series["case"]), series["metric"]


def quantity(metric: str, value: float) -> str:
    """Return a value of a metric with its unit."""
    return size(value) if metric == MEMORY else f"{number(value)} {METRICS[metric].unit}"


def from_to(metric: str, before: float, after: float) -> str:
    """Return a phrase such as "99.5 to 88.2 tok/s"."""
    old, new = quantity(metric, before), quantity(metric, after)
    return f"{old.removesuffix(' ' + new.partition(' ')[2])} to {new}"


def ratio_text(change: Change, is_brief: bool = False) -> str:
    """Return a change as a ratio with its interval: how many times as fast, or for memory as large."""
    speedup = change["speedup"]
    if change["metric"] != MEMORY:
        return ratio(speedup, "" if is_brief else "as fast")
    value, low, high = (one and 1 / one for one in (speedup["value"], speedup["high"], speedup["low"]))
    return ratio(Figure(value=value, low=low, high=high), "as large")


def fact_changes(changes: Sequence[EnvironmentChange]) -> list[str]:
    """Return one phrase for each fact, from its first value in these changes to its last."""

    def short(value: Any) -> str:
        text = value_text(value)
        return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:27]}...{text[-30:]}"

    by_name: dict[str, list[EnvironmentChange]] = {}
    for change in changes:
        by_name.setdefault(change["name"], []).append(change)
    return [f"{name} from {short(own[0]['before'])} to {short(own[-1]['after'])}" for name, own in by_name.items()]


def volatile_facts(history: History) -> set[str]:
    """Return the facts that change at most runs, as a seed or a port may, and so are not worth marking."""
    counts = Counter(name for name, _ in {(one["name"], one["run"]) for one in history["environment_changes"]})
    return {name for name, count in counts.items() if count > max(3, len(history["runs"]) / 2)}


def answer(history: History, names: Names, details: bool) -> Section:
    """Return the paragraphs that say which runs changed speed or memory and by how much, the newest first."""
    if all(trend["drift"] is None for trend in history["trends"]):
        return _too_few(history, names)
    events: dict[tuple[int, str], list[Change]] = {}
    for change in history["changes"]:
        events.setdefault((change["run"], change["kind"]), []).append(change)
    section = _latest_run(history, names)
    if not events:
        return section + _no_change(history, is_lead=not section)
    newest_first = [events[key] for key in sorted(events, reverse=True)]
    shown = newest_first if details else newest_first[:_MAX_EVENTS]
    section += [paragraph for changes in shown for paragraph in _event(changes, history, names)]
    if hidden := len(events) - len(shown):
        section.append(Paragraph(f"Add --details for {counted(hidden, 'earlier change')}."))
    return section


def _too_few(history: History, names: Names) -> Section:
    """Return the answer for a history in which no series is long enough to judge."""
    most = max(len(trend["runs"]) for trend in history["trends"])
    lead = f"Too few runs to tell a change from drift: that takes {MIN_RUNS} of a row, and the most here is {most}."
    section: Section = [Paragraph(lead, "title")]
    if most > 1:
        trend = max(history["trends"], key=lambda one: abs(log(one["values"][-1] / one["values"][0])))
        moved = from_to(trend["metric"], trend["values"][0], trend["values"][-1])
        files = shlex.join(history["runs"][trend["runs"][place] - 1]["file"] for place in (0, -1))
        what = METRICS[trend["metric"]].label + names.where(trend)
        section.append(Paragraph(f"The largest move from first run to last is in {what}: {moved}."))
        section.append(Paragraph(f"To judge those two with an assumed drift: tokenpace compare {files}"))
    return section


def _no_change(history: History, is_lead: bool) -> Section:
    """Return the answer for a flat history: its drift, and how large a change would have been found."""
    runs = counted(len(history["runs"]), "run")
    judged = [trend for trend in history["trends"] if trend["detectable"]]
    has_memory = any(trend["metric"] == MEMORY for trend in judged)
    lead = f"No lasting change in {'speed or memory' if has_memory else 'speed'} shows in {runs}."
    speeds = [trend for trend in judged if trend["metric"] != MEMORY] or judged
    drifts = sorted(trend["drift"] or 0 for trend in speeds)
    drift = " to ".join(dict.fromkeys(f"{one:.1%}" for one in (drifts[0], drifts[-1])))
    detectable = ceil(100 * max(trend["detectable"] or 0 for trend in speeds))
    limits = f"A change of {detectable}% halfway through would have shown; a smaller or later one may not."
    if detectable > 100:
        limits = "With so much, even a doubling may not have shown. Check that these runs measure the same thing."
    return [
        Paragraph(lead, "title" if is_lead else "plain"),
        Paragraph(f"Speed drifts by {drift} from run to run. {limits}"),
    ]


def _latest_run(history: History, names: Names) -> Section:
    """Return a warning if the latest run is an outlier. One run is no change, but users most want to know of it."""
    latest = len(history["runs"])
    outliers = [one for one in history["odd_runs"] if one["run"] == latest]
    if not outliers:
        return []

    def is_better(one: Outlier) -> bool:
        return (one["value"] < one["level"]) == METRICS[one["metric"]].lower_is_better

    furthest: dict[tuple[str, bool], Outlier] = {}
    for one in sorted(outliers, key=lambda one: (is_better(one), -abs(log(one["value"] / one["level"])))):
        if not _IMPLIED_BY.get(one["metric"], set()) & {other["metric"] for other in outliers}:
            furthest.setdefault((one["metric"], is_better(one)), one)
    clauses = [
        f"{METRICS[one['metric']].label} {quantity(one['metric'], one['value'])} against the usual "
        f"{quantity(one['metric'], one['level'])}{names.where(one)}"
        for one in furthest.values()
    ]
    named = {names.where(one) for one in furthest.values()}
    others = [one for one in outliers if names.where(one) not in named]
    rest = f"It stands out too for {names.rows(others)}. " if others else ""
    how = _direction([(one["metric"], is_better(one)) for one in outliers])
    return [
        Paragraph(f"Unconfirmed: {how} in the latest run, {names.dated_run(latest)}: {'; '.join(clauses)}.", "title"),
        Paragraph(f"{rest}That is far outside the drift, but one run can be an accident: run it again."),
    ]


def _direction(moves: Sequence[tuple[str, bool]]) -> str:
    """Return a phrase such as "slower and more memory" for some metrics, each with whether it got better."""
    words = {
        (False, False): "slower",
        (False, True): "faster",
        (True, False): "more memory",
        (True, True): "less memory",
    }
    found = {(metric == MEMORY, is_better) for metric, is_better in moves}
    return listed(word for kind, word in words.items() if kind in found).replace(
        "slower and faster", "partly slower and partly faster"
    )


def _speedup(change: Change) -> float:
    return change["speedup"]["value"] or 1


def _event(changes: list[Change], history: History, names: Names) -> Section:
    """Return the paragraphs for the changes at one run: the largest in each metric, and what else changed there."""
    keys = {series_key(change) for change in changes}
    groups: dict[tuple[str, bool], list[Change]] = {}
    for change in sorted(changes, key=lambda change: -abs(log(_speedup(change)))):
        if not any((*series_key(change)[:2], other) in keys for other in _IMPLIED_BY.get(change["metric"], ())):
            groups.setdefault((change["metric"], _speedup(change) > 1), []).append(change)
    clauses, sentences = [], []
    for (metric, _), (largest, *others) in groups.items():
        label = METRICS[metric].label
        clauses.append(f"{label} {ratio_text(largest)}{names.where(largest)}")
        rest = f", and changed too for {names.rows(others)}" if others else ""
        sentences.append(
            f"{upper_first(label)} went from {from_to(metric, largest['before'], largest['after'])}{rest}."
        )
    when = f"little by little up to {names.dated_run(changes[0]['run'])}"
    if changes[0]["kind"] == "step":
        when = f"at {names.dated_run(changes[0]['run'])}"
        sentences.append(_circumstances(changes, history, names))
    lead = f"{upper_first(_direction(list(groups)))} {when}: {'; '.join(clauses)}."
    return [Paragraph(lead, "title"), Paragraph(" ".join(sentences))]


def _circumstances(changes: list[Change], history: History, names: Names) -> str:
    """Return where to look for the cause of a change point: its commits, and what changed in the environment."""
    surest = min(changes, key=lambda change: change["latest_run"] - change["earliest_run"])
    first, last = surest["earliest_run"], surest["latest_run"]
    runs = next(trend["runs"] for trend in history["trends"] if series_key(trend) == series_key(surest))
    old, new = (history["runs"][number - 1]["commit"] for number in (runs[runs.index(first) - 1], last))
    sentences = [f"It may have begun at any run from {names.run(first)} to {names.run(last)}."] if first < last else []
    if old and new:
        sentences.append(f"Commits: {old}..{new}." if old != new else f"The commit stayed {new}.")
    beside = [fact for change in changes for fact in change["environment"]]
    facts = fact_changes(sorted(beside, key=lambda fact: fact["run"]))
    sentences.append(f"Also changed: {listed(facts)}." if facts else "The recorded environment was the same.")
    return " ".join(sentences)
