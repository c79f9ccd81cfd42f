"""What a report opens with: the answer in a sentence or two, and one ranked table."""

from tokenpace.commands import COMMANDS
from tokenpace.report import quality, tables
from tokenpace.report.answers import capacity, change, cost, load, real_work, speculation, speed, winner
from tokenpace.report.document import Paragraph, Section, Table
from tokenpace.report.hooks import report_hooks
from tokenpace.report.short_names import with_short_names
from tokenpace.report.tables import ranked
from tokenpace.summary.capacity import unmeasured_rows
from tokenpace.summary.schema import Figures, not_comparable


def answer(figures: Figures) -> Section:
    """The answer as a title, and then what it costs or what would settle it."""
    figures = with_short_names(figures)
    rows = figures["rows"]
    failed = len(unmeasured_rows(figures))
    if failed == len(rows):
        return [Paragraph("Nothing was measured." if not rows else "No result: every row failed.", "bad")]
    failures = [Paragraph(f"{failed:,} of {len(rows):,} rows failed.", "bad")] if failed else []
    levels, refusals, speeds = capacity.service_levels(figures), real_work.refusals(figures), _speeds(figures)
    if not (levels or refusals):  # Those state the real work themselves.
        speeds = real_work.with_real_work(speeds, figures)
    speeds = quality.with_reading([*refusals, *speeds], figures)
    return [*levels, *speeds, *speculation.answer(figures), *cost.answer(figures), *failures]


def _speeds(figures: Figures) -> Section:
    if own := report_hooks(figures).answer(figures):
        return own
    if ranked.is_before_and_after(figures):
        return change.answer(figures)
    if any(len(ranking["order"]) > 1 for ranking in figures["rankings"]):
        return winner.answer(figures)
    if not_comparable(figures):  # To name the highest speed would be to rank them after all.
        return []
    return load.answer(figures) if COMMANDS[figures["command"]].measures_a_server else speed.answer(figures)


def ranked_table(figures: Figures) -> Table:
    """The one table: each case's variants from the fastest down or, with nothing to rank, the rows as they are."""
    figures = with_short_names(figures)
    return ranked.table(figures) if figures["rankings"] else tables.main_table(figures)
