"""llama-server's own /completion endpoint, whose events carry token ids and a running count."""

import json
from collections.abc import Sequence
from typing import Any

from tokenpace.client.answers import error_text
from tokenpace.client.capture import Capture
from tokenpace.client.events import StreamError, events
from tokenpace.records import Job, Request, Trace, fingerprint

GREEDY: dict[str, Any] = {
    "stream": True,
    "return_tokens": True,
    "cache_prompt": False,
    "temperature": 0,
    "samplers": ["temperature"],  # A model's own default samplers could add penalties.
}
# The server parses even a plain completion as a chat message, and cancels it at the first byte that is not UTF-8.
# This parser accepts anything.
UNPARSED = {"chat_parser": json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})}


def groups(job: Job) -> list[Sequence[Request]]:
    """Split a job's requests into the groups that are each sent as one HTTP request.

    A job of a single batch is one group, because its first request would otherwise start alone.
    """
    is_one_batch = len(job.requests) <= (job.case.batch_size or 1) and len({r.max_tokens for r in job.requests}) == 1
    return [job.requests] if is_one_batch else [[request] for request in job.requests]


def as_request(group: Sequence[Request], fields: dict[str, Any]) -> Request:
    """Wrap a group as one request for the HTTP driver, with the whole JSON body as its prompt."""
    body = fields | {"prompt": [request.ids for request in group], "n_predict": group[0].max_tokens}
    return Request(json.dumps(body), sum(request.max_tokens + len(request.ids) for request in group))


def to_traces(capture: Capture, group: Sequence[Request]) -> list[Trace]:
    """Split the captured answer to a group into one trace for each request."""
    if capture.error:
        raise StreamError(capture.error)
    streams: list[list[tuple[float, Any]]] = [[] for _ in group]
    for time, name, data in events(capture.chunks()):
        event = json.loads(data.decode(errors="replace"))
        if name == b"error" or "error" in event:
            raise StreamError(f"error event: {error_text(event)}")
        streams[event["index"]].append((time, event))
    return [_trace(capture.sent, stream, request) for stream, request in zip(streams, group, strict=True)]


def _trace(sent: float, stream: list[tuple[float, Any]], request: Request) -> Trace:
    """Build one request's trace from its events.

    A token that ends inside a character gets no event. It is counted with the next, and its id is never sent.
    """
    arrivals: dict[float, int] = {}
    known: list[int] = []
    event: dict[str, Any] = {}
    count = 0
    for time, event in stream:
        if new := event["tokens_predicted"] - count:
            arrivals[time] = arrivals.get(time, 0) + new
            if len(known) == count and len(event.get("tokens", ())) == new:
                known += event["tokens"]
            count += new
    if not (event.get("stop") and count):
        raise StreamError("cut stream: it ended with no last event")
    _check_work(event, request, count)
    return Trace(
        sent,
        list(arrivals),
        prompt_tokens=len(request.ids),
        generated_tokens=count,
        end="eos" if event["stop_type"] == "eos" else "length",
        tick_tokens=list(arrivals.values()) if len(arrivals) < count else None,
        fingerprint=fingerprint(request.ids, known),
        known_tokens=len(known),
    )


def _check_work(last: dict[str, Any], request: Request, count: int) -> None:
    """Fail a request for which the server did other work than was asked for."""
    if (computed := last["timings"]["prompt_n"]) != len(request.ids):
        raise StreamError(f"the server computed {computed:,} tokens of a prompt of {len(request.ids):,}")
    if last["stop_type"] != "eos" and count != request.max_tokens:
        raise StreamError(f"the server generated {count:,} tokens where {request.max_tokens:,} were asked for")
