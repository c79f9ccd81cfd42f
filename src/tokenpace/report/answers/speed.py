"""How fast is it? The answer where nothing is compared."""

from collections.abc import Callable, Sequence

from tokenpace.metrics.table import METRICS
from tokenpace.report.document import Paragraph, Section
from tokenpace.report.numbers import number, size, with_interval
from tokenpace.report.tables import is_unfilled
from tokenpace.stats.intervals import Figure, are_apart
from tokenpace.summary.schema import Figures, Row
from tokenpace.summary.sentences import cases_text, upper_first, varying_sizes

_SPEEDS = {"decode_tps": "Decode", "prefill_tps": "Prefill", "tokenize_tps": "Tokenizing"}


def answer(figures: Figures) -> Section:
    """Each speed from its slowest row to its fastest, then TTFT and memory, and what holds the speed back."""
    rows, everything = measured_rows(figures), figures["rows"]
    speeds = [
        _range(subject, metric, known, everything)
        for metric, subject in _SPEEDS.items()
        if (known := having(metric, rows))
    ]
    notes = [_wait_and_memory(rows), _bound(rows, everything)]
    return [Paragraph(" ".join(speeds), "title"), *(Paragraph(text) for text in notes if text)]


def measured_rows(figures: Figures) -> list[Row]:
    """The rows that stand. A batch that the prompts did not fill is not that batch size's speed."""
    rows = [row for row in figures["rows"] if row["status"] == "ok"]
    return [row for row in rows if not is_unfilled(row)] or rows


def value(row: Row, metric: str) -> float:
    """A row's figure, or 0 if it has none."""
    return (row["metrics"][metric]["value"] or 0) if metric in row["metrics"] else 0


def having(metric: str, rows: Sequence[Row]) -> list[Row]:
    """The rows that have this metric, from its least value to its greatest."""
    return sorted((row for row in rows if value(row, metric)), key=lambda row: value(row, metric))


def where(row: Row, rows: Sequence[Row]) -> str:
    """Name a row by what sets it apart from the others, as in " at batch 4"."""
    case = cases_text([row["case"]], varying_sizes(one["case"] for one in rows))
    variant = f" for {row['variant']}" if any(one["variant"] != row["variant"] for one in rows) else ""
    return variant + (f" at {case}" if case else "")


def not_told_apart(best: Row, rows: Sequence[Row], figure: Callable[[Row], Figure], what: str) -> str:
    """Name the cases of the best row's variant that noise alone could have put behind it, if there are any."""
    own = [row for row in rows if row["variant"] == best["variant"]]
    others = [row for row in own if row is not best and figure(row)["value"]]
    close = [row["case"] for row in others if not are_apart(figure(row), figure(best))]
    cases = cases_text(close, varying_sizes(row["case"] for row in own))
    return f"That was not told apart from the {what} at {cases}." if close else ""


def _range(subject: str, metric: str, known: Sequence[Row], rows: Sequence[Row]) -> str:
    least, most, unit = known[0], known[-1], METRICS[metric].unit
    if len(known) == 1:
        return f"{subject} runs at {with_interval(most['metrics'][metric], unit)}{where(most, rows)}."
    ends = (f"{number(value(row, metric))} {unit}{where(row, rows)}" for row in (least, most))
    return f"{subject} runs from {' to '.join(ends)}."


def _wait_and_memory(rows: Sequence[Row]) -> str:
    waits, peaks = having("ttft_ms", rows), having("peak_memory_bytes", rows)
    if not waits:
        return ""
    ttft = " to ".join(dict.fromkeys(number(value(row, "ttft_ms")) for row in (waits[0], waits[-1])))
    memory = f", and memory peaks at {size(value(peaks[-1], 'peak_memory_bytes'))}" if peaks else ""
    return f"TTFT is {ttft} ms{memory}."


def _bound(rows: Sequence[Row], everything: Sequence[Row]) -> str:
    """What holds back the fastest row, and what to try."""
    explained = having("output_tps", [row for row in rows if "limit" in row and row["limit"]["advice"]])
    if not explained:
        return ""
    limit, place = explained[-1]["limit"], where(explained[-1], everything).strip()
    text = f"{upper_first(place)}: {limit['text']}" if place else limit["text"]
    return f"{text} {limit['advice']}"
