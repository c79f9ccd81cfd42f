"""llama-server's own /completion endpoint, whose events carry token ids and a running count."""

import json
from typing import Any

from tokenpace.engines.server.answers import error_text
from tokenpace.engines.server.capture import Capture
from tokenpace.engines.server.events import StreamError, events
from tokenpace.records import Request, Trace, fingerprint

GREEDY: dict[str, Any] = {
    "stream": True,
    "return_tokens": True,
    "cache_prompt": False,
    "temperature": 0,
    "samplers": ["temperature"],  # or a model's own defaults could add penalties
}
# The server parses even a plain completion as a chat message, and cancels it at the first byte that is not UTF-8.
# This parser accepts anything.
UNPARSED = {"chat_parser": json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})}


def body(fields: dict[str, Any], ignore_eos: bool, request: Request) -> bytes:
    return json.dumps(
        fields | {"prompt": request.prompt, "n_predict": request.max_tokens, "ignore_eos": ignore_eos}
    ).encode()


def to_trace(capture: Capture, request: Request) -> Trace:
    """A token that ends inside a character gets no event: it is counted with the next, and its id is never sent."""
    if capture.error:
        raise StreamError(capture.error)
    arrivals: dict[float, int] = {}
    known: list[int] = []
    count, event = 0, {}
    for time, name, data in events(capture.chunks()):
        event = json.loads(data.decode(errors="replace"))
        if name == b"error" or "error" in event:
            raise StreamError(f"error event: {error_text(event)}")
        if new := event["tokens_predicted"] - count:
            arrivals[time] = arrivals.get(time, 0) + new
            if len(known) == count and len(event.get("tokens", ())) == new:
                known += event["tokens"]
            count += new
    if not (event.get("stop") and count):
        raise StreamError("cut stream: it ended with no last event")
    _check_work(event, request, count)
    return Trace(
        capture.sent,
        list(arrivals),
        prompt_tokens=len(request.prompt),
        generated_tokens=count,
        end="eos" if event["stop_type"] == "eos" else "length",
        tick_tokens=list(arrivals.values()) if len(arrivals) < count else None,
        fingerprint=fingerprint(request.prompt, known),
        known_tokens=len(known),
    )


def _check_work(last: dict[str, Any], request: Request, count: int) -> None:
    if (computed := last["timings"]["prompt_n"]) != len(request.prompt):
        raise StreamError(f"the server computed {computed:,} tokens of a prompt of {len(request.prompt):,}")
    if last["stop_type"] != "eos" and count != request.max_tokens:
        raise StreamError(f"the server generated {count:,} tokens where {request.max_tokens:,} were asked for")
