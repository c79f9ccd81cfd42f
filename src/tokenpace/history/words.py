"""How a history's runs, rows and figures are named."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from tokenpace.history.schema import Change, EnvironmentChange, History, SeriesName
from tokenpace.history.snapshot import MEMORY
from tokenpace.history.tracks import spelled
from tokenpace.metrics.table import METRICS
from tokenpace.report.numbers import number, size
from tokenpace.stats.intervals import Figure
from tokenpace.summary.sentences import case_text, listed, ratio, varying_sizes

_LONGEST_VALUE = 60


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
        """A row's name, which is empty if there is only one row."""
        sizes = case_text({key: value for key, value in case.items() if key in self.sizes})
        return ", ".join(filter(None, [variant if self.has_variants else "", sizes]))

    def rows(self, many: Sequence[SeriesName]) -> str:
        return listed(dict.fromkeys(self.row(one["variant"], one["case"]) for one in many))

    def where(self, series: SeriesName) -> str:
        row = self.row(series["variant"], series["case"])
        return row and f" for {row}"


def series_key(series: SeriesName) -> tuple[str, str, str]:
    return series["variant"], case_text(series["case"]), series["metric"]


def amount(metric: str, value: float) -> str:
    return size(value) if metric == MEMORY else f"{number(value)} {METRICS[metric].unit}"


def from_to(metric: str, before: float, after: float) -> str:
    old, new = amount(metric, before), amount(metric, after)
    return f"{old.removesuffix(' ' + new.partition(' ')[2])} to {new}"


def size_of(change: Change, is_brief: bool = False) -> str:
    """A change as a ratio. Memory is said as it is everywhere else: how many times as much is needed."""
    speedup = change["speedup"]
    if change["metric"] != MEMORY:
        return ratio(speedup, "" if is_brief else "as fast")
    value, low, high = (one and 1 / one for one in (speedup["value"], speedup["high"], speedup["low"]))
    return ratio(Figure(value=value, low=low, high=high), "as large")


def fact_changes(changes: Sequence[EnvironmentChange]) -> list[str]:
    """One phrase for each fact, from its first value in these changes to its last."""

    def short(value: Any) -> str:
        text = spelled(value)
        return text if len(text) <= _LONGEST_VALUE else f"{text[:27]}...{text[-30:]}"

    by_name: dict[str, list[EnvironmentChange]] = {}
    for change in changes:
        by_name.setdefault(change["name"], []).append(change)
    return [f"{name} from {short(own[0]['before'])} to {short(own[-1]['after'])}" for name, own in by_name.items()]


def restless_facts(history: History) -> set[str]:
    """The facts that change at most runs, as a seed or a port may. To mark each of their changes would say nothing."""
    counts = Counter(name for name, _ in {(one["name"], one["run"]) for one in history["environment_changes"]})
    return {name for name, count in counts.items() if count > max(3, len(history["runs"]) / 2)}
