"""Charts as SVG. Colour never stands alone: each series has a marker of its own, for print too."""

import warnings
from io import StringIO
from textwrap import fill
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.figure import Figure

from tokenpace.report.document import printable
from tokenpace.report.html.charts import Chart, Forest, Series

MOST_SERIES = 14
MOST_FOREST_LINES = 40
_WIDTH = 4.6  # inches, at which the text can be read on a phone
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")  # Okabe and Ito's
_MARKERS = "os^DvP*X"
_DASHES = ("-", "--", ":", "-.")
_VERDICTS = {
    "faster": (_COLOURS[0], ">"),
    "slower": (_COLOURS[1], "<"),
    "same": ("#000000", "s"),
    "unclear": ("#767676", "o"),
}
_STYLE = {
    "font.size": 9.5,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "svg.fonttype": "none",
    "text.parse_math": False,  # a name may hold dollar signs
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "legend.fontsize": 8.5,
}


def svg(chart: Chart | Forest) -> str:
    style: Any = matplotlib.rcParamsDefault | _STYLE | {"svg.hashsalt": chart.title + chart.caption}
    style.pop("backend")
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the reader's own fonts draw the text
        figure = _forest(chart) if isinstance(chart, Forest) else _plot(chart)
        figure.suptitle(_wrapped(chart.title, 48), x=0.02, ha="left", fontsize=10.5, fontweight="bold")
        output = StringIO()
        figure.savefig(output, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    text = output.getvalue()
    return text[text.index("<svg") :]


def left_out(chart: Chart | Forest) -> int:
    return max(
        0, len(chart.lines) - MOST_FOREST_LINES if isinstance(chart, Forest) else len(chart.series) - MOST_SERIES
    )


def _wrapped(text: str, width: int) -> str:
    text = printable(text)
    return fill(text if len(text) <= 3 * width else f"{text[:width]}…{text[-2 * width + 9 :]}", width)


def _plain(value: float, _: Any = None) -> str:
    return f"{value / 1e6:g}M" if value >= 1e6 else f"{value:,.6g}"


def _log_ticks(axis: Any, low: float, high: float) -> None:
    decade = (1, 2, 5) if high < 300 * low else (1,)
    axis.set_major_locator(ticker.LogLocator(subs=decade) if high > 4 * low else ticker.MaxNLocator(5))
    axis.set_minor_locator(ticker.NullLocator())


def _plot(chart: Chart) -> Figure:
    shown = sorted(chart.series, key=lambda one: one.style != "limit")[:MOST_SERIES]
    labels = [_wrapped(one.name, 52) for one in shown if one.name]
    columns = 2 if all(len(label) <= 26 for label in labels) else 1
    legend_lines = sum(label.count("\n") + 1 for label in labels) / columns
    figure = Figure((_WIDTH, 3.1 + 0.19 * legend_lines), layout="constrained")
    axes = figure.add_subplot(xlabel=chart.x_label, ylabel=chart.y_label)
    handles = [_draw(axes, one) for one in shown]
    _scale(axes, chart, shown)
    if labels:
        named = [handle for handle, one in zip(handles, shown, strict=True) if one.name]
        figure.legend(named, labels, loc="outside lower center", ncols=columns)
    return figure


def _draw(axes: Any, series: Series) -> Any:
    xs, ys = [point.x for point in series.points], [point.y for point in series.points]
    if series.style == "limit":
        return axes.plot(xs, ys, color="#444444", linestyle=_DASHES[series.colour % len(_DASHES)], linewidth=1.2)[0]
    colour = _COLOURS[series.colour % len(_COLOURS)]
    (handle,) = axes.plot(
        xs,
        ys,
        color=colour,
        linestyle=_DASHES[series.colour // len(_COLOURS) % len(_DASHES)] if series.style == "line" else "none",
        marker=_MARKERS[series.colour % len(_MARKERS)],
        markersize=3 if len(xs) > 40 else 5,
        markerfacecolor="white" if series.style == "hollow dots" else colour,
    )
    if sure := [(point.x, point.low, point.high) for point in series.points if point.low]:
        axes.vlines(*zip(*sure, strict=True), color=colour, alpha=0.55, linewidth=2)
    for point in (point for point in series.points if point.label):
        axes.annotate(point.label, (point.x, point.y), (-4, 4), textcoords="offset points", ha="right", fontsize=8)
    return handle


def _scale(axes: Any, chart: Chart, shown: list[Series]) -> None:
    points = [point for one in shown for point in one.points]
    xs, top = sorted({point.x for point in points}), max(point.y for point in points)
    if chart.x_scale != "linear":
        axes.set_xscale("log")
        _log_ticks(axes.xaxis, *axes.get_xlim())
    if chart.x_scale == "sizes":
        axes.set_xticks(xs[:: len(xs) // 9 + 1])
    if chart.y_scale == "log":
        axes.set_yscale("log")
        _log_ticks(axes.yaxis, *axes.get_ylim())
    elif chart.y_scale == "ratio":
        axes.axhline(1, color="#444444", linewidth=0.8)
        axes.set_ylim(min(0.9, axes.get_ylim()[0]), max(1.1, axes.get_ylim()[1]))
    else:  # an interval from two trials may run off the top, where it would flatten all the rest
        axes.set_ylim(0, max(1.12 * top, min(1.5 * top, axes.get_ylim()[1])))
    if chart.x_scale == "linear" and not chart.x_names:
        axes.set_xlim(left=0 if xs[0] > 0 else None)
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=xs[-1] >= 4, steps=[1, 2, 5, 10]))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(_plain)
    if chart.x_names:
        axes.set_xticks(range(len(chart.x_names)), chart.x_names)
        axes.set_xlim(-0.3, len(chart.x_names) - 0.7)


def _forest(chart: Forest) -> Figure:
    lines = chart.lines[:MOST_FOREST_LINES]
    names = [_wrapped(name, 22) for name, _ in lines]
    height = 0.16 * (1.8 + max(name.count("\n") for name in names))
    figure = Figure((_WIDTH, 1.1 + height * len(lines)), layout="constrained")
    axes = figure.add_subplot(xlabel="speedup", xscale="log")
    axes.axvline(1, color="#444444", linewidth=0.8)
    values = [one["speedup"]["value"] or 1 for _, one in lines]
    for place, ((_, one), value) in enumerate(zip(lines, values, strict=True)):
        colour, marker = _VERDICTS[one["verdict"]]
        axes.plot([one["speedup"]["low"] or value, one["speedup"]["high"] or value], [place] * 2, color=colour)
        axes.plot(value, place, color=colour, marker=marker, markerfacecolor="white" if marker == "o" else colour)
    low, high = axes.get_xlim()
    axes.set_xlim(max(min(low, 0.95), min(1, *values) / 3), min(max(high, 1.05), max(1, *values) * 3))
    _log_ticks(axes.xaxis, *axes.get_xlim())
    if axes.get_xlim()[1] <= 4 * axes.get_xlim()[0]:
        axes.xaxis.set_major_locator(ticker.MaxNLocator(3))
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}x")
    axes.set_yticks(range(len(lines)), names, fontsize=8.5)
    axes.set_ylim(len(lines) - 0.5, -0.5)
    verdicts = axes.secondary_yaxis("right")
    texts = [f"{value:.2f}x: {one['verdict']}" for value, (_, one) in zip(values, lines, strict=True)]
    verdicts.set_yticks(range(len(lines)), texts, fontsize=8.5)
    verdicts.spines["right"].set_visible(False)
    verdicts.tick_params(length=0)
    return figure
