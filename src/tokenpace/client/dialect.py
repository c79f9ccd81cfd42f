"""Finds out, before the clock starts, what a server is called, accepts and adds to a prompt."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any

import aiohttp
import uvloop

from tokenpace.client.answers import Answer, read_answer
from tokenpace.client.capture import Capture
from tokenpace.client.events import StreamError
from tokenpace.client.http import Client
from tokenpace.errors import InputError
from tokenpace.records import Conversation, Request

OPTIONAL: dict[str, Any] = {"ignore_eos": True, "stream_options": {"include_usage": True}, "temperature": 0}
_KEY_HINT = "Set OPENAI_API_KEY, name another variable with --api-key-env, or pass --header."
_LISTING_SECONDS = 15
_PROBE_PAUSES = (0, 1, 2)


@dataclass(frozen=True)
class Dialect:
    model: str
    chat: bool
    extra: dict[str, Any] = field(default_factory=dict)
    refused: tuple[str, ...] = ()
    length_field: str = "max_tokens"

    @property
    def path(self) -> str:
        return "/chat/completions" if self.chat else "/completions"

    def body(self, request: Request, ignore_eos: bool = True) -> bytes:
        prompt = request.prompt
        body: dict[str, Any] = {"model": self.model, "stream": True}
        if isinstance(prompt, Conversation):
            body |= {"messages": prompt.messages} | ({"tools": prompt.tools} if prompt.tools else {})
        else:
            body |= {"messages": [{"role": "user", "content": prompt}]} if self.chat else {"prompt": prompt}
        left_out = (*self.refused, None if ignore_eos else "ignore_eos")
        body |= {name: value for name, value in OPTIONAL.items() if name not in left_out}
        return json.dumps(body | {self.length_field: request.max_tokens} | self.extra).encode()


def served_model(client: Client) -> str:
    url = client.url("/models").with_query(None)
    try:
        status, listing = uvloop.run(replace(client, timeout=_LISTING_SECONDS).fetch("/models"))
    except (aiohttp.ClientError, TimeoutError) as error:
        raise InputError(f"no answer from {url}: {str(error) or 'it timed out'}. Is the server running?") from None
    if isinstance(listing, str):
        hint = _KEY_HINT if status in (401, 403) else "Check the URL, or name the model with --model."
        raise InputError(f"{url} lists no models ({listing[:200]}). {hint}")
    entries = listing.get("data") if isinstance(listing, dict) else listing
    names = (
        [str(one["id"]) for one in entries if isinstance(one, dict) and "id" in one] if type(entries) is list else []
    )
    if len(names) != 1:
        raise InputError(f"{url} lists {len(names)} models: name one with --model. {', '.join(names[:10])}".strip())
    return names[0]


def ask(client: Client, dialect: Dialect, prompt: str) -> tuple[Capture, Answer | None]:
    """One untimed request for one token."""

    async def send(capture: Capture) -> None:
        async with client.session() as session:
            await client.stream(session, client.url(dialect.path), dialect.body(Request(prompt, 1)), capture)
            if not capture.error:
                await client.check_reuse(session)

    for pause in _PROBE_PAUSES:
        time.sleep(pause)
        uvloop.run(send(capture := Capture(1)))
        if capture.status not in (429, 502, 503):  # else it is busy or starting, which says nothing of its dialect
            break
    try:
        return capture, None if capture.error else read_answer(capture.chunks())
    except StreamError as error:
        capture.error = str(error)
        return capture, None


def _plainer(dialect: Dialect) -> Iterator[Dialect]:
    """With ever more optional fields left out, so that the first to work loses the least."""
    names = [name for name in OPTIONAL if name not in dialect.extra]
    for count in range(len(names) + 1):
        yield from (replace(dialect, refused=refused) for refused in combinations(names, count))


def negotiate(client: Client, wanted: Dialect, prompt: str) -> tuple[Dialect, Answer | None]:
    """A failure that load could cause too, such as a 429 or a 500, is left for the trials to count."""
    url, error = client.url(wanted.path).with_query(None), ""
    for dialect in _plainer(wanted):
        capture, answer = ask(client, dialect, prompt)
        error, status = capture.error or "", capture.status
        if status in (400, 422):
            if "max_completion_tokens" in error and wanted.length_field == "max_tokens":
                return negotiate(client, replace(wanted, length_field="max_completion_tokens"), prompt)
            continue
        if status is None and error.startswith("connection"):
            raise InputError(f"no answer from {url}: {error.removeprefix('connection: ')}. Is the server running?")
        if status in (401, 403):
            raise InputError(f"{url} answered {error}. {_KEY_HINT}")
        is_wrong_place = status and (300 <= status < 500 and status not in (408, 429))
        if is_wrong_place or error.startswith(("HTTP 200", "not a stream")):
            raise InputError(f"{url} answered {error}. Check the URL, --endpoint and --model.")
        return dialect, answer
    raise InputError(f"{url} refuses even a plain request: {error}")
