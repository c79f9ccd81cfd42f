"""Puts warnings into words. Everywhere else a warning is a kind with fields, so wording can change freely."""

from collections.abc import Callable, Mapping
from string import Formatter
from typing import Any

from tokenpace.metrics.failures import causes_text
from tokenpace.metrics.table import METRICS
from tokenpace.records import Notice
from tokenpace.report.hooks import report_hooks
from tokenpace.report.warnings.texts import NOISE_CAUSES, TEXTS
from tokenpace.report.warnings.traffic import TRAFFIC_PHRASES
from tokenpace.summary.schema import Analysis, Figures, Warning
from tokenpace.summary.sentences import counted


def with_warnings(analysis: Analysis) -> Figures:
    """Complete a summary's figures with its warnings."""
    texts = {**TEXTS, **report_hooks(analysis.figures).warnings}
    return {**analysis.figures, "warnings": [worded(notice, texts) for notice in analysis.notices]}


def worded(notice: Notice, texts: Mapping[str, str] = TEXTS) -> Warning:
    text = message(notice, texts)
    return Warning(code=notice.code, message=f"{notice.variant}: {text}" if notice.variant else text)


def message(notice: Notice, texts: Mapping[str, str] = TEXTS) -> str:
    """A notice's text, without its variant's name."""
    if "text" in notice.fields:
        return str(notice.fields["text"])
    try:
        phrases = _PHRASES[notice.code](notice.fields) if notice.code in _PHRASES else {}
        text = _Prose().vformat(texts[notice.kind], (), notice.fields | phrases)
        return f"On {notice.fields['node']}: {text}" if "node" in notice.fields else text
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
        return f"{notice.kind} {notice.fields}"  # It is from a later release, or from a damaged file.


class _Prose(Formatter):
    """Writes lists with commas, and booleans as the command line takes them."""

    def format_field(self, value: Any, format_spec: str) -> str:
        if isinstance(value, list):
            return ", ".join(map(str, value))
        return str(value).lower() if isinstance(value, bool) else format(value, format_spec)


def _names(fields: dict[str, Any], separator: str = ", ") -> dict[str, str]:
    names, count = fields["names"], fields["count"]
    more = f" and {count - len(names):,} more" if count > len(names) else ""
    return {"names": separator.join(names) + more, "rows": counted(count, "row")}


def _rows_have(fields: dict[str, Any]) -> dict[str, str]:
    count, rows = fields["count"], fields["rows"]
    return {"rows_have": "The row has" if rows == 1 else f"{count} of {rows} rows {'has' if count == 1 else 'have'}"}


def _noise(fields: dict[str, Any]) -> dict[str, Any]:
    more = "raise --max-time" if fields["aimed"] else "run more trials"
    return _rows_have(fields) | {
        "limit": f"{fields['limit'] * 100:g}%",
        "metric": METRICS[fields["metric"]].label,
        "where": ", ".join(filter(None, [fields["variant"], fields["case"]])),
        "cause": NOISE_CAUSES[fields["cause"]].format(amount=fields["amount"], more=more),
    }


def _busy(fields: dict[str, Any]) -> dict[str, Any]:
    return {"free": max(1, round(fields["cores"] - fields["busy"]))}


def _lag(fields: dict[str, Any]) -> dict[str, Any]:
    return {"mean_ms": 1000 * fields["client_lag_mean_s"], "p99_ms": 1000 * fields["client_lag_p99_s"]}


def _changes(fields: dict[str, Any]) -> dict[str, str]:
    return {"changes": "; ".join(f"{key} {old} -> {new}" for key, (old, new) in fields["changes"].items())}


# By code: the parts of a text that take more than formatting one field.
_PHRASES: dict[str, Callable[[dict[str, Any]], dict[str, Any]]] = {
    **TRAFFIC_PHRASES,
    "rows_skipped": _names,
    "unused_columns": _names,
    "unused_device": lambda fields: _names(fields) if "names" in fields else {},
    "unmatched_rows": lambda fields: _names(fields, "; "),
    "single_trial": _rows_have,
    "noisy": _noise,
    "busy_machine": _busy,
    "cpu_quota": lambda fields: {"whole": max(1, int(fields["quota"]))},
    "client_saturated": lambda fields: _lag(fields) if "client_lag_mean_s" in fields else {},
    "requests_failed": lambda fields: {"causes": causes_text(fields["causes"])},
    "environment_differs": _changes,
}
