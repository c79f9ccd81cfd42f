"""What a report opens with: the answer in a sentence or two, and one ranked table."""

from tokenpace.report import tables
from tokenpace.report.document import Paragraph, Section, Table
from tokenpace.summary.schema import Figures


def answer(figures: Figures) -> Section:
    return [Paragraph(finding["text"], "title") for finding in figures["findings"]]


def ranked_table(figures: Figures) -> Table:
    return tables.main_table(figures)
