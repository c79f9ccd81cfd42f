"""Convert the messages of OpenAI, ShareGPT and Anthropic conversations to OpenAI's spelling."""

import json
from collections.abc import Mapping
from typing import Any

from tokenpace.prompts.columns import Columns, RowError, plain_name
from tokenpace.prompts.tools import link_results, to_calls

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "bing", "bard"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


def to_messages(items: list[Any]) -> tuple[list[Message], list[str]]:
    """Return the messages before the final answer, and the names of their fields that were not used."""
    messages: list[Message] = []
    unused: list[str] = []
    for item in items:
        if not isinstance(item, Mapping):
            raise RowError("a message needs a role and content")
        fields = Columns(item)
        for message in _convert(fields):
            if messages and messages[-1]["role"] == "assistant" and _is_lone_call(fields):
                # Calls that are listed one by one belong to a single turn, which their results follow.
                messages[-1].setdefault("tool_calls", []).extend(message.get("tool_calls", ()))
            else:
                messages.append(message)
        unused += fields.unused()
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    link_results(messages)
    return messages, unused


def _is_lone_call(fields: Columns) -> bool:
    return any(plain_name(str(fields.row[key])) in _CALL_ROLES for key in fields.find(("role", "from", "type")))


def _convert(fields: Columns) -> list[Message]:
    """Convert one item. It gives several messages if it holds the results of tool calls as parts."""
    kind = fields.take("type")  # OpenAI's Responses API lists calls and results as items with no role.
    if kind == "function_call" and "name" in fields.row:
        fields.take("name")
        fields.take("arguments")
        return [{"role": "assistant", "content": "", "tool_calls": to_calls(fields.row)}]
    if kind == "function_call_output":
        return [_result(fields.take("output"), fields.take("call_id"))]

    role, content = fields.take("role", "from"), fields.take("content", "value")
    calls = to_calls(fields.take("tool_calls") or fields.take("function_call") or [])
    if not isinstance(role, str) or (content is None and not calls):
        raise RowError("a message needs a role and text content (or ShareGPT's from and value)")
    role = _ROLES.get(plain_name(role), role.lower())
    if plain_name(role) in _CALL_ROLES:
        role, content, calls = "assistant", "", calls + to_calls(content or [])
    elif role == "tool":
        content = _result_text(content)

    if content is None:  # The message is only its calls.
        content = []
    parts = content if isinstance(content, list) else [content]
    calls += to_calls(_of_type(parts, "tool_use"))
    results = [_result(part.get("content"), part.get("tool_use_id")) for part in _of_type(parts, "tool_result")]
    thoughts = [str(part.get("thinking") or part.get("text") or "") for part in _of_type(parts, "thinking")]
    text = text_of([part for part in parts if _type(part) not in ("tool_use", "tool_result", "thinking")])

    optional = {"name": fields.take("name"), "tool_calls": calls, "tool_call_id": fields.take("tool_call_id")}
    optional |= {name: fields.take(name) for name in _REASONING_FIELDS}
    if thoughts:
        optional["reasoning_content"] = "".join([optional["reasoning_content"] or "", *thoughts])
    message = {"role": role, "content": text} | {name: value for name, value in optional.items() if value}
    return results if results and not text else [*results, message]


def _type(part: Any) -> Any:
    return part.get("type") if isinstance(part, Mapping) else None


def _of_type(parts: list[Any], kind: str) -> list[Any]:
    return [part for part in parts if _type(part) == kind]


def text_of(content: Any) -> str:
    """Return content as text, whether it is a string or a list of typed parts."""
    if isinstance(content, list):
        return "".join(map(text_of, content))
    if _type(content) not in _TEXT_PARTS:
        raise RowError(f"a message holds something other than text, such as an image (a part of type {_type(content)})")
    if isinstance(content, Mapping):
        fields = Columns(content)
        text = fields.take("text", "value", "content")
        # Only a part's type can vouch that its other fields, such as `cache_control`, are not for the model.
        if _type(content) is None and (others := fields.unused()):
            raise RowError(f"a message holds something other than text, such as an image ({', '.join(others)})")
        content = text
    if not isinstance(content, str):
        raise RowError("a message needs text content, and this one holds something else, such as an image or a number")
    return content


def _result(content: Any, call_id: Any) -> Message:
    message = {"role": "tool", "content": _result_text(content)}
    return message | {"tool_call_id": call_id} if call_id else message


def _result_text(content: Any) -> str:
    """Return a tool's result as text. Some data sets store the value that the tool returned instead."""
    is_parts = isinstance(content, list) and content and all(map(_is_part, content))
    if content is None or isinstance(content, str) or is_parts:
        return text_of(content or "")
    return json.dumps(content, ensure_ascii=False, default=str)


def _is_part(value: Any) -> bool:
    kind = _type(value)
    return kind in ("image", "image_url", "input_image") or (kind is not None and kind in _TEXT_PARTS)
