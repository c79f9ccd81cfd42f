"""Pick a trace's cells out of JSON Lines or CSV, quickly enough for millions of rows."""

import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json

from tokenpace.errors import InputError
from tokenpace.prompts.columns import RowError
from tokenpace.prompts.lines import MAX_ROW_BYTES, TOO_LARGE, lines, open_bytes, problem
from tokenpace.prompts.traces import BLOCKS_COLUMN, FORMATS, TIME_COLUMN, TraceFormat, column_key, trace_format

MAX_ROWS = 2_000_000
MAX_CHARACTERS = 1_000_000_000
_HEADER_WITHIN = 20
_PIECE = 1 << 18

# A line's number, and its timestamp, input length, output length and block ids (None if it has none).
Row = tuple[int, tuple[Any, Any, Any], Any]
Rows = Iterator[Row]


class Table(NamedTuple):
    """A trace file that has been recognised, and whose rows are yet to be read."""

    format: TraceFormat
    separator: str | None  # None for JSON Lines
    rows: Rows


def open_table(path: Path) -> Table:
    """Recognise a trace by the names in its first lines, whatever the file is called."""
    for number, line in islice(lines(path), _HEADER_WITHIN):
        if line.lstrip().startswith(("{", "[")):
            if found := trace_format(_json_object(path, number, line)):
                return Table(found, None, _json_rows(path, found))
            break
        for separator in ",;\t|":
            with suppress(csv.Error):
                header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                if found := trace_format(header):
                    return Table(found, separator, _csv_rows(path, found, separator, number, header))
    wanted = "; ".join(f"{one.input_column} and {one.output_column} ({one.name})" for one in FORMATS)
    raise InputError(f"{path} is not a trace. A trace has a {TIME_COLUMN} column, and one of these pairs: {wanted}")


def check_size(path: Path) -> None:
    """Refuse a file that is too large, without taking the time to parse it."""
    for _ in _pieces(path):
        pass


def _pieces(path: Path) -> Iterator[str]:
    """Yield the text in large pieces that end at line ends. `lines` would take several times as long."""
    line_count = size = 0
    # A bad byte matters only in a cell that is used, and that cell is then refused.
    with io.TextIOWrapper(open_bytes(path), encoding="utf-8", errors="replace") as file:
        while piece := file.read(_PIECE):
            rest = file.readline(MAX_ROW_BYTES)
            if len(rest) == MAX_ROW_BYTES:
                raise problem(path, line_count + piece.count("\n") + 1, TOO_LARGE)
            piece += rest
            yield piece.replace("\ufeff", "")  # Files that were joined keep their byte-order marks.
            line_count, size = line_count + piece.count("\n"), size + len(piece)
            if line_count > MAX_ROWS + _HEADER_WITHIN or size > MAX_CHARACTERS:
                raise InputError(
                    f"{path} is past the limit for a trace, which is {MAX_ROWS:,} rows and "
                    f"{MAX_CHARACTERS / 1e9:g} GB of text. Take its first rows with --samples N"
                )


def _lines(path: Path) -> Iterator[str]:
    return chain.from_iterable(piece.removesuffix("\n").split("\n") for piece in _pieces(path))


def _find_columns(names: Sequence[str], found: TraceFormat) -> tuple[list[int], int | None]:
    """Return the positions of the timestamp and the two lengths, and that of the block ids if there are any."""
    keys = [column_key(name) for name in names]
    needed = (TIME_COLUMN, found.input_column, found.output_column)
    for name in (*needed, BLOCKS_COLUMN):
        if keys.count(column_key(name)) > 1:
            raise RowError(f"two columns are named {name}")
        if name in needed and column_key(name) not in keys:
            raise RowError(f"{name} is missing, which a {found.name} trace needs")
    blocks = keys.index(column_key(BLOCKS_COLUMN)) if column_key(BLOCKS_COLUMN) in keys else None
    return [keys.index(column_key(name)) for name in needed], blocks


def _json_object(path: Path, number: int, line: str) -> dict[str, Any]:
    try:
        row = from_json(line)
    except ValueError as error:
        cause = str(error).partition(" at line")[0]
        raise problem(path, number, f"not valid JSON ({cause}). Each line must hold one whole object") from None
    if not isinstance(row, dict):
        raise problem(path, number, "not a JSON object. Save the trace as JSON Lines, with one request on each line")
    return row


def _json_rows(path: Path, found: TraceFormat) -> Rows:
    keys = None
    for number, line in enumerate(_lines(path), start=1):
        if not line or line.isspace():
            continue
        row = _json_object(path, number, line)
        if row.keys() != keys:
            keys, names = row.keys(), list(row)
            try:
                positions, blocks = _find_columns(names, found)
            except RowError as error:
                raise problem(path, number, error) from None
            pick = itemgetter(*(names[position] for position in positions))
        yield number, pick(row), None if blocks is None else row[names[blocks]]


def _csv_rows(path: Path, found: TraceFormat, separator: str, header_line: int, header: list[str]) -> Rows:
    reader = csv.reader(islice(_lines(path), header_line, None), delimiter=separator, skipinitialspace=True)
    width = max(position for position, name in enumerate(header, start=1) if name.strip())
    number = header_line
    try:
        positions, blocks = _find_columns(header, found)
        pick, time = itemgetter(*positions), positions[0]
        for number, cells in enumerate(reader, start=header_line + 1):
            if reader.line_num + header_line != number:  # An unclosed quotation mark would swallow whole rows.
                raise RowError("a quotation mark is not closed on its line")
            if len(cells) != width or not cells[time] or cells[time] == header[time]:
                if not "".join(cells).strip() or cells == header:  # Exports that were joined repeat their header.
                    continue
                if len(cells) < width or "".join(cells[width:]).strip():
                    raise RowError(f"the header has {width} cells, but this row has {len(cells)}")
            yield number, pick(cells), None if blocks is None else cells[blocks]
    except RowError as error:
        raise problem(path, number, error) from None
    except csv.Error:
        raise problem(path, number + 1, "a quotation mark is not closed, or a cell is too long") from None
