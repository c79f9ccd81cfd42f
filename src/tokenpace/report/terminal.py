"""A report for a terminal, or as plain text."""

from io import StringIO

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from tokenpace.report.document import Paragraph, Section, Table, printable

WIDTH = 100
_STYLES = {"plain": "", "title": "bold", "quiet": "dim", "warning": "yellow", "bad": "red", "good": "green"}
_VERDICT_STYLES = {"faster": "green", "slower": "red"}
_LEAST_TEXT_WIDTH = 10


def render(sections: list[Section], colour: bool = False, width: int = WIDTH) -> str:
    output = StringIO()
    console = Console(file=output, force_terminal=colour, force_jupyter=False, width=WIDTH, height=25)
    for section in sections:
        for block in section:
            if isinstance(block, Paragraph):
                console.width = min(width, WIDTH)
                console.print(Text(printable(block.text), _STYLES[block.tone]))
            else:
                table = _fitted(block, width)
                console.width = max(width, _width(table, _LEAST_TEXT_WIDTH))  # a cut number would be a wrong number
                console.print(_table(table))
        console.print()
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines()).rstrip() + "\n"


def _fitted(table: Table, width: int) -> Table:
    """Drop spare columns, from the right, while they would make names wrap."""
    columns = list(table.columns)
    for spare in reversed([one for one in columns if one.is_spare]):
        if _width(Table(columns), width) > width:
            columns.remove(spare)
    return Table(columns)


def _width(table: Table, text_width: int) -> int:
    """A table's width, if its text wraps at `text_width`."""

    def widest(texts: list[str], is_text: bool) -> int:
        return min(max(map(len, texts)), text_width) if is_text else max(map(len, texts))

    return sum(widest([*one.title.split("\n"), *one.cells], one.is_text) + 2 for one in table.columns) - 2


def _table(table: Table) -> RichTable:
    has_titles = any(one.title for one in table.columns)
    drawn = RichTable(
        box=box.SIMPLE_HEAD, show_header=has_titles, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for one in table.columns:
        drawn.add_column(
            Text(one.title), justify="left" if one.is_text else "right", no_wrap=not one.is_text, overflow="fold"
        )
    for row in table.rows():
        drawn.add_row(*(Text(printable(cell), _VERDICT_STYLES.get(cell, "")) for cell in row))
    return drawn
