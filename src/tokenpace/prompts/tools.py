"""Convert tool definitions and tool calls to OpenAI's spelling."""

import json
from collections.abc import Mapping
from typing import Any

from tokenpace.prompts.columns import RowError, decode_json

_NULLABLE = ("default", "const")  # In a JSON schema, null is a real value for these.


def to_tools(value: Any) -> list[dict[str, Any]]:
    """Read tool definitions. The result is empty for a value that holds something else, such as mere names."""
    value = decode_json(value)
    entries = [_without_nulls(decode_json(entry)) for entry in (value if isinstance(value, list) else [value])]
    if not all(isinstance(entry, dict) and entry.keys() & {"name", "type", "function"} for entry in entries):
        return []
    return [_tool(entry) for entry in entries]


def _tool(entry: dict[str, Any]) -> dict[str, Any]:
    if "function" not in entry and "name" not in entry:  # A server's built-in tool has only a type.
        return entry
    function = entry.get("function") or {key: value for key, value in entry.items() if key != "type"}
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise RowError("a tool needs a function with a name")
    if schema := function.pop("input_schema", None) or function.get("parameters"):  # The first is Anthropic's name.
        function["parameters"] = decode_json(schema)
    return {"type": "function", "function": function}


def _without_nulls(value: Any) -> Any:
    """Drop the null fields that Parquet adds to give every tool the same properties."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None or key in _NULLABLE}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def to_calls(value: Any) -> list[dict[str, Any]]:
    """Read one tool call or a list of them. Servers want each call's arguments as a JSON string."""
    value = decode_json(value)
    return [_call(entry) for entry in (value if isinstance(value, list) else [value])]


def _call(entry: Any) -> dict[str, Any]:
    function = (entry.get("function") or entry) if isinstance(entry, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise RowError(f"a tool call must be JSON with a name and arguments, not {str(entry)[:60]!r}")
    spellings = ("arguments", "parameters", "input", "args")
    arguments: Any = next((function[key] for key in spellings if function.get(key) is not None), {})
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    if function is entry:
        entry, function = {"id": entry.get("call_id") or entry.get("id")}, {"name": function["name"]}
    # A call that was in OpenAI's spelling keeps the order of its fields, on which the data set's digest depends.
    return {**entry, "type": "function", "function": {**function, "arguments": arguments}}


def link_results(messages: list[dict[str, Any]]) -> None:
    """Give each call an id if it has none, and each result without an id that of the call it answers."""
    waiting: list[dict[str, Any]] = []
    count = 0
    for message in messages:
        if message["role"] == "assistant":
            waiting = list(message.get("tool_calls", ()))
            for call in waiting:
                count += 1
                call["id"] = call.get("id") or f"call{count:05}"  # Mistral's templates insist on nine characters.
        elif message["role"] == "tool" and waiting:
            named = [call for call in waiting if call["function"]["name"] == message.get("name")]
            answered = message.setdefault("tool_call_id", (named or waiting)[0]["id"])
            waiting = [call for call in waiting if call["id"] != answered]
