"""From one row of a data set, in any of the usual shapes, to a prompt."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenpace.records import Conversation

_CONVERSATIONS = ("messages", "conversations", "conversation")
PROMPT_NAMES = (
    *_CONVERSATIONS,
    *("prompt", "prompts", "question", "questions", "instruction", "text", "input", "inputs", "query", "problem"),
)
_LENGTH_NAMES = (
    *("max_completion_tokens", "max_tokens", "max_new_tokens"),
    *("output_tokens", "output_tokens_count", "output_len", "output_length"),
)
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
_NAMED_ROWS = 10


class RowError(ValueError):
    """What is wrong with a row. The caller knows where it is."""


@dataclass(frozen=True)
class Sample:
    place: str  # such as "line 7"
    prompt: str | Conversation
    max_tokens: int | None = None


def name_rows(places: Sequence[str], why: str) -> str:
    more = f" and {len(places) - _NAMED_ROWS:,} more" if len(places) > _NAMED_ROWS else ""
    count = "1 row" if len(places) == 1 else f"{len(places):,} rows"
    return f"Skipped {count} {why}: {', '.join(places[:_NAMED_ROWS])}{more}."


def plain_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def to_sample(place: str, row: Any, column: str | None) -> Sample | None:
    """None for a row with no prompt in it."""
    if isinstance(row, Mapping) and isinstance(row.get("body"), Mapping):  # an OpenAI batch request
        row = row["body"]
    if not isinstance(row, Mapping):
        prompt, length = _prompt(row), None
    elif row:
        prompt, length = _from_columns(row, column), _own_length(row)
    else:
        return None
    return Sample(place, prompt, length) if prompt else None


def _from_columns(row: Mapping[str, Any], column: str | None) -> str | Conversation | None:
    named = {plain_name(key): key for key in row}
    if not column and "instruction" in named and _prompt_columns(row) <= {"instruction", "input", "text"}:
        # Alpaca. Its "text" has the answer in it.
        parts = [_prompt(row[named[name]]) for name in ("instruction", "input") if name in named]
        if any(isinstance(part, Conversation) for part in parts):
            raise RowError("instruction and input must be text")
        return "\n\n".join(str(part) for part in parts if part)
    key = _choose(row, column)
    value = row[key]
    if plain_name(key) in _CONVERSATIONS and isinstance(value, str) and value.strip():
        try:
            value = json.loads(value)  # as a CSV cell holds one
        except ValueError:
            raise RowError(f"{key} is text, not a list of messages") from None
    return _prompt(value)


def _prompt_columns(names: Collection[str]) -> set[str]:
    return {plain_name(name) for name in names} & set(PROMPT_NAMES)


def _choose(row: Mapping[str, Any], column: str | None) -> str:
    if column in row:
        return str(column)
    wanted = [plain_name(column)] if column else PROMPT_NAMES
    matches = [key for key in row if plain_name(key) in wanted]
    if len(matches) == 1:
        return matches[0]
    columns = ", ".join(map(repr, list(row)[:30]))
    if column and not matches:
        raise RowError(f"there is no column {column!r}. The columns are {columns}")
    raise RowError(f"cannot tell which column holds the prompt: pass --column with one of {columns}")


def _prompt(value: Any) -> str | Conversation | None:
    if value is None or isinstance(value, str):
        return value if value and value.strip() else None
    if not isinstance(value, list):
        raise RowError(f"a prompt is text or a list of messages, not {type(value).__name__} {str(value)[:40]}")
    messages = [_message(item) for item in value]
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return Conversation(messages) if any(message["content"].strip() for message in messages) else None


def _message(item: Any) -> dict[str, Any]:
    if not isinstance(item, Mapping):
        raise RowError("a message needs a role and content")
    fields = {key: value for key, value in item.items() if value is not None}  # Parquet fills gaps with nulls
    role, content = fields.pop("role", fields.pop("from", None)), fields.pop("content", fields.pop("value", None))
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise RowError("a message holds something other than text, such as an image")
        content = "".join(part["text"] for part in content)
    if content is None and "tool_calls" in fields:
        content = ""
    if not (isinstance(role, str) and isinstance(content, str)):
        raise RowError("a message needs a role and text content (or ShareGPT's from and value)")
    kept = {key: fields[key] for key in ("name", "tool_calls", "tool_call_id") if key in fields}
    return {"role": _ROLES.get(role.lower(), role.lower()), "content": content, **kept}


def _own_length(row: Mapping[str, Any]) -> int | None:
    named = {plain_name(key): value for key, value in row.items() if value is not None}
    for name in _LENGTH_NAMES:
        if text := str(named.get(name, "")).strip():
            # Not "1.000" or "1,000": in some countries that is one, in others a thousand.
            if not (whole := re.fullmatch(r"([0-9]{1,9})([.,]0{1,2})?", text)) or not int(whole[1]):
                raise RowError(f"{name} is {text[:40]!r}: write it as a plain positive number, such as 1000")
            return int(whole[1])
    return None
