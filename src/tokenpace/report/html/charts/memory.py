"""Charts of peak memory: against speed, and against the sizes that make it grow."""

from collections.abc import Sequence
from dataclasses import replace

from tokenpace.metrics.table import METRICS
from tokenpace.report.html.charts.points import (
    INTERVALS,
    case_names,
    colours,
    if_swept,
    lines,
    memory_unit,
    point,
    value,
)
from tokenpace.report.html.shapes import Chart, Point, Series
from tokenpace.summary.schema import Figures, Row
from tokenpace.summary.schema.tuning import Candidate

_MEMORY = "peak_memory_bytes"


def against_speed(figures: Figures, rows: Sequence[Row], metric: str) -> Chart:
    """Chart what each variant's speed costs in memory, if there are variants to compare."""
    rows = [row for row in rows if value(row, _MEMORY)]
    unit, scale = memory_unit(value(row, _MEMORY) for row in rows)
    groups: dict[str, list[Point]] = {}
    for row, case in zip(rows, case_names(rows), strict=True):
        if found := point(row, (value(row, _MEMORY) or 0) * scale, metric, _MEMORY):
            groups.setdefault(row["variant"], []).append(replace(found, label=case))
    series = [Series(name, points, colours(figures)[name], "dots") for name, points in groups.items()]
    return Chart(
        f"{METRICS[metric].label.capitalize()} speed against memory",
        f"{INTERVALS} Up and to the left is better.{kinds_caveat(rows)}",
        f"peak memory, {unit}",
        METRICS[metric].unit,
        series if len(series) > 1 else [],
        metrics=(metric, _MEMORY),
    )


def sweeps(figures: Figures, rows: Sequence[Row]) -> list[Chart]:
    """Chart peak memory against the context and against the batch size, where those were swept."""
    unit, scale = memory_unit(value(row, _MEMORY) for row in rows)

    def sweep(name: str, x_label: str, along: str, *added: str) -> Chart:
        def point_of(row: Row) -> Point | None:
            return point(row, sum(row["case"][key] for key in (along, *added)), _MEMORY, scale=scale)

        series = if_swept(lines(figures, rows, along, point_of))
        caption = f"The peak within a trial.{kinds_caveat(rows)}"
        return Chart(f"Memory against {name}", caption, x_label, unit, series, metrics=(_MEMORY,))

    return [
        sweep("context", "prompt and generated tokens", "prompt_tokens", "generation_tokens"),
        sweep("batch size", "batch size", "batch_size"),
    ]


def kinds_caveat(rows: Sequence[Row | Candidate]) -> str:
    kinds = list(dict.fromkeys(row["memory_kind"] for row in rows if row["memory_kind"]))
    return f" These engines count memory differently ({', '.join(kinds)})." if len(kinds) > 1 else ""
