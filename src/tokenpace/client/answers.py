"""What a stream of completion chunks said, and when."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tokenpace.client.events import StreamError, events


@dataclass
class Answer:
    times: list[float] = field(default_factory=list)  # of each event with output in it
    texts: list[str] = field(default_factory=list)
    blanks: list[float] = field(default_factory=list)  # of events whose output was empty
    finish: str | None = None
    finished_at: float | None = None  # if the finish came in an event of its own
    prompt_tokens: int | None = None
    generated_tokens: int | None = None
    cached_tokens: int | None = None
    unseen_tokens: int = 0  # reasoning that was counted and never streamed


def error_text(payload: Any) -> str:
    """The message inside any server's way of wrapping an error."""
    if isinstance(payload, dict):
        return next((error_text(payload[k]) for k in ("error", "message", "detail") if payload.get(k)), str(payload))
    return " ".join(str(payload).split())


def read_answer(chunks: Iterable[tuple[float, bytes]]) -> Answer:
    answer, usage, done, reasoned = Answer(), None, False, False
    for time, name, data in events(chunks):
        if data == b"[DONE]":
            done = True
            break
        if name not in (b"", b"message", b"error") or not data:  # such as a ping
            continue
        try:
            event = json.loads(data.decode(errors="replace"))
            if name == b"error" or event.get("error") or event.get("object") == "error":
                raise StreamError(f"error event: {error_text(event)}")
            usage = event.get("usage") or usage
            for choice in event.get("choices") or ():
                reasoned |= _add(answer, time, choice)
        except (ValueError, AttributeError, TypeError, RecursionError):
            cause = "error event" if name == b"error" else "bad stream: an event is not a completion chunk"
            raise StreamError(f"{cause}: {data[:4096].decode(errors='replace')}") from None
    if answer.finish in ("error", "abort"):
        raise StreamError(f"error event: the finish reason is {answer.finish}")
    if not (done or answer.finish):
        raise StreamError("cut stream: it ended with no finish reason")
    answer.prompt_tokens = _count(usage, "prompt_tokens")
    answer.generated_tokens = _count(usage, "completion_tokens")
    answer.cached_tokens = _count(usage, "prompt_tokens_details", "cached_tokens")
    answer.unseen_tokens = 0 if reasoned else _count(usage, "completion_tokens_details", "reasoning_tokens") or 0
    return answer


def _add(answer: Answer, time: float, choice: Any) -> bool:
    """Returns whether the choice held reasoning."""
    delta = choice.get("delta") or {}
    reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""  # some servers send both
    text = reasoning + (delta.get("content") or choice.get("text") or delta.get("refusal") or "")
    for call in delta.get("tool_calls") or ():
        function = call.get("function") or {}
        text += (function.get("name") or "") + (function.get("arguments") or "")
    if text:
        answer.times.append(time)
        answer.texts.append(text)
    elif "" in (delta.get("content"), choice.get("text")) and not (delta.get("role") or choice.get("finish_reason")):
        answer.blanks.append(time)
    if choice.get("finish_reason") and not answer.finish:
        answer.finish, answer.finished_at = str(choice["finish_reason"]), None if text else time
    return bool(reasoning)


def _count(usage: Any, *path: str) -> int | None:
    """None for zero too, which is what some servers put where they have not counted."""
    for key in path:
        usage = usage.get(key) if isinstance(usage, dict) else None
    return usage if type(usage) is int and usage > 0 else None
