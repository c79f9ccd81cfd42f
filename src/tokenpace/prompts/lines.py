"""A text file's lines, read only as far as they are wanted."""

import re
from collections.abc import Iterator
from pathlib import Path

from tokenpace.errors import InputError

MAX_ROW_BYTES = 16_000_000
TOO_LARGE = f"the row is over {MAX_ROW_BYTES // 10**6} MB"
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def problem(path: Path, line: int, cause: object) -> InputError:
    return InputError(f"{path}, line {line}: {cause}")


def pieces(path: Path, size: int) -> Iterator[tuple[int, str]]:
    """Lines with their numbers. One of over `size` characters comes in several pieces."""
    number = 1
    # Bad bytes are let through to here, so that the error can name their line.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        while piece := file.readline(size):
            if _NOT_TEXT.search(piece):
                raise problem(path, number, 'this is not UTF-8 text. Save it as UTF-8 ("CSV UTF-8" in Excel).')
            yield number, piece
            number += piece.endswith("\n")


def lines(path: Path) -> Iterator[tuple[int, str]]:
    for number, line in pieces(path, MAX_ROW_BYTES + 1):
        if len(line.encode()) > MAX_ROW_BYTES:
            raise problem(path, number, TOO_LARGE)
        yield number, line.removeprefix("\ufeff")  # files that were joined keep their byte-order marks
