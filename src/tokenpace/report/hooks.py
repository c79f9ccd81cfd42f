"""The places in a report that a feature may fill."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tokenpace.commands import feature_hooks
from tokenpace.report.document import Section
from tokenpace.report.html.shapes import Bars, Chart
from tokenpace.summary.schema import Figures, Row


@dataclass(frozen=True)
class ReportHooks:
    """A feature's parts of a report. A hook that gives nothing leaves its place to the core.

    A comparison of results files keeps their command but may lack the feature's figures, so each hook allows for that.
    """

    # Given --details, the sections in place of the heading, the answer and the tables.
    body: Callable[[Figures, bool], list[Section]] = lambda *_: []
    answer: Callable[[Figures], Section] = lambda _: []  # in place of the sentences about speed
    tables: Callable[[Figures], list[Section]] = lambda _: []  # in place of the one table
    details: Callable[[Figures], list[Section]] = lambda _: []  # added by --details
    charts: Callable[[Figures], Sequence[Chart | Bars] | None] = lambda _: None  # shown first; the core's are folded
    columns: Callable[[Figures, Row], dict[str, float]] = lambda *_: {}  # added to a flat row
    warnings: Mapping[str, str] = field(default_factory=dict)  # the text of each kind


def report_hooks(figures: Figures) -> ReportHooks:
    """Return the hooks of the command that these figures are from."""
    return feature_hooks(figures["command"], "report", ReportHooks())
