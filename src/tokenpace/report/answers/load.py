"""How much does this server hold? The answer of a load test."""

from collections.abc import Sequence
from typing import Any

from tokenpace.metrics.table import METRICS
from tokenpace.report.answers.speed import having, measured_rows, value, where
from tokenpace.report.document import Paragraph, Section
from tokenpace.report.numbers import number, percent, with_interval
from tokenpace.summary.schema import Figures, Row, ServiceLevel
from tokenpace.summary.sentences import cases_text, listed, varying_sizes


def answer(figures: Figures) -> Section:
    """The highest throughput, and the latency that it costs. Under an SLO that comes second."""
    if not (rows := having("output_tps", measured_rows(figures))):
        return []
    least, most, everything = rows[0], rows[-1], figures["rows"]

    def told(row: Row) -> str:
        waits = [
            f"{METRICS[key].label} {number(value(row, key))} ms" for key in ("ttft_ms", "tpot_ms") if value(row, key)
        ]
        speed = with_interval(row["metrics"]["output_tps"], "tok/s")
        return speed + where(row, everything) + (f", with {listed(waits)}" if waits else "")

    headline = f"{'The highest throughput' if len(rows) > 1 else 'Throughput'} is {told(most)}."
    if figures["service_levels"]:
        return [Paragraph(headline)]
    return [Paragraph(headline, "title"), *([Paragraph(f"The lowest is {told(least)}.")] if len(rows) > 1 else [])]


def service_levels(figures: Figures) -> Section:
    """For each variant and size of request, the highest level that met the SLO, and what happened above it."""
    levels = sorted(figures["service_levels"], key=lambda level: -(level["highest"] or 0))
    varying = varying_sizes(level["case"] for level in levels)
    has_variants = len(figures["variants"]) > 1
    section: Section = []
    said = None
    for level in levels:
        names = ", ".join(filter(None, [level["variant"] * has_variants, cases_text([level["case"]], varying)]))
        within = f"{percent(level['target'])} of requests within the SLO" + (f" ({names})" if names else "")
        if level["highest"] is None:
            headline = f"No {level['kind']} had {within}."
        else:
            headline = f"The highest {level['kind']} with {within}: {level['highest']:,}."
        slo = f"The SLO is {_limits(level)}." if level["limits"] != said else ""
        said = level["limits"]
        notes = " ".join(filter(None, [slo, _above(level, figures["rows"]), _doubt(level)]))
        section += [Paragraph(headline, "title"), Paragraph(notes)]
    return section


def _limits(level: ServiceLevel) -> str:
    return listed(f"{METRICS[f'{name}_ms'].label} {seconds * 1000:,g} ms" for name, seconds in level["limits"].items())


def _above(level: ServiceLevel, rows: Sequence[Row]) -> str:
    """Say how the next level missed the SLO, or that none was tried."""
    kind = level["kind"]
    own = [row for row in rows if row["variant"] == level["variant"] and row["case"].items() >= level["case"].items()]
    higher = [row for row in own if row["case"].get(kind, 0) > (level["highest"] or 0)]
    if not higher:
        return "That is the highest level tried, so the server may hold more."
    row = min(higher, key=lambda row: row["case"][kind])
    if row["status"] != "ok":
        return f"The row at {kind} {row['case'][kind]:,} failed."
    causes = list(filter(None, (_missed(row, name, seconds) for name, seconds in level["limits"].items())))
    causes += [f"{sum(row['failures'].values()):,} failed"] if row["failures"] else []
    share = f"At {kind} {row['case'][kind]:,}, {percent(value(row, 'slo_share'))} of requests met it"
    return f"{share}: {listed(causes)}." if causes else f"{share}."


def _missed(row: Row, name: str, seconds: float) -> str | None:
    """The lowest percentile that is over a limit."""
    percentiles: dict[str, Any] = dict(row["metrics"][f"{name}_ms"])
    rank = next((rank for rank in ("p50", "p90", "p99") if (percentiles.get(rank) or 0) > seconds * 1000), None)
    return rank and f"{METRICS[f'{name}_ms'].label} missed its limit ({rank} {number(percentiles[rank])} ms)"


def _doubt(level: ServiceLevel) -> str:
    sent = level["requests"] or 0
    if level["highest"] is None or level["target"] == 1 or sent * (1 - level["target"]) >= 1 - 1e-9:
        return ""
    return f"The answer rests on {sent:,} requests, too few to show {percent(level['target'])}: raise --requests."
