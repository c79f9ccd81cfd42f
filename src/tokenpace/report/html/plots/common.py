"""What both kinds of chart share: their inks, their axes and their legends."""

import re
from dataclasses import dataclass, field
from typing import Any

from matplotlib import ticker
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from tokenpace.report.document import printable

_WIDTH = 4.6  # inches, at which the text can be read on a phone
_DPI = 72  # so that matplotlib's pixels are the SVG's units
LINE = 48  # characters of small text that fit across a chart, if they are wide ones
INK, MUTED, GRID, PAPER = "#1a1a1a", "#666666", "#e4e4e4", "#ffffff"
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", INK)  # Okabe and Ito's
CUT = "interval runs off the chart"


@dataclass
class Drawing:
    """A chart's axes, and what can be settled only once they are laid out."""

    axes: Any
    tips: list[tuple[float, float, str]] = field(default_factory=list)  # x and y in the data's units, and the text
    labels: list[Any] = field(default_factory=list)  # those beside points


def new_figure(height: float) -> Any:
    figure = Figure((_WIDTH, height), _DPI, layout="constrained")
    FigureCanvasSVG(figure)
    return figure


def nth_colour(place: int) -> str:
    return COLOURS[place % len(COLOURS)]


def wrapped(text: str, width: int) -> str:
    """Wrap text to about three lines, at spaces or else after punctuation.

    A longer text loses its middle, as names tend to differ at their ends.
    """
    text = printable(text)
    if len(text) > 3 * width:
        text = f"{text[:width]}…{text[-2 * width + 9 :]}"
    a_line = rf".{{1,{width}}}(?= |$)|.{{1,{width - 1}}}[-/=_,]|.{{1,{width}}}"
    return "\n".join(line.strip() for line in re.findall(a_line, text))


def plain_number(value: float, _: Any = None) -> str:
    return f"{value / 1e6:g}M" if value >= 1e6 else f"{value:,.6g}"


def log_scale(axes: Any, which: str) -> None:
    """Make an axis logarithmic, and say so in its label."""
    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    axis.set_label_text(f"{axis.get_label_text()} (log scale)".strip())
    axis.set_minor_locator(ticker.NullLocator())


def log_locator(low: float, high: float) -> ticker.Locator:
    if high <= 4 * low:
        return ticker.MaxNLocator(5, steps=[1, 2, 5, 10])
    return ticker.LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,))


def axis_end(largest: float, interval_end: float) -> float:
    """Choose where an axis from 0 ends. An interval from two trials may be cut, as it would flatten all the rest."""
    return max(1.12 * largest, min(1.5 * largest, interval_end))


def mark_cut(axes: Any, x: float, y: float, marker: str, colour: str) -> None:
    axes.plot(x, y, marker=marker, markersize=6, color=colour, clip_on=False, gid="cut", scalex=False, scaley=False)


def add_legend(axes: Any, entries: dict[str, Any]) -> None:
    """Put a legend under the axes, and make the chart taller by as much."""
    if not entries:
        return
    labels = [wrapped(name, LINE) for name in entries]
    columns = 2 if all(len(label) <= LINE // 2 for label in labels) else 1
    lines = sum(label.count("\n") + 1 for label in labels) / columns
    axes.figure.set_figheight(axes.figure.get_figheight() + 0.19 * lines)
    axes.figure.legend(entries.values(), labels, loc="outside lower center", ncols=columns)


def legend_key(**style: Any) -> Line2D:
    """Make a legend's entry for a kind of mark."""
    return Line2D([], [], linestyle="none", color=INK, **style | {"gid": None})
