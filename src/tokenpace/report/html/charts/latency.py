"""Charts of a server's latency, with the SLO drawn in."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tokenpace.metrics.table import METRICS
from tokenpace.report.html.charts.points import INTERVALS, digits, full_name, if_swept, lines, names, point, value
from tokenpace.report.html.shapes import Chart, Point, Series
from tokenpace.report.numbers import percent
from tokenpace.summary.schema import Figures, Row

_TITLES = {"ttft_ms": "TTFT", "tpot_ms": "TPOT", "itl_ms": "ITL", "latency_ms": "Request latency"}
_PERCENTILES = ["p50", "p90", "p99"]
_SLO_CAPTION = " The SLO is judged on each request and every limit, so a median under the line can still miss it."


def curves(figures: Figures, rows: Sequence[Row]) -> list[Chart]:
    """Chart latencies against throughput. Without an SLO, it takes a sweep to be worth a chart."""
    has_slo = bool(figures["service_levels"])

    def curve(metric: str, along: str) -> Chart:
        series = lines(figures, rows, along, lambda row: _point(figures, row, metric, along))
        return Chart(
            f"{_TITLES[metric]} against throughput",
            f"{INTERVALS} Each point is labelled with its {along}.{_SLO_CAPTION if has_slo else ''}",
            "output tok/s",
            "ms",
            series if has_slo else if_swept(series),
            thresholds=_limits(figures, metric),
            metrics=(metric, "output_tps"),
        )

    metrics = ["ttft_ms", "tpot_ms", "latency_ms"] if _limits(figures, "latency_ms") else ["ttft_ms", "tpot_ms"]
    return [curve(metric, along) for along in ("concurrency", "rate") for metric in metrics]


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
            thresholds=_limits(figures, metric),
            metrics=(metric,),
        )

    return [chart(metric) for metric in ("ttft_ms", "itl_ms", "latency_ms")]


def _known_percentiles(row: Row, metric: str) -> dict[str, float]:
    figure: Any = row["metrics"][metric]
    return {rank: figure[rank] for rank in _PERCENTILES if figure.get(rank)}


def _point(figures: Figures, row: Row, metric: str, along: str) -> Point | None:
    """Place a row's latency at its throughput, and say whether the row meets its SLO."""
    if not (found := point(row, value(row, "output_tps"), metric, "output_tps")):
        return None
    tail = ", ".join(f"{rank} {digits(ms)}" for rank, ms in _known_percentiles(row, metric).items())
    tip = f"{found.tip}\n{METRICS[metric].label} of requests: {tail} ms" if tail else found.tip
    found = replace(found, label=f"{row['case'][along]:,}", tip=tip)
    slo = next((level for level in figures["service_levels"] if level["variant"] == row["variant"]), None)
    if not slo:
        return found
    share = value(row, "slo_share") or 0
    meets = share >= slo["target"]
    verdict = f"{'meets' if meets else 'misses'} the SLO: {percent(share)} of requests are within it"
    return replace(found, meets_slo=meets, tip=f"{tip}\n{verdict}")


def _limits(figures: Figures, metric: str) -> dict[str, float]:
    """Return the SLO's limit on a latency, in ms. Files that are shown together may each have their own."""
    key = metric.removesuffix("_ms")
    limits = [1000 * slo["limits"][key] for slo in figures["service_levels"] if key in slo["limits"]]
    return {f"SLO: {limit:,g} ms": limit for limit in limits}
