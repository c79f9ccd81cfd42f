"""Read CSV and TSV as spreadsheets save them: with any separator, and perhaps a title above the header."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tokenpace.errors import InputError
from tokenpace.prompts.columns import FALLBACK_PROMPT_NAMES, PROMPT_NAMES, plain_name, refusal_of_trace
from tokenpace.prompts.lines import HEADER_WITHIN, MAX_ROW_BYTES, SEPARATORS, TOO_LARGE, lines, problem

# Text never holds this character, so as a separator it reads a file of one column, whose commas belong to the prompts.
_NO_SEPARATOR = "\x1f"


def _records(path: Path, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each record's cells with the line on which it starts."""
    csv.field_size_limit(MAX_ROW_BYTES)
    reader = csv.reader((line for _, line in lines(path)), delimiter=separator, skipinitialspace=True, strict=True)
    start = 1
    try:
        for cells in reader:
            if sum(len(cell.encode()) for cell in cells) > MAX_ROW_BYTES:
                raise problem(path, start, TOO_LARGE)
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        cause = TOO_LARGE if "field limit" in str(error) else "a quotation mark is unclosed or out of place"
        raise problem(path, start, cause) from None


def _width(cells: list[str]) -> int:
    """Count the cells that are not blank."""
    return sum(bool(cell.strip()) for cell in cells)


class Header(NamedTuple):
    """A line that may be the header, as one separator splits it."""

    line: int
    separator: str
    cells: list[str]


def possible_headers(path: Path) -> list[Header]:
    """Split the file's first rows by each separator in turn, and return those that are not blank in line order."""
    found = []
    for separator in (_NO_SEPARATOR, *SEPARATORS):
        with suppress(InputError):  # The separator is wrong, or the row is bad but may never be wanted.
            for line, cells in islice(_records(path, separator), HEADER_WITHIN):
                if _width(cells):
                    found.append(Header(line, separator, cells))
    return sorted(found, key=lambda candidate: candidate.line)


def _find_header(path: Path, column: str | None) -> Header:
    """Find the first line that names a prompt column."""
    wanted = {plain_name(column)} if column else {*PROMPT_NAMES, *FALLBACK_PROMPT_NAMES}
    candidates = possible_headers(path)
    headers = [one for one in candidates if wanted & set(map(plain_name, one.cells))]
    if not headers:
        raise _no_header(path, column, candidates)
    first = headers[0]
    if _width(first.cells) > 1:
        return first
    # A lone cell such as "Prompts" is a title if the next line is a wider header.
    following = min((one.line for one in candidates if one.line > first.line), default=0)
    return next((one for one in headers if one.line == following and _width(one.cells) > 1), first)


def _no_header(path: Path, column: str | None, candidates: list[Header]) -> InputError:
    """Explain why no line names a prompt column."""
    next(lines(path), None)  # This raises if the cause is the encoding.
    for candidate in candidates:
        if cause := refusal_of_trace(candidate.cells, column):
            return problem(path, candidate.line, cause)
    names = max((one.cells for one in candidates if one.line == candidates[0].line), key=_width, default=[])
    columns = ", ".join(repr(name[:40]) for name in names[:30])
    missing = f"there is no column {column!r}" if column else "cannot tell which column holds the prompt"
    return InputError(f"{path}: {missing}. It needs a header row; pass --column with one of: {columns or 'none'}")


def rows_under(path: Path, header: Header) -> Iterator[tuple[int, list[str]]]:
    """Yield the line and the cells of each row under a header. A blank row has no cells."""
    for line, cells in _records(path, header.separator):
        if line > header.line:
            is_blank = not "".join(cells).strip() or cells == header.cells  # Joined exports repeat their header.
            yield line, [] if is_blank else cells


def delimited_rows(path: Path, column: str | None) -> Iterator[tuple[int, dict[str, str] | None]]:
    """Yield each row's line and its cells by column name, or None in place of a blank row's cells."""
    header = _find_header(path, column)
    names = [name.strip() for name in header.cells if name.strip()]
    if len(set(names)) < len(names):
        raise problem(path, header.line, f"two columns have the same name, among {', '.join(names)}")
    keys = [name.strip() or f"column {number}" for number, name in enumerate(header.cells, start=1)]
    for line, cells in rows_under(path, header):
        if _width(cells[len(keys) :]):
            raise problem(path, line, f"{len(cells)} cells under a header of {len(keys)}: put the prompt in quotes")
        padded = cells + [""] * (len(keys) - len(cells))
        yield line, {key: cell.strip() for key, cell in zip(keys, padded, strict=False)} if cells else None
