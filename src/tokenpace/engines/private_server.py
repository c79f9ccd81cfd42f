"""What the engines share that run their jobs on a server of their own, on loopback."""

import json
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from shutil import which
from typing import Any

import uvloop

from tokenpace.client.answers import error_text
from tokenpace.client.capture import Capture
from tokenpace.client.driver import Driver
from tokenpace.client.events import StreamError, events
from tokenpace.client.http import Client
from tokenpace.engines import Progress
from tokenpace.engines.launch import LaunchedServer
from tokenpace.engines.stopwatch import Stopwatch
from tokenpace.errors import InputError, MeasureError
from tokenpace.records import Job, Request, Settings, Trace

_NO_TIMEOUT = 14 * 86400  # The parent's timeout applies instead.
_WATCH_PERIOD = 1.0  # Each time the client wakes, it takes a core from the server's threads.


class PrivateServerEngine:
    """Sends a job's requests as posts with ready-made bodies. A subclass makes those, and reads the answers."""

    program: str  # its name in messages
    _progress: Progress

    def _launch(self, words: Sequence[str], variables: dict[str, str]) -> None:
        self._server = LaunchedServer(words, self._progress, variables)
        self.client = Client(self._server.root.with_path(""), timeout=_NO_TIMEOUT, reuses_connections=False)

    def ask(self, path: str, payload: Any = None) -> dict[str, Any]:
        answer = uvloop.run(self.client.fetch(path, payload))[1]
        if not isinstance(answer, dict):
            raise InputError(f"{self.program} refused {path}: {answer}")
        return answer

    def _prepare_posts(self, job: Job, path: str, posts: Sequence[Request]) -> None:
        """Get ready to send these posts, each of which has its whole JSON body as its prompt."""
        self._post_count = len(posts)
        url, posting = self.client.url(path), replace(job, requests=posts)
        self._driver = Driver(self.client, url, posting, lambda post: str(post.prompt).encode(), _WATCH_PERIOD)

    def _traces(self, job: Job, captures: Sequence[Capture]) -> list[Trace]:
        """Turn the answers to the posts into a trace for each request, or raise `StreamError`."""
        raise NotImplementedError

    def run(self, job: Job, stopwatch: Stopwatch) -> Iterable[Trace]:
        self._server.check()
        reported: set[str] = set()

        def on_news(text: str) -> None:
            # Only new progress is passed on, because a heartbeat would keep a hung server from timing out.
            if text not in reported and self._post_count > 1:
                reported.add(text)
                stopwatch.progress(text)

        with self._server.taking_turns(stopwatch):
            captures = self._driver.run(on_news)
        try:
            traces = self._traces(job, captures)
        except StreamError as error:
            self._server.check(patience=1)
            raise MeasureError("error", f"{self.program} failed a request: {error}") from None
        self._server.wait_until_quiet()
        return traces


def json_events(capture: Capture) -> Iterator[tuple[float, Any]]:
    """Yield each event of an answer with its time of arrival. Raise `StreamError` if the request failed."""
    if capture.error:
        raise StreamError(capture.error)
    for time, name, data in events(capture.chunks()):
        if data != b"[DONE]":
            event = json.loads(data.decode(errors="replace"))
            if name == b"error" or "error" in event:
                raise StreamError(f"error event: {error_text(event)}")
            yield time, event


def find_program(settings: Settings, default: str, install: str) -> str:
    """Return the path of the program that the setting `server` names, or else of the default one on PATH."""
    if program := which(os.path.expanduser(settings.get("server", default))):  # noqa: PTH111
        return str(program)
    missing = f"server={settings['server']} is no program" if "server" in settings else f"no {default} on PATH"
    raise InputError(f"{missing}: {install}")


def extra_arguments(settings: Settings, reserved: Mapping[str, str]) -> list[str]:
    """Split `server_args` into words. `reserved` has the flags that tokenpace sets, each with what to do instead."""
    try:
        words = shlex.split(settings.get("server_args", ""))
    except ValueError as error:
        raise InputError(f"server_args: {error}") from None
    for flag in flags_of(words):
        if flag in reserved:
            raise InputError(f"server_args cannot hold {flag}: {reserved[flag]}")
    return words


def flags_of(words: Sequence[str]) -> list[str]:
    """The flags among these words, spelled with hyphens, and without a value or a key such as `.method`."""
    return [word.partition("=")[0].partition(".")[0].replace("_", "-") for word in words if word.startswith("-")]
