"""The engine of each of a load test's several clients, and how they keep in step with their leader.

The leader is the usual server engine. It launches, probes and watches the server, and sends none of a trial's requests.
They all meet three times in a job: when it is prepared, when the first wave has connected, and when all is sent.
"""

import asyncio
import pickle
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import replace
from functools import partial
from socket import gethostname

from tokenpace.engines import Progress
from tokenpace.engines.notices import Notices
from tokenpace.engines.outlet import Outlet
from tokenpace.engines.server.sender import Sender, Target, set_process_up
from tokenpace.engines.stopwatch import Stopwatch
from tokenpace.errors import InputError
from tokenpace.http.backoff import Backoff
from tokenpace.http.traces import TokenCounter
from tokenpace.meters import Meter
from tokenpace.records import Job, Loaded, Settings, Trace

_POLL_SECONDS = 0.005


def load(settings: Settings, progress: Progress) -> "ClientEngine":
    return ClientEngine()


class ClientEngine:
    """Sends its shard of each job. It is told of the server by the leader, and so makes no probe."""

    count: TokenCounter | None
    target: Target

    def __init__(self) -> None:
        self._file_limit = set_process_up()
        self.backoff = Backoff()  # It outlives each job's target, and holds times of this host's clock.
        self.loaded, self.notices = Loaded({}), Notices({})

    def prepare(self, job: Job) -> None:
        self._sender = Sender(job, self.target, self.count, self._file_limit)

    def meters(self) -> list[Meter]:
        return [self._sender]

    def run_live(self, job: Job, stopwatch: Stopwatch, outlet: Outlet) -> Iterable[Trace]:
        @asynccontextmanager
        async def in_step() -> AsyncIterator[None]:
            await _meet(outlet)  # Connections would go stale while another client was still building its requests.
            yield
            outlet.report(replace(self._sender.reader.tally(), tokens_per_s=0))
            await _meet(outlet)  # Parsing its answers would take a core from the clients that are still streaming.

        return self._sender.send_live(stopwatch.progress, outlet, in_step(), partial(_meet, outlet))

    def reset(self) -> None:
        pass


async def lead(outlet: Outlet, around: AbstractAsyncContextManager[None] | None, watch: Callable[[], None]) -> None:
    """Wait within `around` while the clients send a job, and call `watch` often."""
    await _meet(outlet)
    async with around or nullcontext():
        await _meet(outlet)
        await _meet(outlet, watch, 10 * _POLL_SECONDS)


async def _meet(outlet: Outlet, watch: Callable[[], None] = lambda: None, period: float = _POLL_SECONDS) -> float:
    """Wait until all the job's workers have come this far, and return the moment at which all may go on."""
    outlet.ready()
    while (moment := outlet.released()) is None:
        watch()
        await asyncio.sleep(period)
    return moment


# The parent calls these in each client. It passes on the leader's pickles unread, and so needs none of their libraries.


def join(engine: ClientEngine, progress: Progress, count: bytes) -> None:
    """Take the leader's tokenizer, which this host may not have, and check that the server can be reached from here."""
    engine.count = pickle.loads(count)
    if why := engine.target.client.why_unreachable():
        raise InputError(f"a client on {gethostname()} gets no answer from the server: {why}")


def aim(engine: ClientEngine, progress: Progress, target: bytes) -> None:
    """Take the server's address, key and dialect."""
    found: Target = pickle.loads(target)
    # A new client looks up this host's proxy.
    engine.target = replace(found, client=replace(found.client, backoff=engine.backoff))
