"""Draws `Bars`: speeds, stacked times or speedups, one under another."""

from typing import Any

from matplotlib import ticker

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
from tokenpace.report.html.shapes import Bar, Bars

MOST_BARS = 40
_HATCHES = ("", "////", "||||", "\\\\\\\\", "xxxx", "----", "")  # They tell a stacked bar's colours apart in print.
_VERDICT_COLOURS = {"faster": COLOURS[0], "slower": COLOURS[1], "same": INK, "unclear": MUTED}


def draw(chart: Bars) -> Drawing:
    """Draw each bar under a line with its name and its figure, which leaves the bars the chart's whole width."""
    bars = chart.bars[:MOST_BARS]
    names = [wrapped(bar.name, max(16, LINE + 4 - len(bar.text))) for bar in bars]
    # The y axis counts lines of text, downwards.
    heights = [name.count("\n") + 2.6 for name in names]
    x_label = wrapped(chart.x_label, LINE - 12)
    axes = new_figure(0.85 + 0.16 * (sum(heights) + x_label.count("\n"))).add_subplot()
    drawing = Drawing(axes)
    axes.set(xlabel=x_label, ylim=(sum(heights), 0), yticks=[])
    axes.spines["left"].set_visible(False)
    if chart.are_speedups:
        _scale_speedups(axes, bars)
    else:
        largest = max(bar.figure["value"] or 0 for bar in bars)
        axes.set_xlim(0, axis_end(largest, 1.02 * max(bar.figure["high"] or 0 for bar in bars)))
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(plain_number)
    lettering = {"va": "bottom", "fontsize": 8.5, "transform": axes.get_yaxis_transform()}
    lettering["bbox"] = {"facecolor": PAPER, "edgecolor": "none", "pad": 1}
    is_cut, bottom = False, 0.0
    stacked: dict[str, Any] = {}
    for bar, name, height in zip(bars, names, heights, strict=True):
        bottom += height
        axes.text(0, bottom - 1.35, name, **lettering)
        axes.text(1, bottom - 1.35, bar.text, ha="right", **lettering)
        if bar.segments:
            stacked |= _draw_stack(drawing, bar, bottom - 0.7)
        else:
            is_cut |= _draw_bar(drawing, bar, bottom - 0.75)
    add_legend(axes, {CUT: legend_key(marker=">")} if is_cut else stacked)
    return drawing


def _draw_stack(drawing: Drawing, bar: Bar, y: float) -> dict[str, Any]:
    """Draw a bar's segments end to end, and return their handles for the legend."""
    handles, left = {}, 0.0
    for segment in bar.segments:
        style = {"color": nth_colour(segment.colour), "hatch": _HATCHES[segment.colour % len(_HATCHES)]}
        handles[segment.name] = drawing.axes.barh(y, segment.length, 1.2, left, edgecolor=PAPER, linewidth=0, **style)
        drawing.tips.append((left + segment.length / 2, y, segment.tip))
        left += segment.length
    return handles


def _scale_speedups(axes: Any, bars: list[Bar]) -> None:
    """Set a log axis that holds 1x and every speedup, and their intervals up to three times beyond."""
    values = [1, *(bar.figure["value"] or 1 for bar in bars)]
    low = max(min(0.97, *values, *(bar.figure["low"] or 1 for bar in bars)), min(values) / 3)
    high = min(max(1.03, *values, *(bar.figure["high"] or 1 for bar in bars)), max(values) * 3)
    margin = (high / low) ** 0.05
    low, high = low / margin, high * margin
    log_scale(axes, "x")
    axes.set_xlim(low, high)
    ticks = {1.0, *(round(float(x), 9) for x in log_locator(low, high).tick_values(low, high))}
    axes.set_xticks(sorted(x for x in ticks if low <= x <= high))
    axes.xaxis.set_major_formatter(lambda value, _: f"{plain_number(value)}x")
    axes.axvline(1, color=MUTED, linewidth=1)


def _draw_bar(drawing: Drawing, bar: Bar, y: float) -> bool:
    """Draw a speed as a bar or a speedup as a dot, with its interval. Return whether an edge cuts the interval."""
    axes, (left, right) = drawing.axes, drawing.axes.get_xlim()
    value = bar.figure["value"] or 1
    low, high = bar.figure["low"] or value, bar.figure["high"] or value
    if bar.verdict:
        colour = _VERDICT_COLOURS[bar.verdict]
        face = PAPER if bar.verdict == "unclear" else colour
        axes.plot(value, y, color=colour, marker="o", markerfacecolor=face, zorder=3)
    else:
        colour = INK
        axes.barh(y, value, height=0.9, color=nth_colour(bar.colour))
    if low < high:
        axes.plot([low, high], [y, y], color=colour, linewidth=1.3, marker="|", markersize=6)
    if low < left:
        mark_cut(axes, left, y, "<", colour)
    if high > right:
        mark_cut(axes, right, y, ">", colour)
    drawing.tips.append((value, y, bar.tip))
    return bool(low < left or high > right)
