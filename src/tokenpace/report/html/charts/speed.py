"""Charts of speed: each row's, against each size that was swept, and over the baseline's."""

from collections.abc import Sequence

from tokenpace.metrics.table import METRICS
from tokenpace.report.html.charts.points import INTERVALS, colours, full_name, if_swept, lines, names, point, tip, value
from tokenpace.report.html.shapes import Bar, Bars, Chart
from tokenpace.report.numbers import with_interval
from tokenpace.summary.schema import Comparison, Figures, Row, with_speedups
from tokenpace.summary.sentences import is_vague, ratio, speedup_or_reason

_AXES = {
    "batch_size": "batch size",
    "prompt_tokens": "prompt tokens",
    "generation_tokens": "generated tokens",
    "concurrency": "concurrency",
    "rate": "requests a second offered",
    "speed": "the replay's speed",
}


def bars(figures: Figures, rows: Sequence[Row], metric: str) -> Bars:
    """Chart each row's speed as a bar."""
    known = [row for row in rows if value(row, metric)]
    known = [known[place] for place in _table_order(figures, known)]
    colour_of, found = colours(figures), []
    for name, row in zip(names(known), known, strict=True):
        figure, shown = row["metrics"][metric], name or full_name(row).replace("\n", ", ")
        found.append(Bar(shown, figure, with_interval(figure), tip(row, metric), colour_of[row["variant"]]))
    caption = INTERVALS if any(bar.figure["low"] for bar in found) else "One trial gives no interval."
    if any(one["method"] == "steps" for one in figures["comparisons"]):
        caption += " These rest on a few whole trials: to compare variants, go by the speedup."
    return Bars(f"{METRICS[metric].label.capitalize()} speed", caption, METRICS[metric].unit, found, metrics=(metric,))


def sweeps(figures: Figures, rows: Sequence[Row], metric: str) -> list[Chart]:
    """Chart a speed against each size that was swept."""

    def sweep(along: str) -> Chart:
        series = if_swept(lines(figures, rows, along, lambda row: point(row, row["case"][along], metric)))
        axis = _AXES.get(along, along)
        title = f"{METRICS[metric].label.capitalize()} speed against {axis}"
        return Chart(title, INTERVALS, axis, METRICS[metric].unit, series, "sizes", metrics=(metric,))

    return [sweep(along) for along in METRICS[metric].charted_against]


def speedups(figures: Figures) -> list[Bars]:
    """Chart the speedups in each metric, over each baseline."""
    comparisons = with_speedups(figures)
    groups: dict[tuple[str, str], list[Comparison]] = {}
    for one in (comparisons[place] for place in _table_order(figures, comparisons)):
        groups.setdefault((one["baseline"], one["metric"]), []).append(one)
    return [_speedup_chart(baseline, metric, found) for (baseline, metric), found in groups.items()]


def _speedup_chart(baseline: str, metric: str, comparisons: list[Comparison]) -> Bars:
    label, found = METRICS[metric].label, []
    for name, one in zip(names(comparisons), comparisons, strict=True):
        speedup, verdict = one["speedup"], one["verdict"]
        text = speedup_or_reason(one) if is_vague(speedup) else f"{ratio(speedup)}, {verdict}"
        exact = f"{full_name(one)}\n{label} against {baseline}: {text}"
        found.append(Bar(name or one["variant"], speedup, text, exact, verdict=verdict))
    subject = comparisons[0]["variant"] if len({one["variant"] for one in comparisons}) == 1 else "Each variant"
    caption = f"{subject} against {baseline}, with 95% intervals. Right of 1x is faster."
    return Bars(f"Speedup in {label}", caption, f"speedup over {baseline}", found, True, (metric,))


def _table_order(figures: Figures, items: Sequence[Row] | Sequence[Comparison]) -> list[int]:
    """Return the items' places in the ranked table's order: by case, and then from the best variant down."""
    cases = {case: place for place, case in enumerate(dict.fromkeys(str(one["case"]) for one in items))}
    ranks = {(str(one["case"]), name): rank for one in figures["rankings"] for rank, name in enumerate(one["order"])}
    keys = [(cases[str(one["case"])], ranks.get((str(one["case"]), one["variant"]), len(items))) for one in items]
    return sorted(range(len(items)), key=keys.__getitem__)
