"""Parses a response's bytes into server-sent events, and those into the answer: what was said, and when."""

import asyncio
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from time import perf_counter
from typing import Any

_SLICE_SECONDS = 0.0002
_REASONING_PARTS = ("thinking", "reasoning")
# Where APIs report prompt tokens that came from their cache: OpenAI's place first, then DeepSeek's, Moonshot's,
# Mistral's, and those of gateways to the Messages and Responses APIs.
_CACHE_HIT_PATHS = (
    ("prompt_tokens_details", "cached_tokens"),
    ("prompt_cache_hit_tokens",),
    ("cached_tokens",),
    ("num_cached_tokens",),
    ("cache_read_input_tokens",),
    ("input_tokens_details", "cached_tokens"),
)

MAX_EVENT_BYTES = 16_000_000
_LINE_FEED, _RETURN = b"\n\r"


@dataclass
class Answer:
    """One streamed response. A chunk is an event that holds a choice."""

    times: list[float] = field(default_factory=list)  # when each chunk with text arrived
    texts: list[str] = field(default_factory=list)
    contents: list[Any] = field(default_factory=list)  # each chunk's content, without reasoning or tool calls
    blanks: list[float] = field(default_factory=list)  # when each chunk with empty text arrived
    running_counts: list[tuple[float, int]] = field(default_factory=list)  # tokens so far, where a chunk says
    model: str | None = None  # as the server names it
    finish: str | None = None
    finished_at: float | None = None  # set only if the finish reason came in a chunk with no text
    ended_at: float = 0.0  # when the last event arrived
    prompt_tokens: int | None = None
    generated_tokens: int | None = None  # reasoning included
    cached_tokens: int | None = None
    hidden_tokens: int = 0  # reasoning that was counted and never streamed
    counted_nothing: bool = False  # The server's usage says that it generated no token.

    @property
    def is_empty(self) -> bool:
        """Return whether no token was generated. With no usage, reaching the length limit shows that some were."""
        return not (self.times or self.generated_tokens) and (self.counted_nothing or self.finish != "length")

    @property
    def text(self) -> str:
        """Return all of the output, with any lone surrogate replaced, since a tokenizer refuses those."""
        return "".join(self.texts).encode(errors="replace").decode()

    @property
    def reply(self) -> str:
        """Return what a chat client would send back as the assistant's message."""
        parts = (part for content in self.contents for part in (content if isinstance(content, list) else [content]))
        said = (part for part in parts if not (isinstance(part, dict) and part.get("type") in _REASONING_PARTS))
        return content_text(list(said)).encode(errors="replace").decode()


def error_text(payload: Any) -> str:
    """Return the message of an error, however the server wrapped it."""
    if not isinstance(payload, dict):
        return " ".join(str(payload).split())
    for key in ("error", "message", "detail"):
        if payload.get(key):
            return error_text(payload[key])
    return str(payload)


def content_text(content: Any) -> str:
    """Return the text of a message's content, which is a string or a list of typed parts."""
    if isinstance(content, list):
        return "".join(map(content_text, content))
    if isinstance(content, dict):
        return "".join(content_text(content.get(key)) for key in ("text", "refusal", *_REASONING_PARTS))
    if content is None or isinstance(content, str):
        return content or ""
    raise TypeError(f"a message's content is {content!r}, which is neither text nor a list of parts")


def read_answer(chunks: Iterable[tuple[float, bytes]]) -> Answer:
    """Parse a response's bytes. Raise StreamError if it holds an error, is malformed or was cut short."""
    reader = _AnswerReader()
    for event in events(chunks):
        if not reader.add(*event):
            break
    return reader.answer()


async def read_in_slices(chunks: Iterable[tuple[float, bytes]], rest: float = 0) -> Answer:
    """Parse a response while others are streaming, a little at a time, so that none of their tokens is stamped late.

    It sleeps for `rest` seconds after each slice, and raises StreamError as `read_answer` does.
    """
    reader, slice_began = _AnswerReader(), perf_counter()
    for event in events(chunks):
        if not reader.add(*event):
            break
        if perf_counter() - slice_began > _SLICE_SECONDS:
            await asyncio.sleep(rest)
            slice_began = perf_counter()
    return reader.answer()


class _AnswerReader:
    """Parses a response one event at a time."""

    def __init__(self) -> None:
        self._answer = Answer()
        self._usage: Any = None
        self._is_done = self._streamed_reasoning = False

    def add(self, time: float, name: bytes, data: bytes) -> bool:
        """Parse an event, and return whether more may follow."""
        self._answer.ended_at = time
        if data == b"[DONE]":
            self._is_done = True
            return False
        if data and name in (b"", b"message", b"error"):  # Other events, such as pings, hold no chunk.
            self._parse(time, name, data.decode("utf-8", "replace"))
        return True

    def _parse(self, time: float, name: bytes, chunk: str) -> None:
        try:
            event = json.loads(chunk)
            if name == b"error" or event.get("error") or event.get("object") == "error":
                raise StreamError(f"error event: {error_text(event)}")
            self._answer.model = self._answer.model or event.get("model")
            for choice in event.get("choices") or ():
                self._streamed_reasoning |= _add_choice(self._answer, time, choice)
            if event.get("usage"):
                self._usage = event["usage"]
                if event.get("choices") and (so_far := _output_counts(self._usage)[0]):
                    self._answer.running_counts.append((time, so_far))
        except (ValueError, AttributeError, TypeError, RecursionError):
            cause = "error event" if name == b"error" else "bad stream: an event is not a completion chunk"
            raise StreamError(f"{cause}: {chunk[:4096]}") from None

    def answer(self) -> Answer:
        """Return the answer with its token counts. Raise StreamError if the stream failed or was cut short."""
        answer, usage = self._answer, self._usage
        if answer.finish in ("error", "abort"):
            raise StreamError(f"error event: the finish reason is {answer.finish}")
        if not (self._is_done or answer.finish):
            raise StreamError("cut stream: it ended with no finish reason")
        generated, reasoning = _output_counts(usage)
        # Some servers report zero where they have not counted.
        answer.prompt_tokens = _count(usage, "prompt_tokens") or None
        answer.generated_tokens = generated or None
        answer.counted_nothing = not generated and json_field(usage, "completion_tokens") == 0
        hits = [_count(usage, *path) for path in _CACHE_HIT_PATHS if json_field(usage, *path) is not None]
        answer.cached_tokens = max(hits, default=None)
        answer.hidden_tokens = 0 if self._streamed_reasoning else reasoning
        return answer


def _add_choice(answer: Answer, time: float, choice: Any) -> bool:
    """Add one chunk's choice to the answer, and return whether it held reasoning."""
    delta = choice.get("delta") or {}
    content, finish = delta.get("content"), choice.get("finish_reason")
    reasoning = content_text(delta.get("reasoning_content") or delta.get("reasoning"))  # some servers send both
    text = reasoning + content_text(content or choice.get("text") or delta.get("refusal"))
    for call in delta.get("tool_calls") or ():
        function = call.get("function") or {}
        text += (function.get("name") or "") + (function.get("arguments") or "")
    if text:
        answer.times.append(time)
        answer.texts.append(text)
        answer.contents.append(content)
    elif (content is not None or choice.get("text") is not None) and not (delta.get("role") or finish):
        answer.blanks.append(time)
    if finish and not answer.finish:
        answer.finish = str(finish)
        answer.finished_at = None if text else time
    parts = content if isinstance(content, list) else ()
    return bool(reasoning) or any(part.get("type") in _REASONING_PARTS and content_text(part) for part in parts)


def _output_counts(usage: Any) -> tuple[int, int]:
    """Return how many tokens were generated in all, and how many of those were reasoning.

    Most servers count reasoning inside `completion_tokens`. Some count it beside, which `total_tokens` shows.
    """
    completion, prompt = _count(usage, "completion_tokens"), _count(usage, "prompt_tokens")
    reasoning = _count(usage, "completion_tokens_details", "reasoning_tokens") or _count(usage, "reasoning_tokens")
    unexplained = _count(usage, "total_tokens") - prompt - completion
    if not reasoning and prompt and unexplained > 0 and "cache" not in str(usage):
        reasoning = unexplained  # It is in the total alone. Cached prompt tokens can be too, hence the test.
    is_beside = unexplained == reasoning or reasoning > completion
    return completion + reasoning if is_beside else completion, reasoning


def json_field(document: Any, *path: str) -> Any:
    """Return the value at this path of keys, or None if the document has another shape."""
    for key in path:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def _count(usage: Any, *path: str) -> int:
    """Return the count at this path of keys, or 0 if there is none."""
    count = json_field(usage, *path)
    return count if type(count) is int and count > 0 else 0


class StreamError(Exception):
    """Why a request failed, as "cause: detail"."""


def _lines(chunks: Iterable[tuple[float, bytes]]) -> Iterator[tuple[float, bytes]]:
    """Yield each line, with the time at which its end arrived."""
    begun: list[bytes] = []
    time, after_return = 0.0, False
    for time, chunk in chunks:
        if not chunk:
            continue
        # A CRLF that was split between two reads is one line end.
        lines = (chunk.removeprefix(b"\n") if after_return else chunk).splitlines()
        after_return = chunk.endswith(b"\r")
        rest = None if not lines or chunk.endswith((b"\n", b"\r")) else lines.pop()
        for line in lines:
            yield time, b"".join([*begun, line]) if begun else line
            begun = []
        if rest:
            begun.append(rest)
    if begun:
        yield time, b"".join(begun)


def events(chunks: Iterable[tuple[float, bytes]]) -> Iterator[tuple[float, bytes, bytes]]:
    """Yield each event's arrival time, name and data. An event has arrived when its last line of data has."""
    chunks = iter(chunks)
    for time, chunk in chunks:
        # Nearly every read is one whole event of one line, which needs no splitting.
        is_whole = chunk.startswith(b"data: ") and chunk.endswith(b"\n\n") and len(chunk) <= MAX_EVENT_BYTES
        if is_whole and _LINE_FEED not in (data := chunk[6:-2]) and _RETURN not in data:
            yield time, b"", data.strip()
        else:
            yield from _events_by_line(_through_an_events_end(chain([(time, chunk)], chunks)))


def _through_an_events_end(chunks: Iterator[tuple[float, bytes]]) -> Iterator[tuple[float, bytes]]:
    """Yield reads up to the first that ends with a blank line, and so with a whole event."""
    for time, chunk in chunks:
        yield time, chunk
        if chunk.endswith(b"\n\n"):
            return


def _events_by_line(chunks: Iterable[tuple[float, bytes]]) -> Iterator[tuple[float, bytes, bytes]]:
    """Yield events as `events` does, however their lines are split between reads."""
    arrived, name, data, size = 0.0, b"", [], 0
    for time, line in _lines(chunks):
        if line:
            size += len(line)
            if size > MAX_EVENT_BYTES:
                raise StreamError(f"bad stream: an event is over {MAX_EVENT_BYTES // 10**6} MB")
            field, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
            if field == b"data" or field == b"error":  # Older llama-servers send errors in a field of their own.
                arrived, name = time, field if field == b"error" else name
                data.append(value.strip())
            elif field == b"event":
                name = value.strip()
            continue
        if data:
            yield arrived, name, b"\n".join(data)
        name, data, size = b"", [], 0
    if data:
        yield arrived, name, b"\n".join(data)
