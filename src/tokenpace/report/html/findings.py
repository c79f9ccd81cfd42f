"""What a page opens with: the results in sentences."""

from collections.abc import Sequence

from tokenpace.metrics.table import METRICS
from tokenpace.report import layout
from tokenpace.report.document import Paragraph, Section
from tokenpace.report.numbers import size, with_interval
from tokenpace.report.tables import is_unfilled
from tokenpace.summary.schema import Figures, Row
from tokenpace.summary.sentences import case_text

_MOST_BOUNDS = 3


def findings(figures: Figures) -> Section:
    rows = [row for row in figures["rows"] if row["status"] == "ok" and not is_unfilled(row)]
    metrics = [metric for metric in METRICS.values() if figures["command"] in metric.column_in]
    speeds = [_range(rows, metric.name, metric.label.capitalize()) for metric in metrics if metric.unit == "tok/s"]
    sentences = [*speeds, *_bounds(rows), _memory([row for row in rows if "memory" in row])]
    return [
        *layout.gate(figures),
        *layout.service_levels(figures),
        *layout.verdicts(figures),
        *(Paragraph(text) for text in sentences if text),
        *_troubles(figures),
    ]


def _where(row: Row, rows: Sequence[Row]) -> str:
    """Name a row by what sets it apart from the others."""
    sizes = {key: value for key, value in row["case"].items() if any(one["case"].get(key) != value for one in rows)}
    variant = [row["variant"]] if any(one["variant"] != row["variant"] for one in rows) else []
    return ", ".join(filter(None, [*variant, case_text({"prompt_tokens": None} | sizes)]))


def _range(rows: Sequence[Row], metric: str, subject: str) -> str:
    known = sorted(
        (row for row in rows if row["metrics"][metric]["value"]), key=lambda row: row["metrics"][metric]["value"] or 0
    )
    speeds = [f"{with_interval(row['metrics'][metric])} tok/s" for row in known]
    if len(known) < 2:
        where = f" ({_where(known[0], rows)})" if known and len(rows) > 1 else ""
        return f"{subject} runs at {speeds[0]}{where}." if known else ""
    return f"{subject} runs from {speeds[0]} ({_where(known[0], rows)}) to {speeds[-1]} ({_where(known[-1], rows)})."


def _bounds(rows: Sequence[Row]) -> list[str]:
    """What bounds each variant's fastest row."""
    best: dict[str, Row] = {}
    explained = (row for row in rows if "limit" in row and row["limit"]["advice"])
    for row in sorted(explained, key=lambda row: row["metrics"]["output_tps"]["value"] or 0):
        best[row["variant"]] = row
    shown = list(best.values())[-_MOST_BOUNDS:]
    sentences = [f"At {_where(row, rows)}: " * (len(rows) > 1) + row["limit"]["text"] for row in shown]
    for advice, last in {row["limit"]["advice"]: place for place, row in enumerate(shown)}.items():
        sentences[last] += f" {advice}"
    return sentences


def _memory(rows: Sequence[Row]) -> str:
    row = max(rows, key=lambda row: row["metrics"]["peak_memory_bytes"]["value"] or 0, default=None)
    if not row or not (peak := row["metrics"]["peak_memory_bytes"]["value"]):
        return ""
    weights, cache = row["memory"]["weights_bytes"], row["memory"]["kv_cache_bytes"]
    parts = f", of which {size(weights)} is weights and {size(cache)} the KV cache" if weights else ""
    return f"Memory peaks at {size(peak)}{f' ({_where(row, rows)})' * (len(rows) > 1)}{parts}."


def _troubles(figures: Figures) -> Section:
    failed = sum(row["status"] != "ok" for row in figures["rows"])
    codes = ", ".join(dict.fromkeys(warning["code"] for warning in figures["warnings"]))
    return [
        *[Paragraph("Nothing was measured.", "bad")] * (not figures["rows"]),
        *[Paragraph(f"{failed:,} of {len(figures['rows']):,} rows failed: see below.", "bad")] * bool(failed),
        *[Paragraph(f"Read the warnings below before you rely on these figures ({codes}).", "warning")] * bool(codes),
    ]
