"""Lays out the report: the answer and its table, the charts that bear on it, and the rest folded below."""

from collections.abc import Mapping

from tokenpace.records import Run
from tokenpace.report import layout, quality
from tokenpace.report.document import Section
from tokenpace.report.heading import heading
from tokenpace.report.hooks import report_hooks
from tokenpace.report.html import origin
from tokenpace.report.html.charts import charts
from tokenpace.report.html.charts.over_time import longest_trials
from tokenpace.report.html.charts.trials import details
from tokenpace.report.html.definitions import definitions
from tokenpace.report.html.frame import drawn, render_fragment, render_page
from tokenpace.report.short_names import with_short_names
from tokenpace.summary.names import short_names
from tokenpace.summary.schema import Figures


def fragment(figures: Figures) -> str:
    """Return the report without charts or scripts, for a notebook."""
    figures = with_short_names(figures)
    opening = layout.layout(figures, gate_first=True)
    return render_fragment(opening, _details(figures, opening))


def render(figures: Figures, runs: Mapping[str, Run], commands: list[str]) -> str:
    """Return the report as a whole page, which ends with the commands that repeat its runs."""
    names = short_names(figures["variants"])
    trials, longest = details(runs, names), longest_trials(runs, names)
    figures = with_short_names(figures)
    opening = layout.layout(figures, gate_first=True)[1:]  # The page has a fuller heading than the terminal's.
    rest = _details(figures, opening)
    leading, others = charts(figures, trials, longest)
    if (own := report_hooks(figures).charts(figures)) is not None:
        leading, others = list(own), [*leading, *others]
    pictures = drawn([*leading, *others], origin.chart_notes(figures, runs), origin.file_stem(figures, runs))
    title, *subtitles = heading(figures)
    return render_page(
        "page.html",
        origin.title(figures, runs),
        heading=title,
        subtitles=subtitles,
        opening=opening,
        charts=pictures[: len(leading)],
        more_charts=pictures[len(leading) :],
        details=rest,
        environment=[origin.machines_table(runs), origin.software_table(figures)],
        definitions=definitions([*opening, *rest], [*leading, *others]),
        commands=commands,
    )


def _details(figures: Figures, opening: list[Section]) -> list[Section]:
    """Return the tables that `--details` adds, less any that the page opens with."""
    compiling: Section = [note for note in layout.row_notes(figures) if all(note not in shown for shown in opening)]
    compared = [layout.speedups(figures), quality.details(figures), layout.verdicts(figures)]
    sections = [*layout.measurements(figures), *compared, compiling]
    return [section for section in sections if section and section not in opening]
