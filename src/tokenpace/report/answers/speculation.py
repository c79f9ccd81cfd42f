"""Did speculation pay? What its drafts gave, and what they would have to give."""

from collections.abc import Callable, Sequence

from tokenpace.records.speculation import speculative_setting
from tokenpace.report.answers.speed import measured_rows
from tokenpace.report.document import Paragraph, Section
from tokenpace.report.numbers import percent
from tokenpace.summary.schema import Figures, Row, with_speedups

_DRAFTING = {"draft_model", "draft_tokens", "prompt_lookup"}
_MOST_NAMED = 3  # The table has the rest.


def answer(figures: Figures) -> Section:
    """A sentence for each variant that drafted, from the one with the most tokens a step."""
    by_variant: dict[str, list[Row]] = {}
    for row in sorted(measured_rows(figures), key=lambda row: -(_value(row, "tokens_per_step") or 0)):
        if _value(row, "tokens_per_step") and _value(row, "acceptance_rate") is not None:
            by_variant.setdefault(row["variant"], []).append(row)
    sentences = []
    for name, rows in list(by_variant.items())[:_MOST_NAMED]:
        subject = name if len(figures["variants"]) > 1 else "Speculation"
        tokens, accepted = _span(rows, "tokens_per_step", "{:.2f}".format), _span(rows, "acceptance_rate", percent)
        sentences += [f"{subject} gives {tokens} tokens a step, with {accepted} of drafted tokens accepted."]
        sentences += _break_even(figures, rows[0]) if len(rows) == 1 else []
    return [Paragraph(" ".join(sentences))] if sentences else []


def _value(row: Row, metric: str) -> float | None:
    return row["metrics"][metric]["value"] if metric in row["metrics"] else None


def _span(rows: Sequence[Row], metric: str, show: Callable[[float], str]) -> str:
    values = [_value(row, metric) or 0 for row in rows]
    return " to ".join(dict.fromkeys(map(show, (min(values), max(values)))))


def _break_even(figures: Figures, row: Row) -> list[str]:
    """Say why a variant decodes slower than a baseline that differs only in not speculating."""
    own, others = row["settings"], {one["name"]: one["settings"] for one in figures["variants"]}
    for one in with_speedups(figures):
        is_this_rows = (one["variant"], one["case"], one["metric"]) == (row["variant"], row["case"], "decode_tps")
        if not is_this_rows or one["verdict"] != "slower" or speculative_setting(baseline := others[one["baseline"]]):
            continue
        if all(own.get(key) == baseline.get(key) for key in (own.keys() | baseline.keys()) - _DRAFTING):
            needed = (_value(row, "tokens_per_step") or 0) / (one["speedup"]["value"] or 1)
            most_drafted = own.get("draft_tokens") or own.get("prompt_lookup")
            can_grow = own.get("generate.num_assistant_tokens_schedule", "constant") != "constant"
            if isinstance(most_drafted, int) and not can_grow and needed > most_drafted + 1:
                return ["Its steps are so long that it would be slower even if every draft were accepted."]
            return [f"Its steps are longer, so it would need about {needed:.1f} to break even."]
    return []
