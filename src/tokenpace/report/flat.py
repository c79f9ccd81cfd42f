"""A summary as flat rows, for a data frame or a spreadsheet."""

import csv
import json
from io import StringIO
from typing import Any

from tokenpace.report.document import printable
from tokenpace.report.hooks import report_hooks
from tokenpace.summary.schema import Figures, Row


def flat_rows(figures: Figures) -> list[dict[str, Any]]:
    """One dict a row, all with the same keys."""
    judged: dict[tuple[str, str], dict[str, Any]] = {}
    for one in figures["comparisons"]:
        columns = judged.setdefault((one["variant"], str(one["case"])), {"baseline": one["baseline"]})
        speedup = one["speedup"] or dict.fromkeys(("value", "low", "high"))
        columns |= _spread(f"{one['metric']}_speedup", speedup) | {f"{one['metric']}_verdict": one["verdict"]}
    rows = []
    for row in figures["rows"]:
        flat = {"variant": row["variant"], **row["case"], "status": row["status"], "trials": row["trials"]}
        flat |= {f"count_{key}": count for key, count in row["counts"].items()}
        for name, metric in row["metrics"].items():
            flat |= _spread(name, metric)
        flat |= {"memory_kind": row["memory_kind"], "compile_s": row["compile_s"], "message": row["message"]}
        flat["deviations"] = _scalar(row["deviations"]) if row["deviations"] else None
        flat |= row.get("memory", {})
        flat |= {name: fact for name, fact in row.get("limit", {}).items() if name not in ("text", "advice")}
        flat |= {f"energy_{name}": text for name, text in row.get("energy", {}).items()}
        flat |= {name: _scalar(fact) for name, fact in row.get("hardware", {}).items()}
        flat |= _of_traffic(row) if "partial" in row else {}
        flat |= report_hooks(figures).columns(figures, row)
        flat |= judged.get((row["variant"], str(row["case"])), {}) | _of_quality(figures, row["variant"])
        rows.append(flat | {key: _scalar(value) for key, value in row["settings"].items() if key not in flat})
    blank = dict.fromkeys(key for row in rows for key in row)
    return [blank | row for row in rows]


def _of_traffic(row: Row) -> dict[str, Any]:
    flat: dict[str, Any] = {
        "partial": row["partial"],
        "queue_growing": row["queue_growing"],
        "shared_share": row["shared_share"],
    }
    if slo := row["slo"]:
        flat |= {"slo_met": slo["met"], "slo_confirmed": slo["confirmed"], "slo_limited_by": slo["limited_by"]}
    return flat | {f"server_{name}": reading for name, reading in (row["server"] or {}).items()}


def _of_quality(figures: Figures, variant: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for one in (one for one in figures.get("quality", []) if one["variant"] == variant):
        flat["quality_baseline"] = one["baseline"]
        for name in ("kl", "top1_agreement", "perplexity_ratio"):
            flat |= _spread(name, one[name])
    return flat


def _spread(name: str, figure: Any) -> dict[str, Any]:
    """A figure as columns, such as `kl`, `kl_low` and `kl_high`."""
    return {name if key == "value" else f"{name}_{key}": number for key, number in figure.items()}


def _scalar(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list | dict) else value


def _inert(value: Any) -> Any:
    """Escape a text's control characters, and quote it if it starts like a formula, which a spreadsheet would run."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(tuple("=+-@")) + printable(value)


def to_csv(figures: Figures) -> str:
    rows, output = flat_rows(figures), StringIO()
    lines = [list(rows[0]), *(row.values() for row in rows)] if rows else []
    csv.writer(output).writerows(map(_inert, line) for line in lines)
    return output.getvalue()
