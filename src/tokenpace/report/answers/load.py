"""How fast is this server under load? The answer of a load test with no SLO, and the second one of a test with."""

from tokenpace.metrics.table import METRICS
from tokenpace.report import tables
from tokenpace.report.answers.capacity import server_cause
from tokenpace.report.answers.speed import measured_rows, not_told_apart, value, where
from tokenpace.report.document import Paragraph, Section
from tokenpace.report.numbers import number, percent, with_interval
from tokenpace.stats.intervals import Figure
from tokenpace.summary.capacity import is_at_highest
from tokenpace.summary.schema import Figures, Row
from tokenpace.summary.sentences import listed
from tokenpace.summary.traffic.notices import overloaded


def answer(figures: Figures) -> Section:
    """The highest throughput, and the latency that it costs. Under an SLO that comes second."""
    everything, levels = figures["rows"], figures["service_levels"]
    rows = sorted(filter(_throughput, measured_rows(figures)), key=_throughput)
    if any(level["search"] for level in levels):
        found = [row for row in rows if any(is_at_highest(row, level) for level in levels)]
        return [Paragraph(f"{_kind(row).capitalize()} is {_told(row, everything)}.{_hits(row)}") for row in found]
    if not rows:
        return []
    least, most = rows[0], rows[-1]
    subject = f"The highest {_kind(most)}" if len(rows) > 1 else _kind(most).capitalize()
    headline = f"{subject} is {_told(most, everything)}."
    close = not_told_apart(most, measured_rows(figures), _figure, "throughput")
    if levels:
        return [Paragraph(f"{headline} {close}".strip() + _hits(most))]
    notes = [close, f"The lowest is {_told(least, everything)}." if len(rows) > 1 else "", _hits(most).strip()]
    if growing := overloaded(everything):
        notes += [f"The server did not keep up{where(growing[0], everything)}.", server_cause(growing[0])]
    return [Paragraph(headline, "title"), *([Paragraph(" ".join(filter(None, notes)))] if any(notes) else [])]


def _figure(row: Row) -> Figure:
    return row["metrics"][tables.leading_speed(row)]


def _throughput(row: Row) -> float:
    return value(row, tables.leading_speed(row))


def _kind(row: Row) -> str:
    return "steady throughput" if tables.is_steady(row) else "throughput"


def _told(row: Row, rows: list[Row]) -> str:
    """A row's throughput, its place among the others, and its latencies."""
    waits = [f"{METRICS[key].label} {number(value(row, key))} ms" for key in ("ttft_ms", "tpot_ms") if value(row, key)]
    speed = with_interval(_figure(row), "tok/s")
    return speed + where(row, rows) + (f", with {listed(waits)}" if waits else "")


def _hits(row: Row) -> str:
    """Where sharing was asked for, how much of it the server's cache caught."""
    if not (shared := row.get("shared_share")):
        return ""
    if (hits := row["metrics"]["cache_hit_share"]["value"]) is None:
        return f" {percent(shared)} of prompt tokens were shared; the server does not say how many its cache hit."
    return f" The server's cache hit {percent(hits)} of prompt tokens, where {percent(shared)} were shared."
