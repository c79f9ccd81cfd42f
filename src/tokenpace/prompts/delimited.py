"""CSV and TSV as spreadsheets save them: any separator, and perhaps a title above the header."""

import csv
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from tokenpace.errors import InputError
from tokenpace.prompts.columns import FALLBACK_PROMPT_NAMES, PROMPT_NAMES, plain_name
from tokenpace.prompts.lines import MAX_ROW_BYTES, TOO_LARGE, lines, problem
from tokenpace.prompts.traces import trace_problem

# A file of one column has no separator, and its commas are the prompts' own.
_SEPARATORS = ("\x1f", ",", ";", "\t", "|")
_HEADER_WITHIN = 20


def _records(path: Path, separator: str) -> Iterator[tuple[int, list[str]]]:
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
    return sum(bool(cell.strip()) for cell in cells)


def _naming(seen: list[tuple[int, str, list[str]]], names: Collection[str]) -> list[tuple[int, str, list[str]]]:
    return sorted((one for one in seen if any(plain_name(cell) in names for cell in one[2])), key=lambda one: one[0])


def _find_header(path: Path, column: str | None) -> tuple[str, int]:
    """The separator and the header's line: the first line that names a prompt column."""
    seen: list[tuple[int, str, list[str]]] = []
    for separator in _SEPARATORS:
        with suppress(InputError):  # the wrong separator, or a bad row that may never be wanted
            for line, cells in islice(_records(path, separator), _HEADER_WITHIN):
                seen += [(line, separator, cells)] if _width(cells) else []
    if column:
        headers = _naming(seen, [plain_name(column)])
    else:
        headers = _naming(seen, PROMPT_NAMES) or _naming(seen, FALLBACK_PROMPT_NAMES)
    if not headers:
        next(lines(path), None)  # raises if the cause is the encoding
        for line, _, cells in seen:
            if cause := trace_problem(cells, column):
                raise problem(path, line, cause)
        top = min((line for line, _, _ in seen), default=0)
        names = max((cells for line, _, cells in seen if line == top), key=_width, default=[])
        columns = ", ".join(repr(name[:40]) for name in names[:30])
        missing = f"there is no column {column!r}" if column else "cannot tell which column holds the prompt"
        raise InputError(f"{path}: {missing}. It needs a header row; pass --column with one of: {columns or 'none'}")
    line, separator, cells = headers[0]
    following = min((later for later, _, _ in seen if later > line), default=0)
    for later, other, names in headers:
        if _width(cells) == 1 and later == following and _width(names) > 1:  # the first was a title: "Prompts"
            return other, later
    return separator, line


def delimited_rows(path: Path, column: str | None) -> Iterator[tuple[int, dict[str, str] | None]]:
    separator, header_line = _find_header(path, column)
    records = (record for record in _records(path, separator) if record[0] >= header_line)
    header = next(records)[1]
    names = [name.strip() for name in header if name.strip()]
    if len(set(names)) < len(names):
        raise problem(path, header_line, f"two columns have the same name, among {', '.join(names)}")
    keys = [name.strip() or f"column {number}" for number, name in enumerate(header, start=1)]
    for line, cells in records:
        if _width(cells[len(header) :]):
            raise problem(path, line, f"{len(cells)} cells under a header of {len(header)}: put the prompt in quotes")
        if not _width(cells) or cells == header:  # exports that were joined repeat their header
            yield line, None
        else:
            cells += [""] * (len(header) - len(cells))
            yield line, {key: cell.strip() for key, cell in zip(keys, cells, strict=False)}
