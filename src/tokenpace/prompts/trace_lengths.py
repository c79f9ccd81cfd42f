"""Turn a trace's cells into numbers of tokens, however a spreadsheet has written them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tokenpace.prompts.columns import RowError

MAX_TOKENS = 100_000_000
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\s])\d{3}(\1\d{3})*")


def token_counts(cells: Sequence[Any], column: str, separator: str | None) -> list[int]:
    """Read the cells of a column of lengths. `separator` is the file's, or None for JSON Lines."""
    if separator and "".join(cells).isdecimal():
        with suppress(ValueError):  # an empty cell, or one with thousands of digits
            if max(counts := list(map(int, cells))) <= MAX_TOKENS:
                return counts
    elif set(map(type, cells)) == {int} and min(cells) >= 0 and max(cells) <= MAX_TOKENS:
        return list(cells)
    return [_tokens(cell, column, separator) for cell in cells]


def _tokens(cell: Any, column: str, separator: str | None) -> int:
    if type(cell) is int:
        count = cell
    elif type(cell) is str and cell.isdecimal() and len(cell) < 20:
        count = int(cell)
    else:
        count = _formatted_tokens(str(cell).strip(), column, separator)
    if not 0 <= count <= MAX_TOKENS:
        raise RowError(f"{column} is {cell!r:.50}, but must be from 0 to {MAX_TOKENS:,}")
    return count


def _formatted_tokens(text: str, column: str, separator: str | None) -> int:
    """Read a whole number that was saved as 1,234 or 1234.0 or the like."""
    has_decimal_point = separator in (",", None)
    if (match := _GROUPED.fullmatch(text)) and not (has_decimal_point and match[1] == "."):
        if not has_decimal_point and match[1] in ",." and not match[2] and text.endswith("000"):
            raise RowError(f"{column} is {text}, which may be {text[:-4]} or {text[:-4]}000. Save plain numbers")
        text = text.replace(match[1], "")
    with suppress(ValueError):
        if (number := float(text.replace(",", "."))).is_integer():
            return int(number)
    raise RowError(f"{column} is {text!r:.50}, which is not a whole number")
