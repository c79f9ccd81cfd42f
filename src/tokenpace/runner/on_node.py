"""Measures on a cluster's node as on any machine, but sends the records to the driver in place of saving them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import Any, Literal

from tokenpace.errors import InputError
from tokenpace.pauses import monotonic
from tokenpace.records import Record, Run
from tokenpace.redaction import Redactor
from tokenpace.results.writing import Results
from tokenpace.runner.display import Display
from tokenpace.runner.here import Here
from tokenpace.runner.site import Work
from tokenpace.worker.placement import Placement

Send = Callable[[Any], None]


@dataclass(frozen=True)
class Shown:
    """A line for the driver's display, and the method of `Display` that takes it."""

    method: Literal["stage", "log"]
    text: str


def ask(send: Send, method: str, *arguments: Any) -> Any:
    """Answer one of the questions that a `Site` is asked before anything is measured."""
    with _without_secrets(Redactor({})):
        return getattr(Here(Placement(None), _SentDisplay(send)), method)(*arguments)


def read_clock(send: Send) -> float:
    """Read this node's monotonic clock, whose origin is its own."""
    return monotonic()


def measure(send: Send, work: Work, run: Run, path: Path) -> None:
    """Measure what this run lacks. `path` is that of the driver's file, for messages."""
    lock = Lock()

    def send_whole(news: Any) -> None:
        with lock:  # The workers' output comes from other threads.
            send(news)

    with _without_secrets(work.redactor()):
        Here(Placement(None), _SentDisplay(send_whole)).measure(work, _SentResults(path, run, send_whole))


@contextmanager
def _without_secrets(redactor: Redactor) -> Iterator[None]:
    """Take this node's own keys out of an error, since the driver does not know them."""
    try:
        yield
    except InputError as error:
        raise InputError(redactor.text(str(error))) from None


class _SentResults(Results):
    """Sends each record to the driver, which alone has the file."""

    def __init__(self, path: Path, run: Run, send: Send) -> None:
        super().__init__(path, run)
        self._send = send

    def _keep(self, record: Record) -> None:
        self._send(record)


class _SentDisplay(Display):
    """Sends stages and logs to the driver, but no details, since sending those would wake Ray during trials."""

    def __init__(self, send: Send) -> None:
        self._send = send

    def stage(self, text: str) -> None:
        self._send(Shown("stage", text))

    def log(self, text: str) -> None:
        self._send(Shown("log", text))
