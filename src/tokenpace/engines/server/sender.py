"""The part of a load test that is on the clock: sends a job's requests, and makes their traces."""

import gc
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from time import perf_counter

from tokenpace.engines import Progress
from tokenpace.engines.launch import raise_file_limit
from tokenpace.engines.outlet import Outlet
from tokenpace.engines.server.live import LiveReader
from tokenpace.engines.server.tracing import Tracer
from tokenpace.errors import MeasureError
from tokenpace.http.client import Client
from tokenpace.http.dialect import Dialect
from tokenpace.http.driver import Driver, at_once
from tokenpace.http.traces import TokenCounter
from tokenpace.records import Job, Readings, Shard, Trace
from tokenpace.redaction import Redactor

_SPARE_FILES = 64
_REPORT_SECONDS = 2


@dataclass(frozen=True)
class Target:
    """A server as its probes found it, and the secrets to keep out of what it says."""

    client: Client
    dialect: Dialect
    redactor: Redactor
    template_tokens: int | None  # how many its chat template adds to a prompt, if the probes could tell


def set_process_up() -> int:
    """Make this process fit to hold many streams, and return how many files it may open."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Its threads would linger on the client's core.
    gc.set_threshold(100_000)  # A garbage collection stalls every stream.
    return raise_file_limit()


class Sender:
    """Sends one job, or its shard of one. It is also the meter of how far the client fell behind."""

    def __init__(self, job: Job, target: Target, count: TokenCounter | None, file_limit: int) -> None:
        if len((job.shard or Shard()).users(job.case.concurrency or 0)) + _SPARE_FILES > file_limit:
            message = f"the limit on open files is {file_limit:,}, too few for this case: raise `ulimit -n`"
            raise MeasureError("error", message)
        client, dialect = target.client, target.dialect
        if job.turns:  # The client's timeout runs on through the other variants' turns, so it must allow for them.
            client = replace(client, timeout=client.timeout * job.turns.variants)
        client.backoff.wait(client.timeout)
        known = target.template_tokens
        self._opening = {} if known is None else {"opening_tokens": known + job.salt_tokens}
        is_greedy = "temperature" not in (*dialect.refused, *dialect.extra)
        self._tracer = Tracer(count, target.redactor, job.ignore_eos, is_greedy, job.shard)
        body = partial(dialect.body, ignore_eos=job.ignore_eos)
        self.driver = Driver(client, client.url(dialect.path), job, body, describe=self._tracer.describe)

    def start(self) -> None:
        pass

    def stop(self) -> Readings:
        return self.driver.lag() | self._opening

    def send(self, progress: Progress) -> Iterator[Trace]:
        """Send the requests now, and return their traces, which are made as they are read."""
        self.driver.send_all(progress)
        return self._remaining_traces(progress)

    def send_live(
        self,
        progress: Progress,
        outlet: Outlet,
        around: AbstractAsyncContextManager[None] | None,
        choose_start: Callable[[], Awaitable[float]] = at_once,
    ) -> Iterator[Trace]:
        """Do as `send` does, but return only the traces that were not saved through the outlet."""
        self.reader = LiveReader(self.driver, self._tracer, outlet)
        self.driver.send_all(lambda _: None, self.reader.run, around, choose_start)
        return chain(self.reader.unsaved, self._remaining_traces(progress))

    def _remaining_traces(self, progress: Progress) -> Iterator[Trace]:
        captures, reported = self.driver.captures, perf_counter()
        for capture in captures.take_all():
            yield self._tracer.trace(capture)
            if perf_counter() - reported >= _REPORT_SECONDS:
                reported = perf_counter()
                progress(f"{len(captures):,} answers left to parse")
