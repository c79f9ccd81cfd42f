"""Which charts a summary has data for, and their points."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import Any, Literal

from tokenpace.commands import COMMANDS
from tokenpace.metrics.table import METRICS
from tokenpace.records import CommandName
from tokenpace.report.html.details import Details
from tokenpace.report.tables import DIMENSIONS, is_unfilled
from tokenpace.summary.schema import Comparison, Figures, Row

_MOST_TRIALS_SHOWN = 1500
_AXES = {
    "batch_size": "batch size",
    "prompt_tokens": "prompt tokens",
    "generation_tokens": "generated tokens",
    "concurrency": "concurrency",
    "rate": "requests a second offered",
}
_LATENCIES = {"ttft_ms": "Time to first token", "itl_ms": "Gaps between tokens", "latency_ms": "Request latency"}


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    low: float | None = None
    high: float | None = None
    label: str = ""


@dataclass(frozen=True)
class Series:
    name: str
    points: list[Point]
    colour: int
    style: Literal["line", "dots", "hollow dots", "limit"] = "line"


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    x_label: str
    y_label: str
    series: list[Series]
    x_scale: Literal["sizes", "linear", "log"] = "linear"
    y_scale: Literal["from zero", "ratio", "log"] = "from zero"
    x_names: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Forest:
    title: str
    caption: str
    lines: list[tuple[str, Comparison]]


def charts(figures: Figures, details: Details) -> list[Chart | Forest]:
    """The charts that have something to show. A failed row is in the tables, and in no chart."""
    rows, command = (
        [row for row in figures["rows"] if row["status"] == "ok" and not is_unfilled(row)],
        figures["command"],
    )
    found: list[Chart | Forest] = [*_speeds(rows, command), *_forests(figures["comparisons"])]
    if command in METRICS["peak_memory_bytes"].column_in:
        found += [*_memory(rows), _roofline(details)]
    if COMMANDS[command].measures_a_server:
        found += [*_latency_curves(rows), *_percentiles(rows)]
    found.append(_drift(details))
    return [one for one in found if isinstance(one, Forest) or one.series]


def _names(items: Sequence[Row] | Sequence[Comparison], *left_out: str) -> list[str]:
    """Name each item by its variant and sizes, as far as those differ between them."""
    sizes = [key for key in DIMENSIONS if key not in left_out and len({one["case"].get(key) for one in items}) > 1]
    has_variants = len({one["variant"] for one in items}) > 1
    return [
        ", ".join(
            [one["variant"]] * has_variants
            + [f"{DIMENSIONS[k]} {one['case'][k]:,}" for k in sizes if one["case"].get(k)]
        )
        for one in items
    ]


def _series(rows: Sequence[Row], along: str, point: Callable[[Row], Point | None]) -> list[Series]:
    """A line for each group of rows that differ only in one size."""
    rows = sorted((row for row in rows if row["case"].get(along)), key=lambda row: row["case"][along])
    groups: dict[str, list[Point]] = {}
    for name, row in zip(_names(rows, along), rows, strict=True):
        if found := point(row):
            groups.setdefault(name, []).append(found)
    is_a_sweep = any(len(points) > 1 for points in groups.values())
    return [Series(name, points, colour) for colour, (name, points) in enumerate(groups.items()) if is_a_sweep]


def _figure(metric: str, x: Callable[[Row], Any], scale: float = 1, label: str = "") -> Callable[[Row], Point | None]:
    def point(row: Row) -> Point | None:
        figure = row["metrics"][metric]
        value, low, high = (number and number * scale for number in (figure["value"], figure["low"], figure["high"]))
        return Point(x(row), value, low, high, f"{row['case'][label]:,}" if label else "") if value else None

    return point


def _size(key: str) -> Callable[[Row], Any]:
    return lambda row: row["case"][key]


def _speeds(rows: Sequence[Row], command: CommandName) -> Iterator[Chart]:
    metrics = [metric for metric in reversed(METRICS.values()) if command in metric.column_in]
    for along, axis in _AXES.items():
        for metric in (metric for metric in metrics if along in metric.charted_against):
            title = f"{metric.label.capitalize()} speed against {axis}"
            series = _series(rows, along, _figure(metric.name, _size(along)))
            yield Chart(title, "Medians with 95% intervals.", axis, metric.unit, series, "sizes")


def _forests(comparisons: Sequence[Comparison]) -> Iterator[Forest]:
    for baseline, metric in dict.fromkeys((one["baseline"], one["metric"]) for one in comparisons):
        lines = [one for one in comparisons if (one["baseline"], one["metric"]) == (baseline, metric)]
        names = [name or one["variant"] for name, one in zip(_names(lines), lines, strict=True)]
        subject = lines[0]["variant"] if len({one["variant"] for one in lines}) == 1 else "Each variant"
        caption = f"{subject} against {baseline}, with 95% intervals. Right of the line is faster."
        yield Forest(f"Speedup in {METRICS[metric].label}", caption, list(zip(names, lines, strict=True)))


def _memory(rows: Sequence[Row]) -> Iterator[Chart]:
    def context(row: Row) -> int:
        return int(row["case"]["prompt_tokens"] + row["case"]["generation_tokens"])

    is_large = any((row["metrics"]["peak_memory_bytes"]["value"] or 0) >= 2**32 for row in rows)
    unit, scale = ("GiB", 2**-30) if is_large else ("MiB", 2**-20)
    kinds = len({row["memory_kind"] for row in rows})
    caption = "The peak within a trial." + " Engines count memory differently: see the table." * (kinds > 1)
    for along, name, x in (("prompt_tokens", "context", context), ("batch_size", "batch size", _size("batch_size"))):
        series = _series(rows, along, _figure("peak_memory_bytes", x, scale))
        x_label = "prompt and generated tokens" if x is context else name
        yield Chart(f"Memory against {name}", caption, x_label, unit, series)


def _roofline(details: Details) -> Chart:
    series = []
    for colour, name in enumerate(details.prefills):
        prefix = f"{name}: " if len(details.prefills) > 1 else ""
        for phase, style, points in (("prefill", "dots", details.prefills), ("decode", "hollow dots", details.decodes)):
            if name in points:
                series.append(Series(prefix + phase, [Point(x, y / 1e9) for x, y in points[name]], colour, style))  # type: ignore[arg-type]
    xs = [point.x for one in series for point in one.points] + [top / slope for slope, top in details.roofs]
    for colour, ((slope, top), name) in enumerate(details.roofs.items()):
        corners = [Point(x, min(top, slope * x) / 1e9) for x in (min(xs) / 2, top / slope, max(xs) * 2)]
        series.append(Series(f"limit: {name}", corners, colour, "limit"))
    caption = "A point for each case. The slope is the limit of memory, the flat that of compute, and the gap overhead."
    return Chart("Roofline", caption, "operations for each byte read", "GFLOP/s", series, "log", "log")


def _latency_curves(rows: Sequence[Row]) -> Iterator[Chart]:
    def throughput(row: Row) -> float | None:
        return row["metrics"]["output_tps"]["value"]

    for along in ("concurrency", "rate"):
        for metric, name in (("ttft_ms", _LATENCIES["ttft_ms"]), ("tpot_ms", "Time for each further token")):
            series = _series(rows, along, _figure(metric, throughput, label=along))
            caption = f"Medians with 95% intervals. Each point is labelled with its {along}."
            yield Chart(f"{name} against throughput", caption, "output tokens a second", "ms", series)


def _percentiles(rows: Sequence[Row]) -> Iterator[Chart]:
    ranks = ["p50", "p90", "p99"]
    for metric, title in _LATENCIES.items():
        series = []
        for colour, (name, row) in enumerate(zip(_names(rows), rows, strict=True)):
            values: Any = row["metrics"][metric]
            if points := [Point(x, values[rank]) for x, rank in enumerate(ranks) if values[rank]]:
                series.append(Series(name, points, colour))
        caption = "Over all trials. p90 needs 10 samples, and p99 needs 100."
        known = ranks[: max((len(one.points) for one in series), default=0)]
        yield Chart(f"{title}: percentiles", caption, "", "ms", series, y_scale="log", x_names=known)


def _drift(details: Details) -> Chart:
    step = ceil(sum(map(len, details.drift.values())) / _MOST_TRIALS_SHOWN) or 1
    series = [
        Series(name if len(details.drift) > 1 else "", [Point(*one) for one in sorted(points)[::step]], colour, "dots")
        for colour, (name, points) in enumerate(details.drift.items())
        if any(ratio != 1 for _, ratio in points)
    ]
    caption = "Each trial's speed over its row's median. A slope or a step is drift."
    caption += f" One trial in {step:,} is shown." * (step > 1)
    return Chart("Trials in time order", caption, "seconds into the run", "relative speed", series, y_scale="ratio")
