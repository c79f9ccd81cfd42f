"""Read a Mooncake, Azure or BurstGPT trace into columns of numbers."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from itertools import chain, compress, islice
from operator import mul, not_
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import numpy as np

from tokenpace.errors import InputError
from tokenpace.prompts.columns import RowError, decode_json
from tokenpace.prompts.lines import DECOMPRESSION_ERRORS, format_suffix, problem
from tokenpace.prompts.trace_formats import BLOCKS_COLUMN, BURSTGPT
from tokenpace.prompts.trace_lengths import token_counts
from tokenpace.prompts.trace_rows import MAX_ROWS, Batch, Row, Table, check_size, open_table
from tokenpace.prompts.trace_times import Dates, Numbers, timestamp_reader
from tokenpace.prompts.traffic_trace import BLOCK_TOKENS, Column, Omission, TrafficTrace
from tokenpace.records.spool import Spool

_BATCH = 256  # Many more lines at once would set the garbage collector off.
_DIGEST_ROWS = 8192


def read_trace(path: str | Path, limit: int | None = None) -> TrafficTrace:
    """Read a trace, and sort it by arrival.

    `limit` takes the first requests in the file's own order, not counting rows that are left out. Nothing after them is
    read, so in an unsorted file they need not be the earliest; `was_unsorted` tells whether they were in order.
    """
    path = Path(path).expanduser()
    if limit is not None and limit < 1:
        raise InputError(f"cannot take {limit} rows of a trace: take at least 1")
    try:
        if not path.is_file():
            raise InputError(f"{path} is not a regular file" if path.exists() else f"there is no file {path}")
        if format_suffix(path) in (".xlsx", ".xls", ".ods", ".parquet", ".zip"):
            raise InputError(f"cannot read {path}: save the trace as CSV or JSON Lines")
        table = open_table(path)
        if limit is None or limit > MAX_ROWS:
            check_size(path)
        return _Collector(path, table).read(limit)
    except (OSError, *DECOMPRESSION_ERRORS) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _block_id(value: Any) -> int:
    """Read an id that was saved as text, as a float that holds it exactly, or with a sign."""
    is_exact_float = type(value) is float and value.is_integer() and abs(value) < 2**53
    if is_exact_float or (type(value) is str and value.isdecimal() and len(value) <= 20):
        value = int(value)
    if type(value) is not int or not -(2**63) <= value < 2**64:
        raise RowError(f"{BLOCKS_COLUMN} must hold whole numbers of up to 64 bits, not {value!r:.50}")
    return int(value % 2**64)


class _Collector:
    """Checks a table's rows, and gathers them in columns.

    It takes many rows at once, which is several times as quick, and goes cell by cell only where one is not plain.
    """

    def __init__(self, path: Path, table: Table) -> None:
        self._path, self._table = path, table
        self._inputs, self._outputs, self._lines = array("I"), array("I"), array("I")
        self._block_ids, self._block_counts = array("I"), array("I")
        self._left_out: dict[Omission, array[int]] = {}
        self._times: Numbers | Dates | None = None

    def read(self, limit: int | None) -> TrafficTrace:
        first = self._table.first_line
        while lines := list(islice(self._table.lines, min(_BATCH, limit - len(self._lines)) if limit else _BATCH)):
            self._add_lines(first, lines)
            first += len(lines)
        if self._times is None:
            cause = ": every row has an input or an output of 0 tokens" if self._left_out else ""
            raise InputError(f"{self._path} has no requests{cause}")
        return self._sorted(self._times)

    def _add_lines(self, first: int, lines: list[str]) -> None:
        if columns := self._table.plain_batch(first, lines):
            self._add_or_name_the_fault(columns)
            return
        rows: list[Row] = []
        try:
            rows.extend(self._table.rows(first, lines))
        finally:  # If a line cannot be parsed, a fault in an earlier one is still the one to name.
            if rows:
                self._add_or_name_the_fault(tuple(zip(*rows, strict=True)))

    def _add_or_name_the_fault(self, columns: Batch) -> None:
        """Add a batch. If it is refused, add its rows one by one, so that the error names the first bad line."""
        try:
            self._add(columns)
        except RowError as error:
            for row in range(len(columns[0]) - 1):
                self._add_or_name_the_fault(tuple([column[row]] for column in columns))
            raise problem(self._path, columns[0][-1], error) from None  # It is in no earlier row.

    def _add(self, columns: Batch) -> None:
        lines, times, input_cells, output_cells, blocks = columns
        inputs = token_counts(input_cells, self._table.format.input_column, self._table.separator)
        outputs = token_counts(output_cells, self._table.format.output_column, self._table.separator)
        if not (all(inputs) and all(outputs)):
            is_kept = list(map(mul, inputs, outputs))
            for row in compress(range(len(lines)), map(not_, is_kept)):
                self._leave_out(lines[row], outputs[row])
            if not any(is_kept):
                return
            lines, times, blocks = (tuple(compress(column, is_kept)) for column in (lines, times, blocks))
            inputs, outputs = (list(compress(column, is_kept)) for column in (inputs, outputs))
        self._block_counts.fromlist(self._add_all_blocks(blocks, inputs))
        self._add_times(times, lines)  # last, since a batch that is refused must leave no times behind
        self._inputs.fromlist(inputs)
        self._outputs.fromlist(outputs)
        self._lines.fromlist(list(lines))

    def _leave_out(self, line: int, outputs: int) -> None:
        reason: Omission = "no_input" if outputs else "failed" if self._table.format is BURSTGPT else "no_output"
        self._left_out.setdefault(reason, array("I")).append(line)

    def _add_times(self, cells: Sequence[Any], lines: Sequence[int]) -> None:
        self._times = self._times or timestamp_reader(self._path, self._table.format, self._table.separator, cells[0])
        if self._times.add_if_plain(cells):
            return
        for cell, line in zip(cells, lines, strict=True):
            try:
                self._times.add(cell, line)
            except RowError as error:
                raise problem(self._path, line, error) from None

    def _add_all_blocks(self, cells: Sequence[Any], inputs: Sequence[int]) -> list[int]:
        """Keep these rows' block ids, and return how many each has."""
        if cells.count(None) == len(cells):
            return [0] * len(cells)
        needed = [(tokens + BLOCK_TOKENS - 1) // BLOCK_TOKENS for tokens in inputs]
        if set(map(type, cells)) == {list} and list(map(len, cells)) == needed:
            with suppress(OverflowError, TypeError):
                self._block_ids.fromlist(list(chain.from_iterable(cells)))
                return needed
        return [0 if cell is None else self._add_blocks(cell, size) for cell, size in zip(cells, inputs, strict=True)]

    def _add_blocks(self, cell: Any, inputs: int) -> int:
        """Keep a row's block ids, and return how many there are."""
        ids = cell if type(cell) is list else [] if cell == "" else decode_json(cell)
        if type(ids) is not list:
            raise RowError(f"{BLOCKS_COLUMN} is {cell!r:.50}, which is not a list")
        needed = (inputs + BLOCK_TOKENS - 1) // BLOCK_TOKENS
        if ids and len(ids) != needed:
            raise RowError(
                f"{BLOCKS_COLUMN} has {len(ids)} ids, but {inputs:,} tokens need {needed}: "
                f"one for each block of {BLOCK_TOKENS}"
            )
        try:
            self._block_ids.fromlist(ids)
        except (OverflowError, TypeError):
            ids = [_block_id(one) for one in ids]
            if max(ids) >= 2**32 and self._block_ids.typecode != "Q":  # Real hashes take twice the room.
                self._block_ids = array("Q", self._block_ids)
            self._block_ids.fromlist(ids)
        return len(ids)

    def _sorted(self, times: Numbers | Dates) -> TrafficTrace:
        """Sort the gathered rows by arrival, and move them to a temporary file."""
        seconds, coarse_step = times.finish(self._lines[0])
        was_unsorted = bool((seconds[1:] < seconds[:-1]).any())
        order = np.argsort(seconds, kind="stable") if was_unsorted else slice(None)

        def in_order(column: Any, typecode: str = "I") -> array[Any]:
            return array(typecode, np.asarray(column, dtype=typecode)[order].tobytes())

        arrivals = in_order(seconds.round(6), "d")
        inputs, outputs, counts = in_order(self._inputs), in_order(self._outputs), in_order(self._block_counts)
        offsets = in_order(np.cumsum(self._block_counts) - self._block_counts)
        digest = sha256()
        for column in (arrivals, inputs, outputs, counts):
            digest.update(column)
        if was_unsorted and self._block_ids:
            for at in range(0, len(counts), _DIGEST_ROWS):
                digest.update(self._blocks_of(offsets[at : at + _DIGEST_ROWS], counts[at : at + _DIGEST_ROWS]))
        else:
            digest.update(self._block_ids)
        try:
            spool = Spool(is_shared=True)
            return TrafficTrace(
                format=self._table.format.name,
                arrivals=Column(spool, arrivals),
                input_tokens=Column(spool, inputs),
                output_tokens=Column(spool, outputs),
                lines=Column(spool, in_order(self._lines)),
                block_ids=Column(spool, self._block_ids),
                block_offsets=Column(spool, offsets),
                block_counts=Column(spool, counts),
                digest=digest.hexdigest()[:16],
                left_out=self._left_out,
                was_unsorted=was_unsorted,
                coarse_step_s=coarse_step,
            )
        except OSError as error:
            cause = f"cannot write a temporary file in {gettempdir()}: {error.strerror}"
            raise InputError(f"{cause}. Name another folder with TMPDIR") from None

    def _blocks_of(self, offsets: array[int], counts: array[int]) -> bytes:
        """The block ids of some rows, one row's after another's."""
        sizes = np.asarray(counts, dtype=np.int64)
        places = np.repeat(np.asarray(offsets) - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
        return bytes(np.asarray(self._block_ids)[places].tobytes())
