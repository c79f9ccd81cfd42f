"""Stream the rows of files and data sets."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import ijson

from tokenpace.errors import InputError, one_line
from tokenpace.prompts.columns import decode_json, refusal_of_trace
from tokenpace.prompts.delimited import delimited_rows
from tokenpace.prompts.lines import (
    DECOMPRESSORS,
    MAX_ROW_BYTES,
    TOO_LARGE,
    format_suffix,
    json_lines,
    lines,
    open_bytes,
    pieces,
    problem,
)

# Each row comes with its place, such as "line 7". A blank line's row is None.
Rows = Iterator[tuple[str, Any]]
_FORMATS = (".txt", ".jsonl", ".json", ".csv", ".tsv", ".parquet")


def rows(source: str, config: str | None, split: str | None, column: str | None) -> Rows:
    """Stream the rows of a file, a data set's folder or a data set on the Hub."""
    path = Path(source).expanduser()
    if path.is_file():
        if config or split:
            raise InputError(f"{source} is a single file, which has no --dataset-config or --split")
        return _file_rows(path, column)
    if path.is_dir():
        return _data_set_rows(str(path), config, split)
    if path.exists():
        raise InputError(f"{source} is not a regular file: save the prompts to one")
    if path.suffix.lower() in (*_FORMATS, *DECOMPRESSORS) or source.startswith((".", "/", "~")):
        raise InputError(f"there is no file {source}")
    return _data_set_rows(source, config, split)


def _file_rows(path: Path, column: str | None) -> Rows:
    match suffix := format_suffix(path):
        case ".jsonl" | ".ndjson":
            return ((f"line {number}", row) for number, row in json_lines(path))
        case ".json":
            return _json_values(path)
        case ".csv" | ".tsv":
            return ((f"line {number}", row) for number, row in delimited_rows(path, column))
        case ".parquet":
            return _parquet_rows(path)
        case ".txt" | ".text" | ".md" | "":
            return _text_lines(path)
    raise InputError(
        f"cannot read {suffix} files such as {path}: save the prompts as one of {', '.join(_FORMATS)}, "
        f"plain or compressed ({', '.join(DECOMPRESSORS)})"
    )


def _text_lines(path: Path) -> Rows:
    """Yield a prompt for each line, unless the file is a trace that was saved without its suffix."""
    is_first = True
    for number, line in lines(path):
        if is_first and line.strip():
            is_first = False
            record = decode_json(line)
            names = record if isinstance(record, dict) else re.split(r'[,;\t|"]', line)
            if cause := refusal_of_trace(names, None):
                raise problem(path, number, cause)
        yield f"line {number}", line.strip() or None


def _json_values(path: Path) -> Rows:
    """Yield the items of a JSON array, or the values of a file that has several one after another."""
    first = next((piece.lstrip() for _, piece in pieces(path, 1 << 16) if piece.strip()), "")
    found = ijson.sendable_list()
    parser = ijson.items_coro(found, "item" if first.startswith("[") else "", multiple_values=True, use_float=True)
    number = count = pending = 0
    try:
        for number, piece in pieces(path, 1 << 16):
            pending += len(encoded := piece.encode())
            if pending > MAX_ROW_BYTES:
                raise problem(path, number, TOO_LARGE)
            parser.send(encoded)
            for value in found:
                count, pending = count + 1, 0
                yield f"item {count} (line {number})", value
            found.clear()
        if first:
            parser.close()
    except ijson.JSONError as error:
        raise problem(path, number, f"not valid JSON ({str(error).splitlines()[0].strip()})") from None
    finally:
        with suppress(ijson.JSONError):  # The parser objects to being closed before the end of the file.
            parser.close()


@contextmanager
def _seekable(path: Path) -> Iterator[Any]:
    """Open a file for random access, which Parquet needs. A compressed one is first unpacked to a temporary file."""
    with open_bytes(path) as file:
        if path.suffix.lower() not in DECOMPRESSORS:
            yield file
            return
        with TemporaryFile() as unpacked:
            shutil.copyfileobj(file, unpacked)
            yield unpacked


def _parquet_rows(path: Path) -> Rows:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise InputError("Parquet files need pyarrow, which the `datasets` extra installs") from None
    try:
        with _seekable(path) as file:
            batches = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(batch_size=64)
            yield from _numbered(row for batch in batches for row in batch.to_pylist())
    except ArrowException as error:
        raise InputError(f"{path} is not a readable Parquet file: {one_line(error)}") from None


def _data_set_rows(name: str, config: str | None, split: str | None) -> Rows:
    try:
        import datasets
    except ImportError:
        raise InputError(f"{name} is no file, and data sets need the `datasets` extra installed") from None
    datasets.disable_progress_bars()
    try:
        splits = datasets.load_dataset(name, config, streaming=True)
        chosen = split or (next(iter(splits)) if len(splits) == 1 else None)
        if chosen not in splits:
            raise ValueError(f"pass --split with one of {', '.join(splits)}")
        yield from _numbered(splits[chosen])
    except Exception as error:  # The library raises many kinds, from the network's to Arrow's.
        hint = " (--dataset-config names one)" if "config" in str(error).lower() else ""
        raise InputError(f"cannot read the data set {name}: {one_line(error)}{hint}") from None


def _numbered(values: Any) -> Rows:
    return ((f"row {number}", value) for number, value in enumerate(values, start=1))
