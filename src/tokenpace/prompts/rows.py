"""Turn one row of a data set, in any of the usual shapes, into a prompt."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenpace.prompts.choices import take_options
from tokenpace.prompts.columns import (
    CONVERSATION_NAMES,
    FALLBACK_PROMPT_NAMES,
    PROMPT_NAMES,
    Columns,
    RowError,
    decode_json,
    plain_name,
    refusal_of_trace,
)
from tokenpace.prompts.messages import Message, text_of, to_messages
from tokenpace.prompts.tools import to_tools
from tokenpace.records import Conversation

_CONTEXT_NAMES = (
    *("context", "contexts", "passage", "passages", "document", "documents"),
    *("article", "paragraph", "story"),
)
_SYSTEM_NAMES = ("system", "system_prompt", "system_message", "system_instruction", "instructions")
_HISTORY_NAMES = ("history", "chat_history")
_TOOL_NAMES = ("tools", "functions", "function", "available_tools")
_LENGTH_NAMES = (
    *("max_completion_tokens", "max_tokens", "max_new_tokens"),
    *("output_tokens", "output_tokens_count", "output_len", "output_length", "max_output_tokens"),
)


@dataclass(frozen=True)
class Sample:
    """One request from a data set."""

    place: str  # Where the row is, such as "line 7".
    prompt: str | Conversation
    max_tokens: int | None = None
    later_turns: tuple[str | Conversation, ...] = ()  # where a row lists a user's turns, and they were asked for


class RowReader:
    """Reads the rows of one data set, and keeps track of what in them it did not use."""

    def __init__(self, column: str | None, keeps_turns: bool = False) -> None:
        self._column = column
        self._keeps_turns = keeps_turns
        self._later_turns: tuple[str | Conversation, ...] = ()
        self.unused: dict[str, None] = {}  # Descriptions for the warning, as a set that keeps their order.
        self.needs_chat = False  # Whether a text prompt came with a system prompt, a history or tools.

    def read(self, place: str, row: Any) -> Sample | None:
        """Return the row's sample, or None if it has no prompt."""
        self._later_turns = ()
        if not isinstance(row, Mapping):
            prompt = self._prompt(row, "row")
            return Sample(place, prompt, None, self._later_turns) if prompt else None
        columns = Columns(self._request_body(row))
        if not columns.row:
            return None
        if problem := refusal_of_trace(columns.row, self._column):
            raise RowError(problem)
        prompt, length = self._from_columns(columns), _own_length(columns)
        if not prompt:
            return None
        self._leave_out(columns.unused())
        return Sample(place, prompt, length, self._later_turns)

    def _leave_out(self, names: Sequence[str]) -> None:
        self.unused |= dict.fromkeys(repr(name[:60]) for name in names)

    def _request_body(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        """Unwrap a request from an OpenAI batch (`body`) or an Anthropic one (`params`)."""
        key = "params" if "custom_id" in row and "body" not in row else "body"
        body = row.get(key)
        if not isinstance(body, Mapping):
            return row
        self._leave_out([name for name in Columns(row).unused() if name not in (key, "url")])
        return body

    def _from_columns(self, columns: Columns) -> str | Conversation | None:
        if not self._column and _is_alpaca(columns):
            parts = [self._prompt(columns.take(name), name) for name in ("instruction", "input")]
            if any(isinstance(part, Conversation) for part in parts):
                raise RowError("instruction and input must be text")
            text = _paragraphs(*parts)
            text = text and _paragraphs(text, _take_context(columns, text), take_options(columns))
            return self._in_conversation(text, columns) if text else None
        key = _prompt_column(columns, self._column)
        prompt = self._prompt(columns.use(key), key)
        if isinstance(prompt, Conversation):
            return self._in_conversation(prompt, columns)
        if self._column:  # A text column that was asked for by name is sent alone.
            return prompt
        if not prompt and plain_name(key) != "input":  # LongBench's summaries have a context and an empty input.
            return None
        text = _paragraphs(_take_context(columns, prompt or ""), prompt, take_options(columns))
        return self._in_conversation(text, columns) if text else None

    def _prompt(self, value: Any, key: str) -> str | Conversation | None:
        """Read the value of the prompt's column."""
        name = plain_name(key)
        if name in (*CONVERSATION_NAMES, "turns") and isinstance(value, str) and value.strip():
            value = decode_json(value)
            if isinstance(value, str):
                raise RowError(f"{key} is text, not a list of messages")
        if _is_list_of_turns(value, name):
            if self._keeps_turns:
                self._later_turns = tuple(filter(None, (self._turn(turn, key) for turn in value[1:])))
            elif len(value) > 1:
                self.unused[f"every turn after the first in {key!r}"] = None
            return self._turn(value[0], key)
        return self._text_or_messages(value, key)

    def _turn(self, value: Any, key: str) -> str | Conversation | None:
        return self._text_or_messages(text_of(value) if isinstance(value, Mapping) else value, key)

    def _text_or_messages(self, value: Any, key: str) -> str | Conversation | None:
        if value is None or isinstance(value, str):
            return value if value and value.strip() else None
        if not isinstance(value, list):
            raise RowError(f"a prompt is text or a list of messages, not {type(value).__name__} {str(value)[:40]}")
        messages, unused = to_messages(value)
        self._leave_out([f"{key}.{field}" for field in unused])
        return Conversation(messages) if any(message["content"].strip() for message in messages) else None

    def _in_conversation(self, prompt: str | Conversation, columns: Columns) -> str | Conversation:
        """Add the row's system prompt, history and tools. Text that has none of them stays text."""
        if isinstance(prompt, Conversation):
            messages = prompt.messages
        else:
            messages = self._after_history({"role": "user", "content": prompt}, columns)
        messages = _with_system(messages, columns)
        tools = _take_tools(columns, messages)
        if isinstance(prompt, str):
            if len(messages) == 1 and not tools:
                return prompt
            self.needs_chat = True
        return Conversation(messages, tools or None)

    def _after_history(self, last: Message, columns: Columns) -> list[Message]:
        """Put the row's earlier turns, as messages or as pairs of question and answer, before a message."""
        for key in columns.find(_HISTORY_NAMES):
            history = decode_json(columns.row[key])
            if not isinstance(history, list):
                continue
            if all(isinstance(pair, list) and len(pair) == 2 for pair in history):
                roles = ("user", "assistant")
                history = [
                    {"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)
                ]
            if all(_has_role(item) for item in history):
                columns.use(key)
                messages, unused = to_messages([*history, last])
                self._leave_out([f"{key}.{field}" for field in unused])
                return messages
        return [last]


def _is_alpaca(columns: Columns) -> bool:
    """Whether the prompt is an instruction and its input. Alpaca's `text` has the answer in it, so is not used."""
    names = {plain_name(key) for key in columns.find(PROMPT_NAMES)}
    return "instruction" in names and names <= {"instruction", "input", "text"}


def _prompt_column(columns: Columns, column: str | None) -> str:
    if column in columns.row:
        return str(column)
    if column:
        matches = columns.find([plain_name(column)])
    else:
        matches = columns.find(PROMPT_NAMES) or columns.find(FALLBACK_PROMPT_NAMES)
    if len(matches) == 1:
        return matches[0]
    names = ", ".join(map(repr, list(columns.row)[:30]))
    if column and not matches:
        raise RowError(f"there is no column {column!r}. The columns are {names}")
    raise RowError(f"cannot tell which column holds the prompt: pass --column with one of {names}")


def _has_role(item: Any) -> bool:
    return isinstance(item, Mapping) and bool(Columns(item).find(("role", "from")))


def _is_list_of_turns(value: Any, name: str) -> bool:
    """Whether a value lists a user's turns with no answers between them, as in MT-Bench and BFCL."""
    if not (isinstance(value, list) and value):
        return False
    if all(isinstance(turn, list) for turn in value):
        return True
    return name == "turns" and not any(map(_has_role, value))


def _paragraphs(*parts: object) -> str:
    return "\n\n".join(str(part) for part in parts if part)


def _take_context(columns: Columns, prompt: str) -> str:
    """Use the row's passages, and return those that the prompt does not already quote."""
    passages: list[str] = []
    for key in columns.find(_CONTEXT_NAMES):
        value = columns.row[key]
        texts = value if isinstance(value, list) else [value]
        if all(isinstance(text, str) for text in texts):
            columns.use(key)
            passages += [text for text in texts if text.strip() and text not in prompt]
    return _paragraphs(*passages)


def _with_system(messages: list[Message], columns: Columns) -> list[Message]:
    """Put the row's system prompt first. Where the messages have another, theirs holds and the column is unused."""
    for key in columns.find(_SYSTEM_NAMES):
        value = columns.row[key]
        is_parts = isinstance(value, list) and all(isinstance(part, Mapping) and "text" in part for part in value)
        if not (isinstance(value, str) or is_parts) or not (text := text_of(value)).strip():
            continue
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": text}, *messages]
        if text in messages[0]["content"]:
            columns.use(key)
    return messages


def _take_tools(columns: Columns, messages: list[Message]) -> list[dict[str, Any]]:
    """Use the row's tools, and return those that the system prompt does not already define, as Hermes's does."""
    tools = []
    for key in columns.find(_TOOL_NAMES):
        if found := to_tools(columns.row[key]):
            columns.use(key)
            tools += found
    system = messages[0]["content"] if messages[0]["role"] == "system" else ""
    defined = set(re.findall(r"""["']name["']: ?["']([^"']+)""", system)) if "<tools>" in system else set()
    return [tool for tool in tools if tool.get("function", {}).get("name") not in defined]


def _own_length(columns: Columns) -> int | None:
    """Read the number of tokens that the row asks for."""
    for name in _LENGTH_NAMES:
        value = columns.take(name)
        if value is not None and (text := str(value).strip()):
            # "1.000" and "1,000" are refused: each means one in some countries and a thousand in others.
            if not (whole := re.fullmatch(r"([0-9]{1,9})([.,]0{1,2})?", text)) or not int(whole[1]):
                raise RowError(f"{name} is {text[:40]!r}: write it as a plain positive number, such as 1000")
            return int(whole[1])
    return None
