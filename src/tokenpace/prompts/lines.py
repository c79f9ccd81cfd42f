"""Read a text file line by line, plain or compressed, and only as far as it is wanted."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tokenpace.errors import InputError

MAX_ROW_BYTES = 16_000_000
TOO_LARGE = f"the row is over {MAX_ROW_BYTES // 10**6} MB"
SEPARATORS = (",", ";", "\t", "|")  # between the cells of a table
HEADER_WITHIN = 20  # lines, since a title or notes may stand above a table's header
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def _open_zstandard(path: Path) -> Any:
    try:
        import pyarrow
    except ImportError:
        raise InputError(".zst files need pyarrow, which the `datasets` extra installs") from None
    return pyarrow.input_stream(path, compression="zstd")


DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
}
DECOMPRESSION_ERRORS = (EOFError, zlib.error, lzma.LZMAError)


def format_suffix(path: Path) -> str:
    """Return the suffix that names a file's format, which is ".jsonl" for "a.jsonl.gz"."""
    name = Path(path.stem) if path.suffix.lower() in DECOMPRESSORS else path
    return name.suffix.lower()


def open_bytes(path: Path) -> Any:
    """Open a file for reading, decompressing it if its name says that it is compressed."""
    decompressor = DECOMPRESSORS.get(path.suffix.lower())
    return decompressor(path) if decompressor else path.open("rb")


def problem(path: Path, line: int, cause: object) -> InputError:
    """Make the error for a fault on one line of a file."""
    return InputError(f"{path}, line {line}: {cause}")


def pieces(path: Path, size: int) -> Iterator[tuple[int, str]]:
    """Yield lines with their numbers. A line of over `size` characters comes in several pieces."""
    number = 1
    # Bad bytes are let through to here, so that the error can name their line.
    with io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig", errors="surrogateescape") as file:
        while piece := file.readline(size):
            if _NOT_TEXT.search(piece):
                raise problem(path, number, 'this is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in Excel).')
            yield number, piece
            if piece.endswith("\n"):
                number += 1


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield whole lines with their numbers, and refuse one that is too large."""
    for number, line in pieces(path, MAX_ROW_BYTES + 1):
        if len(line.encode()) > MAX_ROW_BYTES:
            raise problem(path, number, TOO_LARGE)
        yield number, line.removeprefix("\ufeff")  # Files that were joined keep their byte-order marks.


def json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each line's number and its JSON value, which is None for a blank line."""
    for number, line in lines(path):
        try:
            yield number, json.loads(line) if line.strip() else None
        except json.JSONDecodeError as error:
            raise problem(path, number, f"not valid JSON ({error.msg}). Each line must hold one whole row") from None
        except RecursionError:
            raise problem(path, number, "not valid JSON (nested too deeply)") from None
        except ValueError:  # Python refuses to read a whole number of thousands of digits.
            raise problem(path, number, "a number has too many digits") from None
