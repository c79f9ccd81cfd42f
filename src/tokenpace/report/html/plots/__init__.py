"""Draws charts as SVG. Colour never stands alone: each series has a marker of its own, for print too.

A chart is drawn in light colours, as it is saved. `page.css` swaps the inks of `common.py` for the dark theme.
"""

import re
import warnings
from html import escape
from io import StringIO
from typing import Any

import matplotlib

from tokenpace.report.document import printable
from tokenpace.report.html.plots import bars, lines
from tokenpace.report.html.plots.common import GRID, INK, MUTED, Drawing, wrapped
from tokenpace.report.html.shapes import Bars, Chart

_STYLE = {
    "font.size": 9.5,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "svg.fonttype": "none",
    "text.parse_math": False,  # A name may hold dollar signs.
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), INK),
    **dict.fromkeys(("axes.edgecolor", "xtick.color", "ytick.color"), MUTED),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": GRID,
    "hatch.linewidth": 0.5,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
}


def svg(chart: Chart | Bars) -> str:
    """Draw a chart as an `<svg>` element. Each point has a `.spot` over it, whose title gives its exact figures."""
    style: Any = matplotlib.rcParamsDefault | _STYLE | {"svg.hashsalt": chart.title + chart.caption}
    style.pop("backend")
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The reader's own fonts draw the text.
        drawing = bars.draw(chart) if isinstance(chart, Bars) else lines.draw(chart)
        figure = drawing.axes.figure
        figure.suptitle(wrapped(chart.title, 46), x=0.02, ha="left", fontsize=10.5, fontweight="bold")
        figure.get_layout_engine().execute(figure)
        figure.set_layout_engine("none")
        _thin_x_ticks(figure.axes[-1], keep=1 if isinstance(chart, Bars) and chart.are_speedups else None)
        _hide_overlaps(drawing.labels)
        output = StringIO()
        figure.canvas.print_svg(output, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    text = output.getvalue()
    return f"{_tidied(text[text.index('<svg') : text.rindex('</svg>')])}{_spots(drawing)}</svg>"


def left_out(chart: Chart | Bars) -> int:
    """Count the series or bars that a chart has no room for."""
    return max(
        0, len(chart.bars) - bars.MOST_BARS if isinstance(chart, Bars) else len(chart.series) - lines.MOST_SERIES
    )


def _tidied(markup: str) -> str:
    """Shorten matplotlib's SVG. Its groups' ids would repeat in a page, so ours become classes and its own go."""
    markup = re.sub(r'<g id="[\w.]+_\d+"', "<g", markup).replace('<g id="', '<g class="')
    markup = re.sub(r"<(?:path|use|rect) [^>]*>", lambda tag: re.sub(r"(\.\d\d)\d+", r"\1", tag[0]), markup)
    return re.sub(r" *\n *", "\n", markup)


def _spots(drawing: Drawing) -> str:
    """Write an invisible circle over each point, for the pointer and the keyboard to land on."""
    circles = []
    for x, y, tip in drawing.tips:
        left, bottom = drawing.axes.transData.transform((x, y))
        top = drawing.axes.figure.bbox.height - bottom
        title = escape("\n".join(map(printable, tip.split("\n"))))
        circles.append(f'<circle class="spot" cx="{left:.1f}" cy="{top:.1f}" r="8"><title>{title}</title></circle>')
    return f'<g class="spots" fill="none" pointer-events="all">{"".join(circles)}</g>'


def _thin_x_ticks(axes: Any, keep: float | None) -> None:
    """Blank each label on the x axis that would touch another. The one at `keep` always stays."""
    low, high = axes.get_xlim()
    ticks = [(x, label) for x, label in zip(axes.get_xticks(), axes.get_xticklabels(), strict=True) if low <= x <= high]
    _hide_overlaps([label for x, label in sorted(ticks, key=lambda tick: tick[0] != keep)], gap=3)


def _hide_overlaps(texts: list[Any], gap: float = 0) -> None:
    """Hide each text that would overlap an earlier one."""
    taken: list[Any] = []
    for text in texts:
        box = text.get_window_extent().padded(gap)
        if box.count_overlaps(taken):
            text.set_visible(False)
        else:
            taken.append(box)
