"""Prepares a table's columns for HTML, so that a row keeps its name while its figures scroll on a phone."""

import re
from dataclasses import dataclass

from markupsafe import Markup

from tokenpace.report.document import Column, Table, printable
from tokenpace.report.numbers import NOTHING
from tokenpace.report.tables import DIMENSIONS

_KEY_TITLES = {"variant", "candidate", "metric", *DIMENSIONS.values()}


@dataclass(frozen=True)
class StyledColumn:
    title: str
    cells: list[str]
    css_class: str | None
    wraps: bool
    names_row: bool


def styled_columns(table: Table, for_phones: bool) -> list[StyledColumn]:
    """Give each column its classes in `page.css`.

    If several columns name a row, one more joins them. A phone shows it in their place.
    """
    is_corner_blank = bool(table.columns) and not table.columns[0].title
    keys = table.columns[:1] if is_corner_blank else [one for one in table.columns if one.title in _KEY_TITLES]
    if keys and keys == table.columns[:1]:
        return [_styled(keys[0], "label"), *(_styled(one, None) for one in table.columns[1:])]
    joined = [_styled(_joined(keys), "label joined")] if keys and for_phones else []
    return [*joined, *(_styled(one, "key" if one in keys else None) for one in table.columns)]


def breakable(text: str) -> Markup:
    """Escape a name, and let it wrap after its punctuation, so that it need not wrap within a word."""
    return Markup("<wbr>").join(re.split(r"(?<=[/=_])(?=\w)", printable(text)))


def _styled(column: Column, role: str | None) -> StyledColumn:
    classes = " ".join(filter(None, [role, "text" if column.is_text else None]))
    return StyledColumn(column.title.replace("\n", " "), column.cells, classes or None, column.is_text, bool(role))


def _joined(keys: list[Column]) -> Column:
    def part(column: Column, row: int) -> str:
        cell = column.cells[row]
        return "" if cell == NOTHING else cell if column.is_text else f"{column.title} {cell}"

    rows = range(len(keys[0].cells))
    return Column("", [", ".join(filter(None, (part(key, row) for key in keys))) for row in rows], is_text=True)
