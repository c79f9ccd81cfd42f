"""A row's columns, looked up by name, with a record of which ones went into the prompt."""

import json
import re
from collections.abc import Collection, Mapping
from datetime import date, time, timedelta
from numbers import Number
from typing import Any

CONVERSATION_NAMES = ("messages", "conversations", "conversation")
PROMPT_NAMES = (
    *CONVERSATION_NAMES,
    *("prompt", "prompts", "question", "questions", "instruction", "text", "input", "inputs", "query", "problem"),
)
# These hold the prompt only where no name above is present: beside `conversation`, `turns` is often a count.
FALLBACK_PROMPT_NAMES = ("turns", "question_stem", "ctx")

# Ids and a request's routing are text, but no model is ever shown them.
_BOOKKEEPING = re.compile(r"(.*_)?(id|uid|uuid)|model|method")
_NUMBER_OR_TIME = re.compile(r"[-+]?\d[\d.,]*([eE][-+]?\d+)?|\d{1,4}([-/.])\d\d?\2\d{1,4}([ T][\d:.,+Z -]+)?")


class RowError(ValueError):
    """A fault in one row. The caller adds the file and the line."""


def plain_name(name: str) -> str:
    """Spell a column's name in lower case with underscores, so that "Output Tokens" is `output_tokens`."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def decode_json(value: Any) -> Any:
    """Decode a list or an object that is stored as JSON text, as in a CSV cell. Leave anything else as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    return value


def is_number_or_time(text: str) -> bool:
    return bool(_NUMBER_OR_TIME.fullmatch(text.strip()))


def _has_content(value: Any) -> bool:
    """Whether a value holds something that a model could be shown: text at any depth, or media."""
    if isinstance(value, str):
        return value.strip() not in ("", "[]", "{}")
    if isinstance(value, Mapping):
        return any(map(_has_content, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_has_content, value))
    return not (value is None or isinstance(value, Number | date | time | timedelta))


def _is_bookkeeping(name: str, value: Any) -> bool:
    # In a CSV file, numbers and times are text too.
    return bool(_BOOKKEEPING.fullmatch(name)) or (isinstance(value, str) and is_number_or_time(value))


class Columns:
    """The columns of one row, or the fields of one message."""

    def __init__(self, row: Mapping[str, Any]) -> None:
        self.row = row
        self._names = {key: plain_name(key) for key in row}
        self._used: set[str] = set()

    def find(self, names: Collection[str]) -> list[str]:
        """List the columns that have one of these plain names, as the row spells them."""
        return [key for key, name in self._names.items() if name in names]

    def use(self, key: str) -> Any:
        """Return a column's value and mark the column as used."""
        self._used.add(key)
        return self.row[key]

    def take(self, *names: str) -> Any:
        """Use the first of these columns that is not null. Parquet fills a missing field with null."""
        keys = (key for name in names for key in self.find([name]) if self.row[key] is not None)
        return next((self.use(key) for key in keys), None)

    def unused(self) -> list[str]:
        """List the columns with content that were not used."""
        return [
            key
            for key, value in self.row.items()
            if key not in self._used and not _is_bookkeeping(self._names[key], value) and _has_content(value)
        ]
