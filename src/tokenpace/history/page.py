"""A history as an HTML page, with a chart of each trend."""

from tokenpace.history import layout
from tokenpace.history.answer import answer
from tokenpace.history.schema import EnvironmentChange, History, TrendInfo
from tokenpace.history.words import Names, amount, fact_changes, restless_facts, series_key, size_of
from tokenpace.metrics.table import METRICS
from tokenpace.report.html.frame import drawn, render_page
from tokenpace.report.html.shapes import Chart, Mark, Point, Series
from tokenpace.summary.sentences import listed, upper_first

_MOST_CHARTS = 24


def render(history: History) -> str:
    names, heading = Names(history), layout.heading(history)
    title = f"History of {listed(history['models']) or history['command']}"
    last_day = names.day(len(names.runs))
    odd_now = (one for one in history["odd_runs"] if one["run"] == len(names.runs))
    moved = {*map(series_key, history["changes"]), *map(series_key, odd_now)}
    trends = sorted(history["trends"], key=lambda trend: (series_key(trend) not in moved, trend["drift"] is None))
    charts = [_chart(history, trend, names) for trend in trends[:_MOST_CHARTS]]
    return render_page(
        "history.html",
        f"{title} · {names.day(1)} to {last_day}",
        heading=title,
        subtitle=heading,
        opening=[
            answer(history, names, details=True),
            layout.trends_table(history, names, details=True, sparklines=False),
        ],
        warnings=layout.warnings(history, names, details=False),
        charts=drawn(charts, [heading], f"{title} {last_day}"),
        uncharted=len(trends) - len(charts),
        environment=layout.environment(history, names, details=True),
        runs=layout.runs_table(history),
        left_out=[one["message"] for one in history["left_out"]],
        metrics=[METRICS[name] for name in dict.fromkeys(trend["metric"] for trend in history["trends"])],
    )


def _chart(history: History, trend: TrendInfo, names: Names) -> Chart:
    """Chart a trend against its first level, so that drift looks as small as it is and a step's size can be read."""
    metric, runs, levels = trend["metric"], trend["runs"], trend["levels"]
    label, first = METRICS[metric].label, (levels or trend["values"])[0]
    changes = {one["run"]: one for one in history["changes"] if series_key(one) == series_key(trend)}
    steps = {run: change for run, change in changes.items() if change["kind"] == "step"}
    points = []
    for run, value in zip(runs, trend["values"], strict=True):
        tip = f"{names.dated_run(run)}\n{label}: {amount(metric, value)}"
        tip += f"\nA change: {size_of(steps[run])}" if run in steps else ""
        points.append(Point(run, value / first, label=names.run(run) if run in steps else "", tip=tip))
    series = [Series("runs", points, 0, "dots")]
    if levels:
        series.append(
            Series("level", [Point(run, one / first) for run, one in zip(runs, levels, strict=True)], 0, "limit")
        )
    sizes = (
        f"{size_of(one)} {'at' if run in steps else 'gradually up to'} {names.run(run)}" for run, one in changes.items()
    )
    verdict = f"Changes: {listed(sizes)}." if changes else "No lasting change." if levels else "Too few runs to judge."
    return Chart(
        title=upper_first(label) + names.where(trend),
        caption=verdict + ("" if trend["drift"] is None else f" Drift: {trend['drift']:.1%}."),
        x_label="run, in date order",
        y_label=f"{label} (1 = {amount(metric, first)})",
        series=series,
        y_scale="ratio",
        marks=_marks(history, trend, names),
    )


def _marks(history: History, trend: TrendInfo, names: Names) -> list[Mark]:
    restless = restless_facts(history)
    by_run: dict[int, list[EnvironmentChange]] = {}
    for change in history["environment_changes"]:
        is_within = trend["runs"][0] < change["run"] <= trend["runs"][-1]
        if is_within and trend["variant"] in change["variants"] and change["name"] not in restless:
            by_run.setdefault(change["run"], []).append(change)
    tips = {run: "\n".join([f"Changed at {names.run(run)}:", *fact_changes(own)]) for run, own in by_run.items()}
    return [Mark(run - 0.5, "environment changed", tip) for run, tip in tips.items()]
