"""Charts of a server's latency, with the SLO drawn in."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tokenpace.metrics.table import METRICS
from tokenpace.report.html.charts.points import INTERVALS, digits, full_name, if_swept, lines, names, point, value
from tokenpace.report.html.shapes import Chart, Point, Series
from tokenpace.report.numbers import percent
from tokenpace.report.tables import leading_speed
from tokenpace.summary.schema import Figures, Row

_TITLES = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "itl_ms": "ITL", "latency_ms": "Request latency"}
_PERCENTILES = ["p50", "p90", "p99"]
_SLO_CAPTION = " The SLO is judged on each request and every limit, so a median under the line can still miss it."


def curves(figures: Figures, rows: Sequence[Row]) -> list[Chart]:
    """Chart latencies against throughput. Without an SLO, it takes a sweep to be worth a chart."""
    has_slo = bool(figures["service_levels"])

    def curve(metric: str, along: str) -> Chart:
        series = lines(figures, rows, along, lambda row: _point(row, metric, along))
        return Chart(
            f"{_TITLES[metric]} against throughput",
            f"{INTERVALS} Each point is labelled with its {along}. Throughput is the steady figure, where there is one."
            f"{_SLO_CAPTION if has_slo else ''}",
            "output tok/s",
            "ms",
            series if has_slo else if_swept(series),
            thresholds=limits_on(figures, metric),
            metrics=(metric, "output_tps"),
        )

    metrics = ["ttft_ms", "tpot_ms", "latency_ms"] if limits_on(figures, "latency_ms") else ["ttft_ms", "tpot_ms"]
    return [curve(metric, along) for along in ("concurrency", "rate", "speed") for metric in metrics]


def by_turn(rows: Sequence[Row]) -> list[Chart]:
    """Chart TTFT and cache hits at each turn of the conversations."""
    rows = [row for row in rows if len(row.get("turns", ())) > 1]

    def chart(title: str, caption: str, key: str, unit: str, scale: float) -> Chart:
        turns: list[Any] = [row["turns"] for row in rows]
        points = ([Point(one["turn"] - 1, scale * one[key]) for one in own if one[key] is not None] for own in turns)
        series = [
            Series(name, own, colour) for colour, (name, own) in enumerate(zip(names(rows), points, strict=True)) if own
        ]
        count = max(map(len, turns), default=0)
        return Chart(title, caption, "turn", unit, series, x_names=[str(turn + 1) for turn in range(count)])

    return [
        chart("TTFT by turn", "Medians. Each turn's prompt holds all the earlier turns.", "ttft_ms", "ms", 1),
        chart(
            "Cache hits by turn", "The share of prompt tokens that came from the cache.", "cache_hit_share", "%", 100
        ),
    ]


def percentiles(figures: Figures, rows: Sequence[Row]) -> list[Chart]:
    """Chart the tail of each latency, with a line for each row."""

    def tail(row: Row, metric: str) -> list[Point]:
        return [
            Point(
                _PERCENTILES.index(rank), ms, tip=f"{full_name(row)}\n{METRICS[metric].label} {rank}: {digits(ms)} ms"
            )
            for rank, ms in _known_percentiles(row, metric).items()
        ]

    def chart(metric: str) -> Chart:
        tails = zip(names(rows), (tail(row, metric) for row in rows), strict=True)
        series = [Series(name, points, colour) for colour, (name, points) in enumerate(tails) if points]
        last = max((int(one.points[-1].x) for one in series), default=0)
        return Chart(
            f"{_TITLES[metric]} percentiles",
            "Over all trials. p90 needs 10 samples, and p99 needs 100.",
            "",
            "ms",
            series,
            y_scale="log",
            x_names=_PERCENTILES[: last + 1],
            thresholds=limits_on(figures, metric),
            metrics=(metric,),
        )

    return [chart(metric) for metric in ("ttft_ms", "itl_ms", "latency_ms")]


def _known_percentiles(row: Row, metric: str) -> dict[str, float]:
    figure: Any = row["metrics"][metric]
    return {rank: figure[rank] for rank in _PERCENTILES if figure.get(rank)}


def _point(row: Row, metric: str, along: str) -> Point | None:
    """Place a row's latency at its throughput, and say whether the row meets its SLO."""
    speed = leading_speed(row)
    if not (found := point(row, value(row, speed), metric, speed)):
        return None
    tail = ", ".join(f"{rank} {digits(ms)}" for rank, ms in _known_percentiles(row, metric).items())
    tip = f"{found.tip}\n{METRICS[metric].label} of requests: {tail} ms" if tail else found.tip
    found = replace(found, label=f"{row['case'][along]:,.10g}", tip=tip)
    if not (slo := row.get("slo")):
        return found
    verdict = "meets the SLO" if slo["met"] else f"misses the SLO ({slo['limited_by']})"
    if (share := value(row, "slo_share")) is not None:
        verdict += f": {percent(share)} of requests are within its limits on each"
    return replace(found, meets_slo=slo["met"], tip=f"{tip}\n{verdict}")


def limits_on(figures: Figures, metric: str) -> dict[str, float]:
    """Return the SLO's limit on a latency, in ms. Files that are shown together may each have their own."""
    key = metric.removesuffix("_ms")
    limits = ((name.partition("."), 1000 * s) for slo in figures["service_levels"] for name, s in slo["limits"].items())
    return {f"SLO: {rank} {ms:,g} ms".replace("  ", " "): ms for (name, _, rank), ms in limits if name == key}
