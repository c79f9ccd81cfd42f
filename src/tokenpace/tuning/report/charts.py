"""Charts of a tune: what each candidate's speed costs in memory and in quality."""

from collections.abc import Callable
from typing import Literal

from tokenpace.metrics.table import METRICS
from tokenpace.report.html.charts.memory import kinds_caveat
from tokenpace.report.html.charts.points import memory_unit
from tokenpace.report.html.shapes import Chart, Mark, Point, Series
from tokenpace.report.numbers import size
from tokenpace.summary.quality import kl_text, nats
from tokenpace.summary.schema import Figures
from tokenpace.summary.schema.tuning import Candidate, Tuning
from tokenpace.tuning.report.sections import speedup_text

_GROUPS: dict[str, Literal["dots", "hollow dots"]] = {
    "best": "dots",
    "baseline": "dots",
    "lost on speed": "dots",
    "over --max-kl": "hollow dots",
    "over --max-memory": "hollow dots",
    "not cleared to win": "hollow dots",
}
_GROUP_OF = {
    "best": "best",
    "slower": "lost on speed",
    "close": "lost on speed",
    "quality": "over --max-kl",
    "memory": "over --max-memory",
}
_ROUGH = "Only a speedup with an interval is from fresh trials. The others are the race's, and are rough."


def trade_offs(figures: Figures) -> list[Chart] | None:
    """Chart speed against memory, with each KL as a label, and against quality."""
    if not (tuning := figures.get("tuning")):
        return None
    return [chart for chart in (_against_memory(tuning), _against_quality(tuning)) if chart.series]


def _against_memory(tuning: Tuning) -> Chart:
    peaks = [one["peak_memory_bytes"] or 0 for one in tuning["candidates"] if one["speedup"]]
    unit, scale = memory_unit(peaks)

    def point(one: Candidate) -> Point | None:
        kl = one["kl"] and one["name"] != tuning["baseline"] and f"KL {nats(one['kl']['value'])}"
        return _point(one, tuning, one["peak_memory_bytes"] * scale, kl or "") if one["peak_memory_bytes"] else None

    limit = tuning["max_memory_bytes"]
    is_in_view = limit and limit <= max(peaks, default=0)
    marks = [Mark(limit * scale, "--max-memory", f"--max-memory: {size(limit)}")] if limit and is_in_view else []
    caption = f"Up and to the left is better. {_ROUGH}{kinds_caveat(tuning['candidates'])}"
    series = _series(tuning, point)
    return Chart("Speed, memory and quality", caption, f"peak memory, {unit}", _axis(tuning), series, marks=marks)


def _against_quality(tuning: Tuning) -> Chart:
    def point(one: Candidate) -> Point | None:
        return _point(one, tuning, one["kl"]["value"] or 0, "") if one["kl"] else None

    series, limit = _series(tuning, point), tuning["max_kl"]
    largest = max((point.x for one in series for point in one.points), default=0)
    marks = [Mark(limit, "--max-kl", f"--max-kl: {limit:g}")] if limit and limit <= largest else []
    caption = f"Up and to the left is better. Only candidates that were scored are here. {_ROUGH}"
    x_label = "KL from the baseline, nats a token"
    return Chart("Speed against quality", caption, x_label, _axis(tuning), series if largest else [], marks=marks)


def _axis(tuning: Tuning) -> str:
    return f"{METRICS[tuning['goal']].label} speedup"


def _point(one: Candidate, tuning: Tuning, x: float, label: str) -> Point | None:
    speedup = one["speedup"]
    if not (speedup and speedup["value"]):
        return None
    facts = [
        one["name"],
        f"{_axis(tuning)}: {speedup_text(one, tuning)}",
        f"peak memory: {size(one['peak_memory_bytes'])}",
        f"KL: {kl_text(one['kl']) if one['kl'] else 'not scored'}",
        one["reason"],
    ]
    return Point(x, speedup["value"], speedup["low"], speedup["high"], label, "\n".join(filter(None, facts)))


def _series(tuning: Tuning, point_of: Callable[[Candidate], Point | None]) -> list[Series]:
    groups: dict[str, list[Point]] = {name: [] for name in _GROUPS}
    for one in tuning["candidates"]:
        if point := point_of(one):
            is_plain_baseline = one["name"] == tuning["baseline"] and one["outcome"] != "best"
            group = "baseline" if is_plain_baseline else _GROUP_OF.get(one["outcome"], "not cleared to win")
            groups[group].append(point)
    return [
        Series(name, points, colour, _GROUPS[name]) for colour, (name, points) in enumerate(groups.items()) if points
    ]
