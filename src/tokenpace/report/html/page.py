"""Lays out the report: the answer and its table, the charts that bear on it, and the rest folded below."""

from collections.abc import Mapping

from tokenpace.plan.command import commands
from tokenpace.records import Run
from tokenpace.report import layout
from tokenpace.report.answer import answer, ranked_table
from tokenpace.report.document import Section
from tokenpace.report.heading import heading
from tokenpace.report.html import origin
from tokenpace.report.html.charts import charts
from tokenpace.report.html.definitions import definitions
from tokenpace.report.html.details import details
from tokenpace.report.html.frame import drawn, render_page, templates
from tokenpace.summary.schema import Figures


def fragment(figures: Figures) -> str:
    """Return the report without charts or scripts, for a notebook."""
    opening = [heading(figures), *_opening(figures)]
    return templates.get_template("notebook.html").render(opening=opening, details=_details(figures))


def render(figures: Figures, runs: Mapping[str, Run], _: object = None) -> str:
    """Return the report as a whole page."""
    opening, rest = _opening(figures), _details(figures)
    leading, others = charts(figures, details(runs))
    pictures = drawn([*leading, *others], origin.chart_notes(figures, runs), origin.file_stem(figures, runs))
    repeats = [line for run in runs.values() for line in commands(run.experiment, run.budget, run.loaded)]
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
        commands=list(dict.fromkeys(repeats)),
    )


def _opening(figures: Figures) -> list[Section]:
    table: Section = [ranked_table(figures)] if figures["rows"] else []
    return [layout.gate(figures), answer(figures), table, layout.row_notes(figures), layout.warnings(figures)]


def _details(figures: Figures) -> list[Section]:
    return [*layout.measurements(figures), layout.speedups(figures)]
