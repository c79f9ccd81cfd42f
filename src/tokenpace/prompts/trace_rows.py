"""Pick a trace's cells out of JSON Lines or CSV, quickly enough for millions of rows."""

import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from pydantic_core import from_json

from tokenpace.errors import InputError
from tokenpace.prompts.columns import RowError
from tokenpace.prompts.lines import HEADER_WITHIN, MAX_ROW_BYTES, SEPARATORS, TOO_LARGE, lines, open_bytes, problem
from tokenpace.prompts.trace_formats import BLOCKS_COLUMN, FORMATS, TIME_COLUMN, TraceFormat, column_key, trace_format

MAX_ROWS = 2_000_000
MAX_CHARACTERS = 1_000_000_000
_PIECE = 1 << 18

# A line's number, and its timestamp, input length, output length and block ids (None if it has none).
Row = tuple[int, Any, Any, Any, Any]
Batch = tuple[Sequence[Any], ...]  # several rows, as a column for each of those five


class Table(Protocol):
    """A trace file that has been recognised, and whose lines are yet to be read."""

    format: TraceFormat
    separator: str | None  # None for JSON Lines
    first_line: int  # the number of the first of `lines`
    lines: Iterator[str]

    def plain_batch(self, first: int, lines: list[str]) -> Batch | None:
        """Parse lines all at once, or return None if any is blank, irregular or faulty."""

    def rows(self, first: int, lines: list[str]) -> Iterator[Row]:
        """Parse lines one by one, which is slower, and name any that is faulty."""


def open_table(path: Path) -> Table:
    """Recognise a trace by the names in its first lines, whatever the file is called."""
    for number, line in islice(lines(path), HEADER_WITHIN):
        if line.lstrip().startswith(("{", "[")):
            if found := trace_format(_json_object(path, number, line)):
                return _JsonTable(path, found)
            break
        for separator in SEPARATORS:
            with suppress(csv.Error):
                header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                if found := trace_format(header):
                    return _CsvTable(path, found, separator, number, header)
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
            if line_count > MAX_ROWS + HEADER_WITHIN or size > MAX_CHARACTERS:
                raise InputError(
                    f"{path} is past the limit for a trace, which is {MAX_ROWS:,} rows and "
                    f"{MAX_CHARACTERS / 1e9:g} GB of text. Take its first rows with --samples N"
                )


def _lines(path: Path) -> Iterator[str]:
    return chain.from_iterable(piece.removesuffix("\n").split("\n") for piece in _pieces(path))


class _Positions(NamedTuple):
    """Where a trace's cells stand in each of its rows."""

    time: int
    inputs: int
    outputs: int
    blocks: int | None

    def row(self, number: int, cells: Sequence[Any]) -> Row:
        """Pick out the cells of the row on this line."""
        time, inputs, outputs, blocks = self
        return number, cells[time], cells[inputs], cells[outputs], None if blocks is None else cells[blocks]

    def batch(self, first: int, columns: Sequence[Sequence[Any]]) -> Batch:
        """Pick out the columns of the rows from this line on."""
        count = len(columns[0])
        blocks = [None] * count if self.blocks is None else columns[self.blocks]
        return range(first, first + count), columns[self.time], columns[self.inputs], columns[self.outputs], blocks


def _find_columns(path: Path, line: int, names: Sequence[str], found: TraceFormat) -> _Positions:
    """Find a format's columns among the names on a line."""
    keys = [column_key(name) for name in names]
    needed = (TIME_COLUMN, found.input_column, found.output_column)
    for name in (*needed, BLOCKS_COLUMN):
        if keys.count(column_key(name)) > 1:
            raise problem(path, line, f"two columns are named {name}")
        if name in needed and column_key(name) not in keys:
            raise problem(path, line, f"{name} is missing, which a {found.name} trace needs")
    time, inputs, outputs = (keys.index(column_key(name)) for name in needed)
    blocks = keys.index(column_key(BLOCKS_COLUMN)) if column_key(BLOCKS_COLUMN) in keys else None
    return _Positions(time, inputs, outputs, blocks)


def _json_object(path: Path, number: int, line: str) -> dict[str, Any]:
    try:
        row = from_json(line)
    except ValueError as error:
        cause = str(error).partition(" at line")[0]
        raise problem(path, number, f"not valid JSON ({cause}). Each line must hold one whole object") from None
    if not isinstance(row, dict):
        raise problem(path, number, "not a JSON object. Save the trace as JSON Lines, with one request on each line")
    return row


class _JsonTable:
    def __init__(self, path: Path, found: TraceFormat) -> None:
        self._path, self.format = path, found
        self.separator: str | None = None
        self.first_line, self.lines = 1, _lines(path)
        self._names: list[str] = []  # the keys of the latest row
        self._positions: _Positions  # They are found anew whenever the keys change.

    def plain_batch(self, first: int, lines: list[str]) -> Batch | None:
        with suppress(ValueError, KeyError, TypeError):
            rows = from_json(f"[{','.join(lines)}]")
            if self._names and len(rows) == len(lines) and set(map(len, rows)) == {len(self._names)}:
                columns = list(zip(*map(itemgetter(*self._names), rows), strict=True))
                return self._positions.batch(first, columns)
        return None

    def rows(self, first: int, lines: list[str]) -> Iterator[Row]:
        for number, line in enumerate(lines, start=first):
            if not line or line.isspace():
                continue
            row = _json_object(self._path, number, line)
            if not row or list(row) != self._names:
                self._names = list(row)
                self._positions = _find_columns(self._path, number, self._names, self.format)
            yield self._positions.row(number, list(row.values()))


class _CsvTable:
    def __init__(self, path: Path, found: TraceFormat, separator: str, header_line: int, header: list[str]) -> None:
        self._path, self.format, self._header = path, found, header
        self.separator: str | None = separator
        self.first_line = header_line + 1
        self.lines: Iterator[str] = islice(_lines(path), header_line, None)
        self._reader = partial(csv.reader, delimiter=separator, skipinitialspace=True)
        self._width = max(position for position, name in enumerate(header, start=1) if name.strip())
        self._positions = _find_columns(path, header_line, header, found)

    def plain_batch(self, first: int, lines: list[str]) -> Batch | None:
        with suppress(csv.Error, ValueError):
            columns, time = list(zip(*self._reader(lines, strict=True), strict=True)), self._positions.time
            if len(columns) >= self._width and not any(map(any, columns[self._width :])):
                times = columns[time]
                if len(times) == len(lines) and all(times) and self._header[time] not in times:
                    return self._positions.batch(first, columns)
        return None

    def rows(self, first: int, lines: list[str]) -> Iterator[Row]:
        reader = self._reader([*lines, ""])  # With a line after it, the last one too can be seen to run on.
        header, width, time, number = self._header, self._width, self._positions.time, first - 1
        try:
            for number, cells in enumerate(reader, start=first):
                if first + reader.line_num - 1 != number:  # An unclosed quotation mark would swallow whole rows.
                    raise RowError("a quotation mark is not closed on its line")
                if len(cells) != width or not cells[time] or cells[time] == header[time]:
                    if not "".join(cells).strip() or cells == header:  # Exports that were joined repeat their header.
                        continue
                    if len(cells) < width or "".join(cells[width:]).strip():
                        raise RowError(f"the header has {width} cells, but this row has {len(cells)}")
                yield self._positions.row(number, cells)
        except RowError as error:
            raise problem(self._path, number, error) from None
        except csv.Error:
            raise problem(self._path, number + 1, "a quotation mark is not closed, or a cell is too long") from None
