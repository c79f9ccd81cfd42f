"""The tables that only a load test has: figures by turn, and what the server said of itself."""

from collections.abc import Callable, Sequence
from typing import Any

from tokenpace.records import Case
from tokenpace.report.document import Paragraph, Section, Table, column
from tokenpace.report.numbers import NOTHING, number, percent
from tokenpace.report.tables import filled, key_columns
from tokenpace.summary.schema import Figures, Row

_MOST_TURNS = 12  # outside --details


def by_turn(figures: Figures, details: bool = True) -> Section:
    """TTFT and cache hits at each turn. In brief, only for the level that is the answer, or else the highest."""
    rows = [row for row in figures["rows"] if len(row.get("turns", ())) > 1]
    rows = rows if details else _leading(rows, figures)
    lines = [(row, turn) for row in rows for turn in row["turns"][: None if details else _MOST_TURNS]]
    if not lines:
        return []
    turns = [turn for _, turn in lines]
    columns = [
        column("turn", turns, lambda one: one["turn"]),
        column("requests", turns, _cell("requests", _whole)),
        column("failed", turns, lambda one: _whole(one["failed"] or None)),
        column("prompt\ntokens", turns, _cell("prompt_tokens", _whole)),
        column("TTFT\np50 ms", turns, _cell("ttft_ms", number)),
        column("TTFT\np90 ms", turns, _cell("ttft_p90_ms", number)),
        column("cache\nhits", turns, _cell("cache_hit_share", percent)),
        column("shared", turns, _cell("shared_share", percent)),
    ]
    keys = key_columns([row for row, _ in lines])
    place, said = figures["rows"].index(rows[0]), {key.title for key in keys}
    unsaid = [one for one in key_columns(figures["rows"]) if one.title not in said and one.cells[place] != NOTHING]
    where = ", ".join(one.cells[place] if one.is_text else f"{one.title} {one.cells[place]}" for one in unsaid)
    return [Paragraph(f"By turn, at {where}" if where else "By turn", "title"), Table(keys + filled(columns))]


def _leading(rows: Sequence[Row], figures: Figures) -> list[Row]:
    """One row of each variant."""
    answers = {(one["variant"], one["highest"]) for one in figures["service_levels"]}

    def level(row: Row) -> float:
        return Case(**row["case"]).level

    ranked = sorted(rows, key=lambda row: ((row["variant"], level(row)) in answers, level(row)))
    return list({row["variant"]: row for row in ranked}.values())


def server_table(figures: Figures) -> Section:
    if not (rows := [row for row in figures["rows"] if row.get("server")]):
        return []
    states = [row["server"] for row in rows]
    columns = [
        column("running\nat most", states, _cell("peak_running", _whole)),
        column("waiting\nat most", states, _cell("peak_waiting", _whole)),
        column("time with\na queue", states, _cell("waiting_share", percent)),
        column("KV cache\nat most", states, _cell("peak_kv_cache_share", percent)),
        column("prefix\nhits", states, _cell("prefix_hit_share", percent)),
        column("preemptions", states, _cell("preemptions", _whole)),
    ]
    return [Paragraph("By the server's own metrics", "title"), Table(key_columns(rows) + filled(columns))]


def _cell(key: str, show: Callable[[Any], str]) -> Callable[[Any], str]:
    return lambda item: show(item[key])


def _whole(count: float | None) -> str:
    return NOTHING if count is None else f"{count:,.0f}"
