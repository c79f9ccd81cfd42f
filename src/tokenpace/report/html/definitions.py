"""Picks the definitions of the terms that a page uses."""

import re
from collections.abc import Sequence

from tokenpace.metrics.table import METRICS, Metric
from tokenpace.report.document import Section, Table
from tokenpace.report.html.shapes import Bars, Chart

_TERMS = {
    "±": "the longer arm of a 95% interval for the median over trials",
    "speedup": "how many times as fast as the baseline a variant is, with a 95% interval; below 1x is slower",
    "verdict": "faster or slower if a speedup's interval leaves out 1, same if it is within the margin, else unclear",
    "KL": "how far a variant's predictions of the next token are from the baseline's, in nats a token; 0 is the same",
    "SLO": "the limits on latency that --slo set",
}


def definitions(sections: Sequence[Section], charts: Sequence[Chart | Bars]) -> dict[str, str]:
    """Define each metric that has a column or a chart, and each other term that the tables use."""
    tables = [block for section in sections for block in section if isinstance(block, Table)]
    titles = [column.title.replace("\n", " ") for table in tables for column in table.columns]
    figures = [cell for table in tables for column in table.columns if not column.is_text for cell in column.cells]
    charted = {name for chart in charts for name in chart.metrics}
    shown = [one for one in METRICS.values() if one.name in charted or any(_heads(one, title) for title in titles)]
    terms = {term: text for term, text in _TERMS.items() if any(term in words for words in titles + figures)}
    return {metric.label: metric.definition for metric in shown} | terms


def _heads(metric: Metric, title: str) -> bool:
    """Tell whether a column's title is this metric's. Bytes and shares have their units in the cells."""
    unit = "" if metric.unit in ("bytes", "share") else rf"( p\d+)? {re.escape(metric.unit)}$"
    return bool(re.match(re.escape(metric.label) + unit, title))
