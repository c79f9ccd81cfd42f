"""Draws a `Chart`: lines and dots on two axes."""

from typing import Any

from matplotlib import ticker

from tokenpace.report.document import printable
from tokenpace.report.html.plots.common import (
    COLOURS,
    CUT,
    INK,
    LINE,
    MUTED,
    PAPER,
    Drawing,
    add_legend,
    axis_end,
    legend_key,
    log_locator,
    log_scale,
    mark_cut,
    new_figure,
    nth_colour,
    plain_number,
    wrapped,
)
from tokenpace.report.html.shapes import Chart, Mark, Panel, Point, Series

MOST_SERIES = 14
_MOST_TICKS = 20
_MARKERS = "osDP*Xph"  # There are no triangles, which stand for an interval that is cut.
_DASHES = ("-", "--", ":", "-.")
_SLO_MARKS: dict[bool, dict[str, Any]] = {
    True: {"label": "meets the SLO", "marker": "o", "markersize": 11, "markerfacecolor": "none", "gid": "meets"},
    False: {"label": "misses the SLO", "marker": "x", "markersize": 11, "gid": "misses"},
}


def draw(chart: Chart) -> Drawing:
    """Draw a chart's series, thresholds and marks, with any panels under it."""
    shown = sorted(chart.series, key=lambda one: one.style != "limit")[:MOST_SERIES]
    axes, *lower = _stacked_axes(len(chart.panels))
    drawing = Drawing(axes)
    axes.set(ylabel=chart.y_label)
    [axes, *lower][-1].set(xlabel=chart.x_label)
    for panel_axes, panel in zip(lower, chart.panels, strict=True):
        _draw_panel(panel_axes, panel)
    handles = {one.name: _draw_series(drawing, chart, one) for one in shown}
    for place, (name, y) in enumerate(chart.thresholds.items(), start=1):
        handles[name] = axes.axhline(y, color=INK, linewidth=1.1, linestyle=_DASHES[place % 4], gid="threshold")
    handles |= _draw_marks(axes, chart.marks)
    points = [point for one in shown for point in one.points]
    below = [point for panel in chart.panels for one in panel.series for point in one.points]
    _scale_x(axes, chart, sorted({point.x for point in (*points, *below)}))
    _scale_y(axes, chart, max(point.y for point in points))
    for meets, mark in _SLO_MARKS.items():
        if marked := [(point.x, point.y) for point in points if point.meets_slo is meets]:
            axes.plot(*zip(*marked, strict=True), linestyle="none", color=INK, **mark)
            handles[mark["label"]] = legend_key(**mark | {"markersize": 8})
    top = axes.get_ylim()[1]
    drawing.tips += [(mark.x, top, mark.tip) for mark in chart.marks]
    for one in shown:
        for point in (point for point in one.points if (point.high or 0) > top):
            mark_cut(axes, point.x, top, "^", nth_colour(one.colour))
            handles[CUT] = legend_key(marker="^")
    add_legend(axes, {name: handle for name, handle in handles.items() if name})
    return drawing


def _stacked_axes(panels: int) -> list[Any]:
    """Make the main axes, and those of so many panels under them."""
    if not panels:
        return [new_figure(3.1).add_subplot()]
    figure = new_figure(2.3 + 1.05 * panels)
    return list(figure.subplots(1 + panels, sharex=True, height_ratios=[1.6, *[1] * panels]))


def _draw_panel(axes: Any, panel: Panel) -> None:
    for series in panel.series:
        xs, ys = [point.x for point in series.points], [point.y for point in series.points]
        style = (
            {"linewidth": 1.3} if series.style == "line" else {"linestyle": "none", "marker": "o", "markersize": 2.5}
        )
        axes.plot(xs, ys, color=nth_colour(series.colour), label=series.name, **style)
    top = max(point.y for series in panel.series for point in series.points) or 1
    has_names = any(series.name for series in panel.series)
    axes.set(ylabel=panel.y_label, ylim=(0, top * (1.55 if has_names else 1.15)))
    axes.yaxis.set_major_formatter(plain_number)
    if has_names:
        axes.legend(loc="upper left", ncols=2, fontsize=7.5, borderpad=0, frameon=False)


def _draw_marks(axes: Any, marks: list[Mark]) -> dict[str, Any]:
    """Draw a vertical line at each mark, and return a handle for each of their names."""
    names = dict.fromkeys(mark.name for mark in marks)
    dashes = {name: _DASHES[place % len(_DASHES)] for place, name in enumerate(names, start=1)}
    style = {"color": MUTED, "linewidth": 1, "zorder": 1, "gid": "mark"}
    return {mark.name: axes.axvline(mark.x, linestyle=dashes[mark.name], **style) for mark in marks}


def _draw_series(drawing: Drawing, chart: Chart, series: Series) -> Any:
    """Draw a series with its intervals and labels, and return its handle for the legend."""
    axes, colour = drawing.axes, nth_colour(series.colour)
    xs, ys = [point.x for point in series.points], [point.y for point in series.points]
    if series.style == "limit":
        return axes.plot(xs, ys, color=MUTED, linestyle=_DASHES[series.colour % len(_DASHES)], linewidth=1.2)[0]
    (handle,) = axes.plot(
        xs,
        ys,
        color=colour,
        linestyle=_DASHES[series.colour // len(COLOURS) % len(_DASHES)] if series.style == "line" else "none",
        marker=_MARKERS[series.colour % len(_MARKERS)],
        markersize=3 if len(xs) > 40 else 5,
        markerfacecolor=PAPER if series.style == "hollow dots" else colour,
    )
    if intervals := [(point.x, point.low, point.high) for point in series.points if point.low and point.high]:
        axes.vlines(*zip(*intervals, strict=True), color=colour, alpha=0.55, linewidth=2)
    for point in series.points:
        drawing.tips.append((point.x, point.y, point.tip or _coordinates(chart, series, point)))
        if point.label:
            text = wrapped(point.label, LINE // 2)
            label = axes.annotate(text, (point.x, point.y), (-6, 5), textcoords="offset points", ha="right", fontsize=8)
            drawing.labels.append(label)
    return handle


def _coordinates(chart: Chart, series: Series, point: Point) -> str:
    """Word a point that has no tip of its own."""

    def digits(value: float) -> str:
        return plain_number(float(f"{value:.4g}"))

    y = f"{chart.y_label}: {digits(point.y)}"
    if point.low and point.high:
        y += f" (95% interval {digits(point.low)} to {digits(point.high)})"
    x = chart.x_names[round(point.x)] if chart.x_names else f"{chart.x_label}: {digits(point.x)}"
    return "\n".join(filter(None, [series.name, point.label, y, x]))


def _scale_x(axes: Any, chart: Chart, xs: list[float]) -> None:
    if chart.x_names:
        places = range(0, len(chart.x_names), len(chart.x_names) // _MOST_TICKS + 1)
        axes.set_xticks(places, [printable(chart.x_names[place]) for place in places])
        axes.set_xlim(-0.3, len(chart.x_names) - 0.7)
        return
    if chart.x_scale == "linear":
        axes.set_xlim(0 if xs[0] > 0 else None, 1.06 * xs[-1] if xs[-1] > 0 else None)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=xs[-1] >= 4, steps=[1, 2, 5, 10]))
    else:
        log_scale(axes, "x")
        sizes = ticker.FixedLocator(xs[:: len(xs) // _MOST_TICKS + 1])
        axes.xaxis.set_major_locator(sizes if chart.x_scale == "sizes" else log_locator(*axes.get_xlim()))
    axes.xaxis.set_major_formatter(plain_number)


def _scale_y(axes: Any, chart: Chart, top: float) -> None:
    threshold = max(chart.thresholds.values(), default=0)
    if chart.y_scale == "log" or threshold > 10 * top:  # A line that far above the points would flatten them.
        log_scale(axes, "y")
        axes.margins(y=0.1)
        axes.yaxis.set_major_locator(log_locator(*axes.get_ylim()))
    elif chart.y_scale == "ratio":
        axes.axhline(1, color=MUTED, linewidth=0.8)
        axes.set_ylim(min(0.9, axes.get_ylim()[0]), max(1.1, axes.get_ylim()[1]))
    else:
        axes.set_ylim(0, max(1.1 * threshold, axis_end(top, axes.get_ylim()[1])))
    axes.yaxis.set_major_formatter(plain_number)
